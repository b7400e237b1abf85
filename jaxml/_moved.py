"""Pickles name modules, so the released homes and names of classes stay importable."""

import importlib
import sys

from jaxml._inputs import labels
from jaxml.evaluate import Ranking, Retrieval, _ranking, _retrieval

_HOMES = {
    "_bounds": "_model.bounds",
    "_coordinates": "_space.coordinates",
    "_features": "_model.features",
    "_kernel": "_model.kernel",
    "_limits": "_runtime.limits",
    "_metric": "_model.metric",
    "_pytree": "_runtime.functions",
    "_result": "_model.result",
    "_solvers.optimizers": "_descent.optimizers",
    "_solvers.preconditioner": "_descent.preconditioner",
    "_solvers.status": "_runtime.status",
    "_solvers.training": "_descent.loop",
    "_training": "_descent.optimizers",
    "baselines._forest": "_model.forest",
    "baselines._local_metric": "_model.local_metric",
}


def _with_attributes(scores: type) -> type:
    """Old pickles set the optional fields of these named tuples as attributes, which a subclass lets them do."""

    def reduced(old: tuple[object, ...]) -> tuple[type, tuple[object, ...]]:
        return scores, tuple(getattr(old, name) for name in vars(scores)["_fields"])

    return type(scores.__name__, (scores,), vars(scores)["_field_defaults"] | {"__reduce__": reduced})


def keep_released_paths() -> None:
    for released, current in _HOMES.items():
        sys.modules[f"jaxml.{released}"] = importlib.import_module(f"jaxml.{current}")
    vars(labels)["Labels"] = labels.Encoded
    vars(_ranking)["Ranking"], vars(_retrieval)["Retrieval"] = map(_with_attributes, (Ranking, Retrieval))
