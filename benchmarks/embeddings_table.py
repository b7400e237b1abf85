"""`adapt` on pretrained embeddings and pixels, beside the cosine, shrinkage LDA and a head trained in PyTorch."""

import functools
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import normalize
from tqdm.auto import tqdm

from benchmarks import harness
from jaxml import adapt, datasets, evaluate, rvml
from jaxml._selection.folds import class_folds

KEY = jax.random.key(0)


def known_and_new(data):
    """Train on two classes in three. Score the test rows of those, and of the others."""
    x, y, x_test, y_test = harness.split(data)
    x, x_test, known = np.float32(x), np.float32(x_test), y_test % 3 != 0
    return (
        x[y % 3 != 0],
        y[y % 3 != 0],
        {"known": (x_test[known], y_test[known]), "new": (x_test[~known], y_test[~known])},
    )


def omniglot():
    data = datasets.load("omniglot_subset")
    x, trained = (
        np.float32(data["x"].reshape(-1, 21, 5, 21, 5).mean(axis=(2, 4))).reshape(-1, 441),
        data["alphabet"] < 5,
    )
    return x[trained], data["y"][trained], {"new": (x[~trained], data["y"][~trained])}


def scores(embed, tests):
    return {kind: 100 * evaluate.retrieval_scores(embed(x), y).map_at_r for kind, (x, y) in tests.items()}


def tuned(train, grid, x, y):
    """On the held-out classes and rows that `adapt.fit` uses, with known and new ones weighing the same."""
    codes = np.unique(y, return_inverse=True)[1]
    folds = list(class_folds(codes, {"known", "new"}, 4096, np.random.default_rng([0, 0])))

    def held_out(setting):
        fits = ((train(x[rows], codes[rows], setting), held) for rows, held in folds)
        return sum(
            sum(scores(embed, {kind: (x[r], codes[r]) for kind, r in held.items()}).values()) for embed, held in fits
        )

    return train(x, codes, max(grid, key=held_out))


def lda(x, y, shrinkage):
    model = LinearDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage).fit(x, y)
    return lambda rows: normalize(model.transform(rows - x.mean(axis=0)))


def torch_head(x, y, steps):
    """A linear layer from the identity, under pytorch-metric-learning's supervised contrastive loss."""
    import torch
    from pytorch_metric_learning.losses import SupConLoss

    torch.manual_seed(0)
    mean, labels = x.mean(axis=0), torch.tensor(y)
    rows, weights = torch.tensor(normalize(x - mean)), torch.eye(x.shape[1], requires_grad=True)
    optimizer, loss = torch.optim.Adam([weights], 1e-3), SupConLoss()
    for _ in range(steps):
        batch = torch.randperm(len(rows))[:512]
        optimizer.zero_grad()
        loss(rows[batch] @ weights, labels[batch]).backward()
        optimizer.step()
    return lambda rows: normalize((rows - mean) @ weights.detach().numpy())


def from_triplets(x, y):
    """Each row with a random classmate, and the nearest row of another class."""
    random, same = np.random.default_rng(0), y[:, None] == y
    positive = (random.random(same.shape) * (same & ~np.eye(len(y), dtype=bool))).argmax(axis=1)
    return adapt.fit_triplets(x, x[positive], x[np.where(same, -np.inf, x @ x.T).argmax(axis=1)], key=KEY)


def _two_a_class(x, y):
    rows = np.concatenate([np.flatnonzero(y == label)[:2] for label in np.unique(y)])
    return adapt.fit(x[rows], y[rows], key=KEY)


METHODS = {
    "The input": lambda x, y: np.asarray,
    "Cosine": lambda x, y: normalize,
    "Shrinkage LDA": functools.partial(tuned, lda, (0.5, 0.8, 0.95)),
    "PyTorch head": functools.partial(tuned, torch_head, (10, 30, 100)),
    "`rvml.search`": functools.partial(rvml.search, key=KEY),
    "`adapt.fit`": functools.partial(adapt.fit, key=KEY),
    "`new_classes=1`": functools.partial(adapt.fit, key=KEY, new_classes=1),
    "`new_classes=0`": functools.partial(adapt.fit, key=KEY, new_classes=0),
    "`linear=True`": functools.partial(adapt.fit, key=KEY, linear=True),
    "`adapt.fit_triplets`": from_triplets,
    "Shuffled labels": lambda x, y: adapt.fit(x, np.random.default_rng(0).permutation(y), key=KEY),
    "2 rows a class": _two_a_class,
    "3 classes": lambda x, y: adapt.fit(x[y < 5], y[y < 5], key=KEY),
}
_COMPARED = ["The input", "Cosine", "Shrinkage LDA", "PyTorch head"]
TASKS = {
    "banking77": (lambda: known_and_new(datasets.load("banking77")), list(METHODS)),
    "omniglot": (omniglot, [*_COMPARED, "`new_classes=1`"]),
}


def timed(function, *data):
    jax.clear_caches()
    started = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="The input is kept")
        found = jax.block_until_ready(function(*data))
    return getattr(found, "metric", found), {
        "seconds": round(time.perf_counter() - started, 1),
        "choice": getattr(found, "choice", ""),
    }


def measure(load, method):
    x, y, tests = load()
    embed, record = timed(METHODS[method], x, y)
    return record | {kind: round(score, 2) for kind, score in scores(embed, tests).items()}


def code_search(adapted):
    data = {name: np.float32(array) for name, array in datasets.load("code_search").items()}
    fit = functools.partial(adapt.fit_pairs, key=KEY) if adapted else METHODS["The input"]
    embed, record = timed(fit, data["query_train"], data["document_train"])
    return record | {
        "new": round(100 * evaluate.ranking_scores(embed(data["query_test"]), embed(data["document_test"])).mrr, 2)
    }


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--own", type=Path, help="an .npz of your own embeddings, with x and integer labels y")
    options = arguments.parse_args()
    results, tasks = harness.Results("embeddings", options), TASKS
    if options.own:
        tasks = {options.own.stem: (lambda: known_and_new(dict(np.load(options.own))), [*_COMPARED, "`adapt.fit`"])}
    elif options.quick:
        tasks = {"banking77": (TASKS["banking77"][0], ["The input", "2 rows a class"])}
    jobs = [
        (task, method, functools.partial(measure, load, method))
        for task, (load, methods) in tasks.items()
        for method in methods
    ]
    if tasks is TASKS:
        jobs += [
            ("code_search", name, functools.partial(code_search, name[0] == "`"))
            for name in ("The input", "`adapt.fit_pairs`")
        ]
    rows = []
    for task, method, job in tqdm(jobs, leave=False, disable=None):
        record = results.measure(f"{task}/{method}", job)
        rows.append(
            [
                task,
                method,
                *(f"{record[k]:.1f}" if k in record else "" for k in ("known", "new", "seconds")),
                record["choice"],
            ]
        )
    print(harness.table(["Set", "Method", "Known classes", "New classes", "Seconds", "Choice"], rows))


if __name__ == "__main__":
    main()
