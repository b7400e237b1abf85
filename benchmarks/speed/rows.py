"""The rows of the speed table: their data, both sides, and what is asked of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.speed.data import clusters, digit_pairs, glyphs, scaled, with_landmarks


class Row(NamedTuple):
    title: str
    data: Callable[[], dict]
    ours: str
    quality: str
    peer: str | None = None
    peer_title: str = ""
    goal: float | None = None
    clock: str = "warm"
    """Which of our two times the ratio uses."""
    operations: float | None = None
    """The matrix arithmetic that the job needs, with symmetry counted, where that is most of it."""


def _anchored(n, m):
    return 2.0 * n * m**2


letter, isolet, splice, svmguide1 = (
    functools.partial(scaled, name) for name in ("letter", "isolet", "splice", "svmguide1")
)
_ISOLET = 6238**2 * 617 + 6238**3 / 3
ROWS = {
    "maurer": Row(
        "Maurer on glyphs, to the loop's objective",
        glyphs,
        "maurer_to_target",
        "objective",
        "printed_loop",
        "printed loop",
        30,
        "first",
    ),
    "maurer-defaults": Row(
        "Maurer on glyphs, default settings",
        glyphs,
        "maurer_defaults",
        "objective",
        "printed_loop",
        "printed loop",
        10,
        "first",
    ),
    "convex": Row(
        "`solve_convex` to 1e-3, 2000 digit pairs", digit_pairs, "convex", "objective", "convex", "CVXPY", 30
    ),
    "auto": Row(
        'Kernel RVML on letter, `anchors="auto"`', letter, "auto_anchors", "1-NN %", "kernel_ridge", "KernelRidge", 15
    ),
    "anchors": Row(
        "The same, 1000 anchors",
        letter,
        "fixed_anchors",
        "1-NN %",
        "nystroem",
        "Nystroem + Ridge",
        1.2,
        operations=_anchored(14_000, 1000),
    ),
    "exact": Row(
        "Exact kernel RVML on isolet",
        isolet,
        "exact_kernel",
        "1-NN %",
        "kernel_ridge",
        "KernelRidge",
        1,
        operations=_ISOLET,
    ),
    "linear": Row(
        "Linear RVML on 10⁶ × 100",
        lambda: clusters(10**6, 100),
        "linear",
        "1-NN %",
        "ridge",
        "Ridge",
        1,
        operations=1.2e10,
    ),
    "folds": Row(
        "`cross_validate` on svmguide1",
        svmguide1,
        "cross_validate",
        "best fold mean %",
        "cross_validate",
        "KernelRidge + 1-NN",
        5,
    ),
    "transport": Row("Transport on letter", with_landmarks, "transport", "marginal error", "transport", "POT", 3),
    "knn": Row(
        "1-NN on letter", letter, "nearest", "1-NN %", "nearest", "scikit-learn", 1.5, operations=2 * 14_000 * 6000 * 16
    ),
    "faiss": Row("The same", letter, "nearest", "1-NN %", "faiss_nearest", "faiss", operations=2 * 14_000 * 6000 * 16),
    "auc": Row(
        "Pair ROC area of 10000 × 32",
        lambda: clusters(10**4, 32),
        "pair_auc",
        "area",
        "pair_auc",
        "pdist + roc_auc_score",
        10,
        operations=32e8,
    ),
    "lmnn": Row("LMNN on svmguide1", svmguide1, "lmnn", "1-NN %", "lmnn", "metric-learn", 20, "first"),
    "nca": Row("NCA on svmguide1", svmguide1, "nca", "1-NN %", "nca", "scikit-learn", 5, "first"),
    "nca-isolet": Row("NCA on isolet", isolet, "nca", "1-NN %", "nca", "scikit-learn", 3, "first"),
    "scml": Row("SCML on svmguide1", svmguide1, "scml", "1-NN %", "scml", "metric-learn", 1, "first"),
    "scml-splice": Row("SCML on splice", splice, "scml", "1-NN %", "scml", "metric-learn", 1, "first"),
    "stream-small": Row(
        "RVML stream, 10⁶ × 100", lambda: clusters(10**5, 100, batches=10), "stream", "objective", operations=1.2e10
    ),
    "stream": Row(
        "RVML stream, 10⁷ × 100", lambda: clusters(10**5, 100, batches=100), "stream", "objective", operations=1.2e11
    ),
    "rvml-small": Row(
        "Kernel RVML, 10⁵ × 16, 1000 anchors",
        lambda: clusters(10**5, 16),
        "large_rvml",
        "objective",
        operations=_anchored(1e5, 1000),
    ),
    "rvml-large": Row(
        "Kernel RVML, 10⁶ × 16, 1000 anchors",
        lambda: clusters(10**6, 16),
        "large_rvml",
        "objective",
        operations=_anchored(1e6, 1000),
    ),
    "maurer-small": Row(
        "Kernel Maurer, 10⁵ × 16, 1000 anchors", lambda: clusters(10**5, 16), "large_maurer", "objective"
    ),
    "maurer-large": Row(
        "Kernel Maurer, 10⁶ × 16, 1000 anchors", lambda: clusters(10**6, 16), "large_maurer", "objective"
    ),
    "exact-defaults": Row(
        "Exact kernel RVML on isolet, default solver and width",
        isolet,
        "exact_defaults",
        "1-NN %",
        "kernel_ridge",
        "KernelRidge",
    ),
    "retrieval": Row(
        "`retrieval_scores`, 20000 × 32 in 10 classes", lambda: clusters(20_000, 32), "retrieval", "MAP@R"
    ),
    "many-anchors": Row(
        "Kernel RVML, 10⁵ × 16, 6000 anchors", lambda: clusters(10**5, 16), "many_anchors", "objective"
    ),
    "lmnn-letter": Row("LMNN on letter", letter, "lmnn", "1-NN %"),
    "nca-letter": Row("NCA on letter", letter, "nca", "1-NN %"),
    "evaluate-large": Row(
        "1-NN and ROC area, 120000 × 100",
        lambda: clusters(120_000, 100),
        "large_evaluation",
        "area",
        operations=300 * 120_000**2,
    ),
}
