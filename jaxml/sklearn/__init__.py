"""scikit-learn estimators, thin over the functions, with metric-learn's method names.

Arguments are those of the matching `fit`, where None means its default. `random_state` stands for
`key`, and `kernel` may also be the name of a built-in, with its width in `gamma`. As elsewhere in
scikit-learn, float64 input is fitted in float64; pass float32 for speed.
"""

from jaxml._runtime.extras import needs_extra as _needs_extra

with _needs_extra("sklearn"):
    from jaxml.sklearn._adapt import Adapter
    from jaxml.sklearn._baselines import (
        GBLMNN,
        ITML,
        LFDA,
        LMNN,
        LSML,
        MLKR,
        MMC,
        NCA,
        RCA,
        SCML,
        SDML,
        ITMLPairs,
        KernelPCA,
        LocalSCML,
        LSMLQuadruplets,
        MMCPairs,
        RCAPairs,
        SCMLTriplets,
        SDMLPairs,
    )
    from jaxml.sklearn._maurer import Maurer, PairClassifier
    from jaxml.sklearn._rvml import RVML, RVMLClassifier

__all__ = [
    "GBLMNN",
    "ITML",
    "LFDA",
    "LMNN",
    "LSML",
    "MLKR",
    "MMC",
    "NCA",
    "RCA",
    "RVML",
    "SCML",
    "SDML",
    "Adapter",
    "ITMLPairs",
    "KernelPCA",
    "LSMLQuadruplets",
    "LocalSCML",
    "MMCPairs",
    "Maurer",
    "PairClassifier",
    "RCAPairs",
    "RVMLClassifier",
    "SCMLTriplets",
    "SDMLPairs",
]
