"""Both sides of each row. A job takes `scale`, which shrinks its rows, and returns the call to time."""

import numpy as np

from benchmarks.speed import data


def _clusters(n, d, scale):
    made = data.clusters(max(int(n * scale), 200), d)
    return made["x"], made["y"]


def _named(name, scale):
    made = data.glyphs() if name == "glyphs" else data.scaled(name)
    rows = np.random.default_rng(0).permutation(len(made["x"]))[: max(int(len(made["x"]) * scale), 200)]
    return made["x"][rows], np.unique(made["y"], return_inverse=True)[1][rows]


def _wine(_):
    from sklearn.datasets import load_wine

    return load_wine(return_X_y=True)


def ours(name, scale):
    import jax

    from jaxml import Metric, baselines, evaluate, kernels, maurer, rvml

    (x, y), key, rbf = DATA[name](scale), jax.random.key(0), {"kernel": kernels.rbf, "lam": 1e-5}
    x, y = jax.block_until_ready(jax.device_put((x, y))) if name in RESIDENT else (x, y)
    linear = Metric.linear(np.ones((x.shape[1], 10), np.float32))
    call = {
        "wine": lambda: rvml.fit(x, y),
        "glyphs": lambda: maurer.fit(x, y, key=key, kernel=kernels.normalized_rbf),
        "auto": lambda: rvml.fit(x, y, anchors="auto", key=key, **rbf),
        "exact": lambda: rvml.fit(x, y, **rbf),
        "search": lambda: rvml.search(x, y, key=key),
        "anchors": lambda: rvml.fit(x, y, anchors=max(int(5000 * scale), 50), key=key, **rbf),
        "linear-host": lambda: rvml.fit(x, y, lam=1e-3),
        "linear-device": lambda: rvml.fit(x, y, lam=1e-3),
        "embed": lambda: linear(x),
        "neighbours": lambda: evaluate.knn_search(x, x[: len(x) // 100], 10),
        "retrieval": lambda: evaluate.retrieval_scores(x, y),
        "lmnn": lambda: baselines.lmnn.fit(x, y, key=key),
    }[name]
    return lambda: jax.block_until_ready(call())


def peer(name, scale):
    """In float32 with TF32 off, and with no check of its input."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    given = [torch.as_tensor(each, device=device if name in RESIDENT else "cpu") for each in DATA[name](scale)]

    def solved(gram, right, ridge):
        return torch.cholesky_solve(right, torch.linalg.cholesky(gram + ridge * torch.eye(len(gram), device=device)))

    def points(y):
        return torch.nn.functional.one_hot(y.long()).float()

    def exact(x, y):
        lengths = torch.cdist(x, x)
        return solved(torch.exp(-0.5 * (lengths / lengths.mean()) ** 2), points(y), 1e-5 * len(x))

    def anchored(x, y):
        anchors, v = x[: max(int(5000 * scale), 50)], points(y)
        width, eye = (lengths := torch.cdist(anchors, anchors)).mean(), torch.eye(len(anchors), device=device)
        factor = torch.linalg.cholesky(torch.exp(-0.5 * (lengths / width) ** 2) + 1e-4 * eye)
        whitener, gram, cross = torch.linalg.solve_triangular(factor, eye, upper=False), 0, 0
        for rows, targets in zip(x.split(2**14), v.split(2**14), strict=True):
            u = torch.exp(-0.5 * (torch.cdist(rows, anchors) / width) ** 2) @ whitener.T
            gram, cross = gram + u.T @ u, cross + u.T @ targets
        return solved(gram, cross, 1e-5 * len(x))

    def linear(x, y):
        x = (x - x.mean(0)) / (3 * x.std(0))
        return solved(x.T @ x, x.T @ points(y), 1e-3 * len(x))

    def nearest(queries, x, k):
        return torch.cat([torch.cdist(block, x).topk(k, largest=False).indices for block in queries.split(1000)])

    call = {
        "exact": exact,
        "anchors": anchored,
        "linear-host": linear,
        "linear-device": linear,
        "embed": lambda x, _: x @ torch.ones(x.shape[1], 10, device=device),
        "neighbours": lambda x, _: nearest(x[: len(x) // 100], x, 10),
        "retrieval": lambda x, y: nearest(x, x, int(y.bincount().max())),
    }[name]
    return lambda: (call(*(each.to(device) for each in given)), device == "cpu" or torch.cuda.synchronize())


DATA = {
    "wine": _wine,
    "glyphs": lambda scale: _named("glyphs", scale),
    "auto": lambda scale: _named("letter", scale),
    "exact": lambda scale: _named("letter", scale),
    "search": lambda scale: _named("isolet", scale),
    "anchors": lambda scale: _clusters(1e6, 32, scale),
    "linear-host": lambda scale: _clusters(1e6, 100, scale),
    "linear-device": lambda scale: _clusters(1e6, 384, scale),
    "embed": lambda scale: _clusters(1e6, 384, scale),
    "neighbours": lambda scale: _clusters(1e6, 128, scale),
    "retrieval": lambda scale: _clusters(2e4, 32, scale),
    "lmnn": lambda scale: _named("letter", scale),
}
RESIDENT = ("linear-device", "neighbours")
WITH_PEER = ("exact", "anchors", "linear-host", "linear-device", "embed", "neighbours", "retrieval")
TITLES = {
    "wine": "RVML on wine",
    "glyphs": "Maurer on glyphs",
    "auto": 'Kernel RVML on letter, `anchors="auto"`',
    "exact": "The same, exact",
    "search": "`search` on isolet",
    "anchors": "10⁶ × 32, 5000 anchors",
    "linear-host": "Linear RVML, 10⁶ × 100 from the host",
    "linear-device": "Linear RVML, 10⁶ × 384 on the device",
    "embed": "Embedding 10⁶ × 384 from the host",
    "neighbours": "10 of 10⁶ neighbours, 10⁴ queries, 128 columns",
    "retrieval": "`retrieval_scores`, 20000 rows in 10 classes (the peer only searches)",
    "lmnn": "LMNN on letter",
}
