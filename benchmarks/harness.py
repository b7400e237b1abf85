"""What the benchmark commands share: arguments, resumable results, splits and tables."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

OUTPUT = Path(__file__).parent / "output"
# In larger sets, chance alone keeps the classes in proportion.
STRATIFIED_ROWS = 10_000


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="a small run that only shows the command works")
    arguments.add_argument("--output", type=Path, help="the JSON file; results already in it are kept")
    arguments.add_argument("--fresh", action="store_true", help="ignore results already in the JSON file")
    return arguments


def machine() -> dict[str, Any]:
    import jax

    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    return {
        "cpu": names[0].split(": ")[1] if names else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def _as_json(content: dict[str, Any]) -> str:
    """A line for each measurement, with no more digits than mean anything."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.pop("results").items())
    return f'{json.dumps(rounded)[:-1]}, "results": {{\n{lines}\n}}}}\n'


class Results:
    """Measurements by name, written after each one so that an interrupted run resumes."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.path = options.output or OUTPUT / f"{name}{'-quick' * options.quick}.json"
        self.content = {"machine": machine(), "quick": options.quick, "results": {}}
        if self.path.exists() and not options.fresh:
            self.content = json.loads(self.path.read_text())
            if self.content["quick"] != options.quick:
                raise SystemExit(f"{self.path} holds a run of the other size: pass --fresh or another --output.")

    def get(self, name: str) -> Any:
        return self.content["results"].get(name)

    def measure(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.get(name) is None:
            self.content["results"][name] = function(*arguments)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".part")
            draft.write_text(_as_json(self.content))
            draft.replace(self.path)
        return self.get(name)


def split(data: dict[str, np.ndarray], seed: int = 0) -> tuple[np.ndarray, ...]:
    """x_train, y_train, x_test, y_test: the official split, or a random 70/30 one, class by class in a small set."""
    if "x" not in data:
        return tuple(data[name] for name in ("x_train", "y_train", "x_test", "y_test"))
    x, y = data["x"], data["y"]
    order, trained = np.random.default_rng(seed).permutation(len(y)), np.zeros(len(y), bool)
    for rows in [order[y[order] == label] for label in np.unique(y)] if len(y) <= STRATIFIED_ROWS else [order]:
        trained[rows[: 7 * len(rows) // 10]] = True
    train, test = order[trained[order]], order[~trained[order]]
    return x[train], y[train], x[test], y[test]


def standardized(train: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """(x - mean) / 3σ in float32, with the training rows' statistics."""
    mean, deviation = train.mean(axis=0, dtype=float), train.std(axis=0, dtype=float)
    return [((x - mean) / (3 * np.where(deviation > 0, deviation, 1))).astype(np.float32) for x in (train, *others)]


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    return f"{np.median(values):.3g}" + f" ({min(values):.3g} to {max(values):.3g})" * (len(values) > 1)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
