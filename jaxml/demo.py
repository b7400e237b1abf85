"""Learn a metric with each method, offline, and compare it with the plain distance."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax

import jaxml
from jaxml import evaluate, kernels, maurer, rvml
from jaxml._runtime.extras import needs_extra

__all__: list[str] = []


def _report(seconds: float, rows: dict[str, tuple[float, float]]) -> None:
    print(f"  {'':<18}{'before':>8}{'after':>8}")
    for name, (before, after) in rows.items():
        print(f"  {name:<18}{before:>8.4f}{after:>8.4f}")
    print(f"  fitted in {seconds:.1f} s, compilation included\n", flush=True)


def _handwritten_digits(progress: bool) -> None:
    with needs_extra("demo"):
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.5, random_state=0, stratify=y)
    print(f"RVML with an RBF kernel: {len(x)} handwritten digits to train, {len(x_test)} to test", flush=True)
    started = time.perf_counter()
    metric = jax.block_until_ready(rvml.fit(x, y, kernel=kernels.rbf, standardize=False, progress=progress)).metric
    seconds, z, z_test = time.perf_counter() - started, metric(x), metric(x_test)
    accuracy = evaluate.knn_accuracy(x, y, x_test, y_test), evaluate.knn_accuracy(z, y, z_test, y_test)
    _report(
        seconds,
        {
            "1-NN accuracy": accuracy,
            "pair ROC area": (evaluate.pair_auc(x_test, y_test), evaluate.pair_auc(z_test, y_test)),
        },
    )


def _letters_to_digits(key: jax.Array, progress: bool) -> tuple[Any, Any, Any]:
    print("Maurer's transfer: trained on rotated, scaled letters, tested on unseen digits", flush=True)
    letters = jaxml.datasets.glyphs("ABCDEFGHJKLMPQRSTUVX", 150, key=key)
    x, y = jaxml.datasets.glyphs("012345678", 100, key=jax.random.fold_in(key, 1))
    started = time.perf_counter()
    metric = jax.block_until_ready(
        maurer.fit(*letters, key=key, kernel=kernels.normalized_rbf, progress=progress)
    ).metric
    seconds, z = time.perf_counter() - started, metric(x)
    errors = evaluate.one_shot_error(x, y, key=key), evaluate.one_shot_error(z, y, key=key)
    _report(seconds, {"one-shot error": errors, "pair ROC area": (evaluate.pair_auc(x, y), evaluate.pair_auc(z, y))})
    return x, y, z


def _draw(plot: Any, key: jax.Array, x: Any, y: Any, z: Any, path: Path) -> None:
    figure, (before, after, curves) = plot.plt.subplots(1, 3, figsize=(11, 3.9), layout="constrained")
    plot.one_shot_gallery(x, y, x, key=key, ax=before).set_title("Nearest digits by pixels")
    plot.one_shot_gallery(x, y, z, key=key, ax=after).set_title("By a metric learned on letters")
    plot.roc({"pixels": x, "learned": z}, y, ax=curves).set_title("Are two digits the same?")
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxml.demo", description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a picture, such as demo.png")
    parser.add_argument("--no-progress", action="store_true", help="hide the progress bars")
    options = parser.parse_args()
    if options.plot and not options.plot.parent.is_dir():
        parser.error(f"the folder {options.plot.parent} does not exist")
    key = jax.random.key(0)
    try:
        plot = jaxml.plot if options.plot else None
        print(f"jaxml {jaxml.__version__} on {jax.devices()[0].device_kind}\n")
        _handwritten_digits(not options.no_progress)
        x, y, z = _letters_to_digits(key, not options.no_progress)
    except ModuleNotFoundError as error:
        raise SystemExit(str(error)) from None
    if plot:
        _draw(plot, key, x, y, z, options.plot)


if __name__ == "__main__":
    _main()
