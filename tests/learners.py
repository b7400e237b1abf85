"""Every learner behind one signature, `(x, y, **options)`, for the suites that run over all of them."""

import functools

import numpy as np

from jaxml import kernels, maurer, rvml
from jaxml.baselines import gblmnn, kpca, lmnn, nca, scml
from tests.helpers import KEY


def _on_pairs(function):
    """Each row with the next and with the third after it, which `blobs` makes a classmate."""

    def fit(x, y, **options):
        x, rows = x.toarray() if hasattr(x, "toarray") else np.asarray(x), np.arange(len(y))
        left, right = np.tile(rows, 2), np.concatenate([np.roll(rows, 1), np.roll(rows, 3)])
        return function(x[left], x[right], np.asarray(y)[left] == np.asarray(y)[right], **options)

    return fit


def _with(function, **options):
    return functools.partial(function, key=KEY, **options)


FROM_LABELS = {
    "rvml": _with(rvml.fit),
    "rvml_kernel": _with(rvml.fit, kernel=kernels.rbf, lam=1e-3),
    "rvml_anchors": _with(rvml.fit, kernel=kernels.laplacian, lam=1e-3, anchors=30),
    "rvml_transport": _with(rvml.fit, targets="transport", lam=1e-3),
    "rvml_cross_validate": _with(rvml.cross_validate),
    "rvml_search": _with(rvml.search, kernels=[None, kernels.rbf], widths=[1.0]),
    "rvml_stream": lambda x, y, num_classes=4, lam=1e-3, **options: rvml.fit_stream(
        [(x, y)], num_classes=num_classes, lam=lam, **options
    ),
    "maurer": _with(maurer.fit),
    "maurer_kernel": _with(maurer.fit, kernel=kernels.rbf, rank=4),
    "maurer_stream": lambda x, y, **options: maurer.fit_stream([(x, y)] * 30, key=KEY, **options),
    "lmnn": _with(lmnn.fit),
    "nca": _with(nca.fit),
    "kpca": _with(kpca.fit, rank=5),
    "scml": _with(scml.fit, num_bases=12),
    "scml_local": _with(scml.fit_local, num_bases=12),
    "gblmnn": _with(gblmnn.fit, num_trees=3),
}
FROM_PAIRS = {
    "maurer_pairs": _on_pairs(_with(maurer.fit_pairs)),
    "maurer_convex": _on_pairs(_with(maurer.solve_convex)),
}
LEARNERS = FROM_LABELS | FROM_PAIRS
