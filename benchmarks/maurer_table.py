"""Regenerate the transfer results of Maurer (2008): train on some classes, test on others."""

import string
import time

import jax
import numpy as np
from tqdm.auto import tqdm

from benchmarks import harness, published
from benchmarks.speed import peers
from jaxml import datasets, evaluate, kernels, maurer, regularizers

# No two of these become alike under rotation.
LETTERS, DIGITS = "ABCDEFGHJKLMPQRSTUVX", "012345678"
NOT_DOWNLOADED = ("handwriting", "alphadigits")
REGULARIZERS = {"gram_norm": (regularizers.gram_norm, 0.005), "trace": (regularizers.trace, 0.001)}


def rendered(train, per_class, test, **changes):
    keys = jax.random.split(jax.random.key(0))
    return *datasets.glyphs(train, per_class, key=keys[0], **changes), *datasets.glyphs(
        test, 100, key=keys[1], **changes
    )


def by_class(name, is_training):
    data = datasets.load(name)
    used = data["angle"] % 10 == 0 if "angle" in data else slice(None)
    x, y = data["x"][used], data["y"][used]
    return x[is_training(y)], y[is_training(y)], x[~is_training(y)], y[~is_training(y)]


def handwriting():
    letters, digits = datasets.load("nist_letters"), datasets.load("mnist")
    return letters["x"], letters["y"], digits["x_test"], digits["y_test"]


TASKS = {
    "rotation+scale": lambda: rendered(LETTERS, 200, DIGITS),
    "rotation": lambda: rendered(LETTERS, 100, DIGITS, scale=False),
    "scale": lambda: rendered(string.ascii_letters, 30, string.digits, rotate=False),
    "coil100": lambda: by_class("coil100", lambda y: y <= 80),
    "att_faces": lambda: by_class("att_faces", lambda y: y <= 35),
    "handwriting": handwriting,
    "alphadigits": lambda: by_class("alphadigits", lambda y: y >= 10),
}


def unit_length(images):
    """The paper's input space, which its kernel sees."""
    rows = images.reshape(len(images), -1).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def scores(z, y):
    return [evaluate.pair_auc(z, y), evaluate.one_shot_error(z, y, key=jax.random.key(1))]


def measure(task, regularizer):
    x, y, x_test, y_test = TASKS[task]()
    function, lam = REGULARIZERS[regularizer]
    started = time.perf_counter()
    fit = maurer.fit(
        x, y, key=jax.random.key(0), kernel=kernels.normalized_rbf, rank=100, regularizer=function, lam=lam
    )
    seconds = time.perf_counter() - started
    spectrum = fit.metric.spectrum()
    squares = np.asarray(spectrum.singular_values) ** 2
    return {
        "input": scores(unit_length(x_test), y_test),
        "learned": scores(fit.metric(x_test), y_test),
        "seconds": seconds,
        "objective": float(fit.objective),
        "essential_rank": int(spectrum.essential_rank),
        "norms": [float(norm) for norm in (spectrum.trace_norm, spectrum.frobenius_norm, spectrum.spectral_norm)],
        "strong_rank": int(np.sum(squares > 0.02 * squares[0])),
    }


def search(task):
    x, y, x_test, y_test = TASKS[task]()
    started = time.perf_counter()
    found = jax.block_until_ready(maurer.search(x, y, key=jax.random.key(0)))
    record = {"seconds": round(time.perf_counter() - started, 1), "choice": repr(found.trials[0])}
    return record | {"learned": scores(found.metric(x_test), y_test)}


def printed_loop(task):
    """Where the paper's own algorithm stands after its 10⁶ steps, from a tiny start."""
    from threadpoolctl import threadpool_limits

    run, objective = peers.printed_loop(*TASKS[task]()[:2], steps=10**6, start=1e-3)
    with threadpool_limits(1):  # Its products are too small to share.
        _, operator = result = run()
    values = np.linalg.svd(operator, compute_uv=False)
    return {
        "objective": float(objective(result)),
        "norms": [float(norm) for norm in (values.sum(), np.linalg.norm(values), values[0])],
        "essential_rank": int(np.sum(values > 0.02 * values[0])),
    }


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--tasks", nargs="+", choices=TASKS)
    arguments.add_argument("--search", action="store_true", help="compare maurer.search with maurer.fit instead")
    arguments.add_argument("--loop", action="store_true", help="show the spectrum of the paper's loop instead")
    options = arguments.parse_args()
    results, rows = harness.Results("maurer", options), []
    tasks = options.tasks or (["att_faces"] if options.quick else list(TASKS))
    for task in [task for task in tasks if task in NOT_DOWNLOADED]:
        try:
            TASKS[task]()
        except ValueError as error:
            print(f"Skipping {task}: {error}")
            tasks.remove(task)
    if options.loop:
        for task in tasks:
            print(task, results.measure(f"{task}/loop", printed_loop, task))
        return
    if options.search:
        for task in tasks:
            both = (
                results.measure(f"{task}/search", search, task),
                results.measure(f"{task}/gram_norm", measure, task, "gram_norm"),
            )
            rows.append(
                [task, *("{:.4f} / {:.4f}, {:.0f} s".format(*each["learned"], each["seconds"]) for each in both)]
            )
        print(harness.table(["Task", "`maurer.search`", "`maurer.fit`, at the paper's settings"], rows))
        return
    for task, regularizer in tqdm([(task, name) for task in tasks for name in REGULARIZERS], leave=False, disable=None):
        record = results.measure(f"{task}/{regularizer}", measure, task, regularizer)
        *pairs, rank = published.MAURER.get(task, ((), (), None))
        before, after = (" ({:.3f} / {:.3f})".format(*pair) if pair else "" for pair in pairs)
        rows.append(
            [
                task,
                regularizer,
                "{:.3f} / {:.3f}".format(*record["input"]) + before,
                "{:.4f} / {:.4f}".format(*record["learned"]) + after * (regularizer == "gram_norm"),
                f"{record['essential_rank']}" + f" ({rank})" * (rank is not None and regularizer == "gram_norm"),
                record["strong_rank"],
                "{:.0f}, {:.1f}, {:.1f}".format(*record["norms"]),
            ]
        )
    print("ROC area / one-shot error on unseen classes: measured (published).\n")
    header = ["Task", "Regulariser", "Input space", "Learned", "Essential rank", "The same for M"]
    header += ["Trace, Frobenius, spectral norm"]
    print(harness.table(header, rows), f"\nResults are in {results.path}", sep="\n")


if __name__ == "__main__":
    main()
