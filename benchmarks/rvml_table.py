"""Every learner on the eight sets of Perrot and Habrard (2015), beside their figures. Keep the machine idle."""

import functools
import time
from pathlib import Path

import jax
import numpy as np
from tqdm.auto import tqdm

import jaxml
from benchmarks import harness, published
from jaxml import datasets, evaluate, kernels, rvml

# Above this many training rows, a kernel's folds, kernel PCA and Maurer's kernel use anchors.
LARGE = 10_000
# Each column is divided by its own 3σ.
AS_IN_THE_PAPER = {"standardize": True}


def cross_validated(x, y, key, *, kernel, targets):
    anchors = "auto" if kernel is not None and len(x) > LARGE else None
    fit = rvml.cross_validate(x, y, key=key, kernel=kernel, targets=targets, anchors=anchors, **AS_IN_THE_PAPER)
    if anchors is None:
        return fit
    points = targets if fit.virtual_points is None else fit.virtual_points
    return rvml.fit(x, y, kernel=kernel, targets=points, lam=fit.lam, solver="cholesky", **AS_IN_THE_PAPER)


def kernel_pca(x, y, key):
    """Whitened, on raw columns. The paper says neither, but its figures on official splits come out exactly so."""
    anchors = 1000 if len(x) > LARGE else None
    return jaxml.baselines.kpca.fit(x, key=key, whiten=True, standardize=False, anchors=anchors)


def accuracy(metric, x, y, x_test, y_test):
    if isinstance(metric, jaxml.Metric):
        return evaluate.knn_accuracy(metric(x), y, metric(x_test), y_test)
    return evaluate.knn_accuracy(x, y, x_test, y_test, dissimilarity=metric.pairwise)


def best_settings(function, candidates, x, y, key, **options):
    """With few rows for its columns a method overfits, so one of `candidates` is chosen on held-out training rows."""
    if len(x) > 10 * x.shape[1]:
        return {}
    rows = harness.split({"x": x, "y": y})
    return max(candidates, key=lambda each: accuracy(function(*rows[:2], key=key, **each, **options).metric, *rows))


def stopped_early(function, x, y, key, **options):
    """LMNN has no regulariser but its number of steps."""
    steps = [{"max_steps": count, "tol": 0} for count in (25, 50, 200)]
    return function(x, y, key=key, **best_settings(jaxml.baselines.lmnn.fit, steps, x, y, key, **options), **options)


def tuned_scml(function, x, y, key, **options):
    penalties = [{"lam": lam} for lam in (0, 1e-4, 1e-2)]
    return function(x, y, key=key, **best_settings(function, penalties, x, y, key, **options), **options)


def lmnn_after_kernel_pca(x, y, key):
    features = kernel_pca(x, y, key).metric
    return stopped_early(jaxml.baselines.lmnn.fit, x, y, key, features=features, standardize=False)


PAPER = {
    "1NN": None,
    "RVML-Lin-OT": functools.partial(cross_validated, kernel=None, targets="transport"),
    "RVML-Lin-Class": functools.partial(cross_validated, kernel=None, targets="classes"),
    "RVML-RBF-OT": functools.partial(cross_validated, kernel=kernels.rbf, targets="transport"),
    "RVML-RBF-Class": functools.partial(cross_validated, kernel=kernels.rbf, targets="classes"),
    "search": lambda x, y, key: rvml.search(x, y, key=key),
}
BASELINES = {
    "LMNN": functools.partial(stopped_early, jaxml.baselines.lmnn.fit, **AS_IN_THE_PAPER),
    "SCML": functools.partial(tuned_scml, jaxml.baselines.scml.fit, **AS_IN_THE_PAPER),
    "1NN-KPCA": kernel_pca,
    "LMNN-KPCA": lmnn_after_kernel_pca,
    "GBLMNN": functools.partial(stopped_early, jaxml.baselines.gblmnn.fit, **AS_IN_THE_PAPER),
    "SCML-Local": functools.partial(tuned_scml, jaxml.baselines.scml.fit_local, **AS_IN_THE_PAPER),
    "NCA": lambda x, y, key: jaxml.baselines.nca.fit(x, y, key=key, **AS_IN_THE_PAPER),
    "Maurer-Lin": lambda x, y, key: jaxml.maurer.fit(x, y, key=key, **AS_IN_THE_PAPER),
    "Maurer-RBF": lambda x, y, key: jaxml.maurer.fit(
        x, y, key=key, kernel=kernels.rbf, anchors=1000 if len(x) > LARGE else None, **AS_IN_THE_PAPER
    ),
}
CLASSICS = {
    name.upper(): lambda x, y, key, name=name: getattr(jaxml.baselines, name).fit(x, y, key=key, **AS_IN_THE_PAPER)
    for name in ("lfda", "rca", "itml", "mmc", "lsml", "sdml")
} | {"MLKR": lambda x, y, key: jaxml.baselines.mlkr.fit(x, jaxml.virtual_points.classes(y), key=key, **AS_IN_THE_PAPER)}
METHODS = PAPER | BASELINES | CLASSICS


def measure(data, method, seed):
    x, y, x_test, y_test = harness.split(data, seed)
    if METHODS[method] is None:
        x, x_test = harness.standardized(x, x_test)
        return {"accuracy": 100 * evaluate.knn_accuracy(x, y, x_test, y_test), "seconds": 0.0}
    started = time.perf_counter()
    fit = jax.block_until_ready(METHODS[method](x, y, jax.random.key(seed)))
    record = {"seconds": time.perf_counter() - started, "converged": bool(fit.converged)}
    chosen = {"lam": None if fit.lam is None else float(fit.lam), "kernel": str(getattr(fit, "kernel", ""))}
    return record | chosen | {"accuracy": 100 * accuracy(fit.metric, x, y, x_test, y_test)}


def cell(name, method, records):
    """Measured, then published in brackets, with a mark if they are too far apart, then the median time."""
    accuracies = [record["accuracy"] for record in records]
    mean, seconds = np.mean(accuracies), np.median([record["seconds"] for record in records])
    text = f"{mean:.2f}" + f"±{np.std(accuracies):.1f}" * (len(records) > 1)
    if method == "search":
        text += f" ({max(published.mean_and_deviation(each)[0] for each in published.RVML[name].values()):.2f})"
    elif method in published.RVML[name]:
        reference, deviation = published.mean_and_deviation(published.RVML[name][method])
        if method in PAPER:
            off = abs(mean - reference) > (2 * deviation if deviation else 1.5)
        else:
            off = reference - mean > (2 * deviation if deviation else 2)
        text += f" ({reference:.2f}){' †' * bool(off)}"
    unfinished = not all(record.get("converged", True) for record in records) and method in CLASSICS
    return text + f"<br>{float(f'{seconds:.2g}'):g} s{' ‡' * unfinished}" * (METHODS[method] is not None)


def plot(cells, sets, path):
    """Accuracy against fitting time, one panel a set."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator, NullLocator

    columns = min(len(sets), 4)
    rows = -(-len(sets) // columns)
    size = max(3.8 * columns, 10), 3.2 * rows + 0.8
    figure, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    timed = [method for method in METHODS if method != "1NN"]
    for axes, name in zip(grid.flat, sets, strict=False):
        for index, method in enumerate(timed):
            if records := cells.get((name, method)):
                seconds = np.median([record["seconds"] for record in records])
                axes.scatter(
                    seconds,
                    np.mean([record["accuracy"] for record in records]),
                    label=method,
                    color=f"C{index % 10}",
                    marker="o" if method in PAPER else "^sD"[index // 10],
                )
        axes.set(title=name, xscale="log", xlabel="seconds to fit", ylabel="1-NN accuracy (%)")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_locator=NullLocator())
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=80)


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--sets", nargs="+", choices=published.RVML)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--splits", type=int, default=10, help="random splits for RVML and 1-NN")
    arguments.add_argument("--baseline-splits", type=int, default=1, help="for the other learners")
    arguments.add_argument("--large-splits", type=int, default=3, help="at most so many for letter")
    arguments.add_argument("--plot", type=Path, help="save accuracy against fitting time here")
    options = arguments.parse_args()
    results = harness.Results("rvml", options)
    sets = options.sets or (["dslr"] if options.quick else list(published.RVML))
    cells = {}
    for name in sets:
        data = datasets.load(name)
        for method in tqdm(options.methods, desc=name, leave=False, disable=None):
            splits = options.splits if method in PAPER else options.baseline_splits
            splits = min(splits, options.large_splits) if len(data.get("x", ())) > LARGE else splits
            seeds = range(1 if options.quick or "x" not in data else splits)
            cells[name, method] = [
                results.measure(f"{name}/{method}/{seed}", measure, data, method, seed) for seed in seeds
            ]
        jax.clear_caches()
    print("1-NN accuracy in percent: measured (published; for search, the best published column), and seconds to fit.")
    print("† marks a cell outside the tolerance, and ‡ a classic learner that ran out of steps.\n")
    rows = [[method, *(cell(name, method, cells[name, method]) for name in sets)] for method in options.methods]
    print(harness.table(["Learner", *sets], rows), end="\n\n")
    if options.plot:
        plot(cells, sets, options.plot)
    print(f"Results are in {results.path}")


if __name__ == "__main__":
    main()
