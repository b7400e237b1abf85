"""Opens the pickles of releases up to 0.1.0, which name classes by their modules and hold their attributes.

Later pickles hold the stored form instead. When a class that `tests/released` names moves or changes, convert it here.
"""

import importlib
import sys

_HOMES = {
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


def keep_released_paths() -> None:
    for released, current in _HOMES.items():
        sys.modules[f"jaxml.{released}"] = importlib.import_module(f"jaxml.{current}")
