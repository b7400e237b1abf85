"""`adapt.fit` as a transformer."""

from typing import Self

from jaxml import adapt
from jaxml.sklearn._base import LabelParameters, parameters
from jaxml.sklearn._transformers import Embedder
from jaxml.typing import Labels, Rows


@parameters
class Adapter(LabelParameters, Embedder):
    """`adapt.fit` as a transformer. `result_` has the held-out scores."""

    new_classes: float = 0.5
    linear: bool = False
    rank: int | None = None

    _function = staticmethod(adapt.fit)

    def fit(self, X: Rows, y: Labels | None = None, groups: Labels | None = None) -> Self:
        """Learn the metric from rows and their labels. Rows that share one of the `groups` are held out together."""
        return self._learn(*self._checked(X, y), groups=groups)
