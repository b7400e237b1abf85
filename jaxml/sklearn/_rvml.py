"""RVML as a transformer."""

from typing import Any

from jaxml import rvml
from jaxml.sklearn._base import WeightedEmbedder


class RVML(WeightedEmbedder):
    """`rvml.fit` as a transformer.

    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> RVML().fit(X, y).transform(X).shape
    (178, 3)
    """

    _function = staticmethod(rvml.fit)

    def __init__(
        self,
        *,
        kernel: Any = None,
        gamma: float | None = None,
        anchors: Any = None,
        targets: Any = "classes",
        lam: float | None = None,
        solver: str = "auto",
        intercept: bool = False,
        rank: int | None = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())
