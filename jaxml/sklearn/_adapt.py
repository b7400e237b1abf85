"""`adapt.fit` as a transformer."""

from jaxml import adapt
from jaxml.sklearn._base import parameters
from jaxml.sklearn._transformers import Embedder


@parameters
class Adapter(Embedder):
    """`adapt.fit` as a transformer. `result_` has the held-out scores."""

    new_classes: float = 0.5
    linear: bool = False

    _function = staticmethod(adapt.fit)
