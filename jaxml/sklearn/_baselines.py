"""The baselines as estimators."""

from typing import Any, Self

from jaxml.baselines import gblmnn, itml, kpca, lfda, lmnn, lsml, mlkr, mmc, nca, rca, scml, sdml
from jaxml.sklearn._base import (
    DescentParameters,
    InputParameters,
    KernelParameters,
    LabelParameters,
    StopParameters,
    parameters,
)
from jaxml.sklearn._transformers import Embedder, SupervisedTransformer
from jaxml.sklearn._tuples import ComparisonEstimator, PairEstimator
from jaxml.typing import Kernel, Labels, Rows


@parameters
class LMNN(KernelParameters, DescentParameters, LabelParameters, Embedder):
    """`baselines.lmnn.fit` as a transformer."""

    rank: int | None = None
    k: int = 3
    push: float = 0.5

    _function = staticmethod(lmnn.fit)


@parameters
class NCA(KernelParameters, DescentParameters, LabelParameters, Embedder):
    """`baselines.nca.fit` as a transformer."""

    rank: int | None = None
    lam: float = 0.0

    _function = staticmethod(nca.fit)


@parameters
class MLKR(KernelParameters, DescentParameters, Embedder):
    """`baselines.mlkr.fit` as a transformer. `y` is real targets."""

    rank: int | None = None
    lam: float = 0.0

    _function = staticmethod(mlkr.fit)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@parameters
class KernelPCA(KernelParameters, Embedder):
    """`baselines.kpca.fit` as a transformer. It needs no labels."""

    kernel: Kernel | None = "rbf"
    rank: int | None = None
    whiten: bool = False

    _function = staticmethod(kpca.fit)

    def fit(self, X: Rows, y: Labels | None = None) -> Self:
        """`y` is ignored."""
        return super().fit(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags


@parameters
class GBLMNN(InputParameters, StopParameters, LabelParameters, Embedder):
    """`baselines.gblmnn.fit` as a transformer."""

    num_trees: int = 50
    depth: int = 4
    learning_rate: float = 0.01
    rank: int | None = None
    k: int = 3
    push: float = 0.5

    _function = staticmethod(gblmnn.fit)


@parameters
class _Bases(DescentParameters):
    lam: float = 1e-4
    num_bases: int = 400


@parameters
class _Neighbors(_Bases, LabelParameters):
    k: int = 3
    impostors: int = 10


@parameters
class SCML(KernelParameters, _Neighbors, Embedder):
    """`baselines.scml.fit` as a transformer."""

    _function = staticmethod(scml.fit)


@parameters
class SCMLTriplets(KernelParameters, _Bases, ComparisonEstimator):
    """`baselines.scml.fit_triplets`, on triplets of shape (n, 3, features)."""

    _function = staticmethod(scml.fit_triplets)
    _size = 3


@parameters
class LocalSCML(InputParameters, _Neighbors, SupervisedTransformer):
    """`baselines.scml.fit_local`. It has no embedding, so `transform` gives each row's dissimilarity
    to every training row, for `KNeighborsClassifier(metric="precomputed")`."""

    _function = staticmethod(scml.fit_local)

    def fit(self, X: Rows, y: Labels | None = None) -> Self:
        """Learn the dissimilarity, and keep the rows."""
        X, y = self._checked(X, y)
        self._learn(X, y)
        self.rows_ = X.copy()
        return self

    def _transform(self, X: Any) -> Any:
        return self.metric_.pairwise(X, self.rows_)

    @property
    def _n_features_out(self) -> int:
        return len(self.rows_)


@parameters
class LFDA(KernelParameters, LabelParameters, Embedder):
    """`baselines.lfda.fit` as a transformer."""

    rank: int | None = None
    k: int = 7
    lam: float | None = None

    _function = staticmethod(lfda.fit)


@parameters
class _RCA(KernelParameters):
    rank: int | None = None
    lam: float = 0.1


@parameters
class RCA(_RCA, LabelParameters, Embedder):
    """`baselines.rca.fit` as a transformer."""

    _function = staticmethod(rca.fit)


@parameters
class RCAPairs(_RCA, PairEstimator):
    """`baselines.rca.fit_pairs` as a classifier of pairs."""

    _function = staticmethod(rca.fit_pairs)


@parameters
class _Drawn(LabelParameters):
    num_constraints: int | None = None


@parameters
class _ITML(KernelParameters, StopParameters):
    slack: float = 0.1
    bounds: tuple[float, float] | None = None


@parameters
class ITML(_ITML, _Drawn, Embedder):
    """`baselines.itml.fit` as a transformer."""

    _function = staticmethod(itml.fit)


@parameters
class ITMLPairs(_ITML, PairEstimator):
    """`baselines.itml.fit_pairs` as a classifier of pairs."""

    _function = staticmethod(itml.fit_pairs)


@parameters
class _MMC(KernelParameters, StopParameters):
    lam: float | None = None


@parameters
class MMC(_MMC, _Drawn, Embedder):
    """`baselines.mmc.fit` as a transformer."""

    _function = staticmethod(mmc.fit)


@parameters
class MMCPairs(_MMC, PairEstimator):
    """`baselines.mmc.fit_pairs` as a classifier of pairs."""

    _function = staticmethod(mmc.fit_pairs)


@parameters
class _SDML(KernelParameters, StopParameters):
    balance: float | None = None
    lam: float = 0.01


@parameters
class SDML(_SDML, _Drawn, Embedder):
    """`baselines.sdml.fit` as a transformer."""

    _function = staticmethod(sdml.fit)


@parameters
class SDMLPairs(_SDML, PairEstimator):
    """`baselines.sdml.fit_pairs` as a classifier of pairs."""

    _function = staticmethod(sdml.fit_pairs)


@parameters
class _LSML(KernelParameters, StopParameters):
    lam: float | None = None


@parameters
class LSML(_LSML, _Drawn, Embedder):
    """`baselines.lsml.fit` as a transformer."""

    _function = staticmethod(lsml.fit)


@parameters
class LSMLQuadruplets(_LSML, ComparisonEstimator):
    """`baselines.lsml.fit_quadruplets`, on quadruplets of shape (n, 4, features)."""

    _function = staticmethod(lsml.fit_quadruplets)
    _size = 4
