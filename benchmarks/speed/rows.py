"""The rows of the speed table: their data and both sides."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.speed.data import clusters, digit_pairs, equal_classes, glyphs, letters, scaled, with_landmarks


class Row(NamedTuple):
    title: str
    data: Callable[[], dict]
    ours: str
    quality: str
    peer: str | None = None
    peer_title: str = ""
    operations: float | None = None
    """The matrix arithmetic that the job needs, with symmetry counted, where that is most of it."""
    serial: bool = False
    """Whether the peer was found to be faster on one thread than on two."""
    in_release: bool = True
    """False where the first release runs out of memory, or another row already times it."""


def _anchored(n, m):
    return 2.0 * n * m**2


letter, isolet, splice, svmguide1 = (
    functools.partial(scaled, name) for name in ("letter", "isolet", "splice", "svmguide1")
)
_ISOLET = 6238**2 * 617 + 6238**3 / 3
_LOOP, _RIDGE = ("printed_loop", "printed loop"), ("kernel_ridge", "KernelRidge")
_NEAREST, _RETRIEVAL = 2 * 14_000 * 6000 * 16, functools.partial(clusters, 20_000, 32)
_MILLION = functools.partial(clusters, 10**6, 100)
_LIKE_THE_PEER = "the peer's γ and λ"
# fmt: off
ROWS = {
    "maurer-torch": Row("Maurer on glyphs", glyphs, "maurer_defaults", "objective", "torch_batches", "PyTorch"),
    "maurer-defaults": Row("The same", glyphs, "maurer_defaults", "objective", *_LOOP, serial=True),
    "maurer-letters": Row("Maurer on NIST's letters", letters, "maurer_defaults", "objective", "torch_batches",
                          "PyTorch"),
    "convex": Row("`solve_convex`, 2000 digit pairs, `tol=1e-3`", digit_pairs, "convex", "objective", "convex",
                  "CVXPY", serial=True),
    "convex-defaults": Row("The same, at the default `tol`", digit_pairs, "convex_defaults", "objective", "convex",
                           "CVXPY", serial=True),
    "exact-defaults": Row("Exact kernel RVML on isolet, `lam=1e-5`", isolet, "exact_defaults", "1-NN %", *_RIDGE,
                          operations=_ISOLET),
    "exact": Row(f"Exact kernel RVML on isolet, {_LIKE_THE_PEER}", isolet, "exact_kernel", "1-NN %", *_RIDGE,
                 operations=_ISOLET),
    "exact-lam": Row("The same, at the default γ and λ", isolet, "exact_choosing_lam", "1-NN %", *_RIDGE),
    "auto": Row(f'Kernel RVML on letter, `anchors="auto"`, {_LIKE_THE_PEER}', letter, "auto_anchors", "1-NN %",
                "kernel_ridge", "exact KernelRidge"),
    "auto-lam": Row("The same, at the default γ and λ", letter, "auto_choosing_lam", "1-NN %", "kernel_ridge",
                    "exact KernelRidge"),
    "letter-exact": Row("The same, without anchors", letter, "exact_choosing_lam", "1-NN %", "kernel_ridge",
                        "exact KernelRidge"),
    "anchors": Row(f"With `anchors=1000`, {_LIKE_THE_PEER}", letter, "fixed_anchors", "1-NN %", "nystroem",
                   "Nystroem + Ridge", operations=_anchored(14_000, 1000)),
    "linear": Row("Linear RVML on 10⁶ × 100, `lam=1e-3`", _MILLION, "linear", "1-NN %", "ridge", "Ridge",
                  operations=1.2e10),
    "linear-lam": Row("The same, at the default λ", _MILLION, "linear_choosing_lam", "1-NN %", "ridge", "Ridge"),
    "folds": Row("`cross_validate` on svmguide1, the peer's γ and folds", svmguide1, "cross_validate",
                 "best fold mean %", "cross_validate", "KernelRidge + 1-NN"),
    "folds-splice": Row("The same on splice", splice, "cross_validate", "best fold mean %", "cross_validate",
                        "KernelRidge + 1-NN"),
    "transport": Row("Transport on letter, the peer's landmarks", with_landmarks, "transport", "marginal error",
                     "transport", "POT"),
    "knn": Row("1-NN on letter", letter, "nearest", "1-NN %", "nearest", "scikit-learn", operations=_NEAREST),
    "faiss": Row("The same", letter, "nearest", "1-NN %", "faiss_nearest", "faiss", operations=_NEAREST),
    "retrieval": Row("`retrieval_scores`, 20000 × 32 in 10 classes", _RETRIEVAL, "retrieval", "MAP@R",
                     "numpy_ranking", "NumPy, search only"),
    "retrieval-faiss": Row("The same", _RETRIEVAL, "retrieval", "MAP@R", "faiss_ranking", "faiss, search only"),
    "auc": Row("Pair ROC area of 10000 × 32", lambda: clusters(10**4, 32), "pair_auc", "area", "pair_auc",
               "NumPy", operations=32e8),
    "auc-wide": Row("The same, 3000 × 384", lambda: clusters(3000, 384), "pair_auc", "area", "pair_auc", "NumPy"),
    "lmnn": Row("LMNN on svmguide1", svmguide1, "lmnn", "1-NN %", "lmnn", "metric-learn"),
    "lmnn-float64": Row("The same, in float64", svmguide1, "lmnn_float64", "1-NN %", "lmnn", "metric-learn",
                        in_release=False),
    "nca": Row("NCA on svmguide1", svmguide1, "nca", "1-NN %", "nca", "scikit-learn", serial=True),
    "nca-float64": Row("The same, in float64", svmguide1, "nca_float64", "1-NN %", "nca", "scikit-learn", serial=True,
                       in_release=False),
    "nca-isolet": Row("NCA on isolet", isolet, "nca", "1-NN %", "nca", "scikit-learn"),
    "nca-isolet-float64": Row("The same, in float64", isolet, "nca_float64", "1-NN %", "nca", "scikit-learn",
                              in_release=False),
    "scml": Row("SCML on svmguide1", svmguide1, "scml", "1-NN %", "scml", "metric-learn"),
    "scml-splice": Row("SCML on splice", splice, "scml", "1-NN %", "scml", "metric-learn"),
    "stream-small": Row("RVML stream, 10⁶ × 100, `lam=1e-3`", lambda: clusters(10**5, 100, batches=10), "stream",
                        "objective", operations=1.2e10),
    "stream": Row("The same, 10⁷ × 100", lambda: clusters(10**5, 100, batches=100), "stream", "objective",
                  operations=1.2e11),
    "rvml-small": Row("Kernel RVML, 10⁵ × 16, `anchors=1000, lam=1e-5`", lambda: clusters(10**5, 16), "large_rvml",
                      "objective", operations=_anchored(1e5, 1000)),
    "rvml-large": Row("The same, 10⁶ × 16", lambda: clusters(10**6, 16), "large_rvml", "objective",
                      operations=_anchored(1e6, 1000)),
    "many-anchors": Row("The same, 10⁵ × 16, `anchors=6000`", lambda: clusters(10**5, 16), "many_anchors", "objective"),
    "few-classes": Row("Linear RVML, 150000 × 32 in 50 classes", lambda: equal_classes(150_000, 32, 50),
                       "linear_defaults", "objective"),
    "many-classes": Row("The same, in 50000 classes", lambda: equal_classes(150_000, 32, 50_000), "linear_defaults",
                        "objective", in_release=False),
    "maurer-small": Row("Kernel Maurer, 10⁵ × 16, `anchors=1000`", lambda: clusters(10**5, 16), "large_maurer",
                        "objective"),
    "maurer-large": Row("The same, 10⁶ × 16", lambda: clusters(10**6, 16), "large_maurer", "objective"),
    "lmnn-letter": Row("LMNN on letter", letter, "lmnn", "1-NN %"),
    "nca-letter": Row("NCA on letter", letter, "nca", "1-NN %"),
    "evaluate-large": Row("1-NN and ROC area, 40000 × 100", lambda: clusters(40_000, 100), "large_evaluation", "area",
                          operations=300 * 40_000**2),
}
# fmt: on

# The function in special.py that does a row's job, and how.
SPECIAL = {
    "maurer-torch": ("torch_preconditioned", "60 steps in PyTorch, preconditioned by a kernel ridge solve"),
    "maurer-letters": ("torch_preconditioned", "The same"),
    "convex": ("convex_lbfgs", "SciPy's L-BFGS on a factor of rank 16, in float64, with no bound on the gap"),
    "exact": ("kernel_lapack", "One triangle of the Gram matrix, factored in place"),
    "auto": ("more_anchors", "1500 random anchors, with triangular products"),
    "anchors": ("nystroem_lapack", "1000 random anchors, with triangular products"),
    "linear": ("normal_equations", "The normal equations, summed over blocks"),
    "folds": ("folds_low_rank", "LAPACK's pivoted Cholesky factor, and a k-d tree"),
    "folds-splice": ("folds_lapack", "A loop over LAPACK's solver, and a k-d tree"),
    "transport": ("transport_by_class", "Sinkhorn on one fixed kernel, with a factor for each class"),
    "knn": ("blocked_nearest", "A product and an argmin for each block"),
    "retrieval": ("packed_ranking", "Sorts distances whose last bit is the label; MAP@R only, with no care for ties"),
    "auc": ("pair_auc_by_class", "Each pair's distance once, two sorts and a search"),
    "auc-wide": ("pair_auc_by_class", "The same"),
    "lmnn": ("torch_lmnn", "100 Adam steps in PyTorch, on sampled impostors"),
    "nca": ("narrow_nca", "100 Adam steps in PyTorch, on batches"),
    "nca-isolet": ("wide_nca", "The same, at rank 128"),
}
