"""The peers' side of each row. Imports are inside the jobs, since metric-learn has an environment of its own."""

import functools

import numpy as np
import scipy.linalg
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

# With these steps, and the best of three rates, PyTorch ends about 2% above the objective of jaxml's default fit.
TORCH_STEPS, TORCH_RATE = 200, 0.03


def accuracy(x, y, x_test, y_test, method="predict"):
    def score(model):
        embed = getattr(model, method)
        return 100 * KNeighborsClassifier(1).fit(embed(x), y).score(embed(x_test), y_test)

    return score


def class_points(y):
    return (y[:, None] == np.unique(y)).astype(np.float32)


def printed_loop(x, y, steps, start=0.01):
    """Maurer's printed algorithm, tuned: float32, pairs drawn ahead, in-place BLAS, the regulariser every 100 steps."""
    n, theta, strength, random = len(x), 0.01, 0.005 / np.sqrt(len(x)), np.random.default_rng(0)
    same = y[:, None] == y
    kinds = [np.argwhere(kind) for kind in (~same, same & ~np.eye(n, dtype=bool))]
    pairs = (
        np.stack([kind[random.integers(len(kind), size=steps // 2)] for kind in kinds], axis=1)
        .reshape(-1, 100, 2)
        .tolist()
    )
    gemv, ger = scipy.linalg.blas.sgemv, scipy.linalg.blas.sger

    def run():
        gram = 0.5 * rbf_kernel(normalize(x.reshape(n, -1).astype(np.float32)), gamma=4) + np.float32(1e-5) * np.eye(
            n, dtype=np.float32
        )
        points = np.ascontiguousarray(scipy.linalg.cholesky(gram, lower=True, check_finite=False))
        v = np.asfortranarray(start * np.random.default_rng(1).standard_normal((100, n), np.float32))
        for hundred in pairs:
            for index, (i, j) in enumerate(hundred):
                # The factor is triangular, so columns past the later row are 0.
                end, r = max(i, j) + 1, 2 * (index % 2) - 1
                delta, part = points[i, :end] - points[j, :end], v[:, :end]
                a = gemv(1.0, part, delta)
                if r * (1 - a @ a) < 1:
                    ger(-theta * r, a, delta, a=part, overwrite_a=True)
            small = v @ v.T
            v -= (v.T @ (np.float32(200 * theta * strength / np.linalg.norm(small)) * small)).T
        return points, v

    def objective(result):
        points, v = result
        squares = euclidean_distances(points @ v.T, squared=True)
        return (
            squares[tuple(kinds[1].T)].mean() + np.maximum(2 - squares[~same], 0).mean()
        ) / 2 + strength * np.linalg.norm(v @ v.T)

    return run, objective


def torch_batches(x, y, **_):
    """Maurer's objective by Adam on batches of 512 rows, in PyTorch, with jaxml's rank and a decaying rate."""
    import torch

    torch.set_flush_denormal(True)  # Subnormal numbers are slow on Intel processors. XLA flushes them too.
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of PyTorch, which is no part of the job.
    strength, labels = 0.005 / np.sqrt(len(x)), torch.tensor(y)

    def loss(z, rows, weights):
        squares, same = torch.cdist(z, z) ** 2, labels[rows, None] == labels[rows]
        pull = (squares * same).sum() / (same.sum() - len(z))
        return (pull + (torch.relu(2 - squares) * ~same).sum() / (~same).sum()) / 2 + strength * (
            weights.T @ weights
        ).norm()

    def run(steps=TORCH_STEPS):
        torch.manual_seed(0)
        unit = torch.nn.functional.normalize(torch.tensor(x, dtype=torch.float32).flatten(1))
        points = torch.linalg.cholesky(0.5 * torch.exp(8 * (unit @ unit.T - 1)) + 1e-5 * torch.eye(len(x)))
        weights = (0.01 * torch.randn(len(x), 64)).requires_grad_()
        optimizer = torch.optim.Adam([weights], TORCH_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            rows = torch.randperm(len(x))[:512]
            optimizer.zero_grad()
            loss(points[rows] @ weights, rows, weights).backward()
            optimizer.step()
            schedule.step()
        return points, weights.detach()

    return run, lambda found: loss(found[0] @ found[1], torch.arange(len(x)), found[1]).item()


def convex(xa, xb, same):
    """CVXPY's interior-point solver, stopped at the same relative gap."""
    import cvxpy as cp

    def run():
        matrix, delta = cp.Variable((xa.shape[1],) * 2, PSD=True), xa - xb
        t = cp.multiply(2.0 * same - 1, 1 - cp.sum(cp.multiply(delta @ matrix, delta), axis=1))
        cost = cp.mean(cp.pos(1 - t)) + 0.005 / np.sqrt(len(same)) * cp.norm(matrix, "fro")
        return cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL, tol_gap_rel=1e-3, tol_gap_abs=1e-4, tol_feas=1e-3)

    return run, float


def kernel_ridge(x, y, x_test, y_test, gamma):
    model = KernelRidge(alpha=1e-5 * len(x), kernel="rbf", gamma=float(gamma))
    return lambda: model.fit(x, class_points(y)), accuracy(x, y, x_test, y_test)


def nystroem(x, y, x_test, y_test, gamma):
    model = make_pipeline(
        Nystroem(gamma=float(gamma), n_components=1000, random_state=0),
        Ridge(1e-5 * len(x), fit_intercept=False, copy_X=False),
    )
    return lambda: model.fit(x, class_points(y)), accuracy(x, y, x_test, y_test)


def ridge(x, y):
    v = class_points(y)
    return lambda: Ridge(1e-3 * len(x)).fit(x, v), accuracy(x[:5000], y[:5000], x[-5000:], y[-5000:])


def cross_validate(x, y, gamma, **_):
    """The Gram matrix is computed once, not once a fit."""

    def run():
        gram, v, lams = rbf_kernel(x, gamma=float(gamma)), class_points(y), 10.0 ** np.arange(-5, 2)
        scores = np.zeros((7, 5))
        for fold in range(5):
            train = np.arange(len(x)) % 5 != fold
            columns = gram[:, train]
            block = columns[train]
            for row, lam in enumerate(lams):
                z = (
                    KernelRidge(alpha=float(lam * train.sum()), kernel="precomputed")
                    .fit(block, v[train])
                    .predict(columns)
                )
                scores[row, fold] = KNeighborsClassifier(1).fit(z[train], y[train]).score(z[~train], y[~train])
        KernelRidge(alpha=float(lams[scores.mean(axis=1).argmax()] * len(x)), kernel="precomputed").fit(gram, v)
        return scores

    return run, lambda scores: 100 * scores.mean(axis=1).max()


def transport(x, y, landmarks):
    """In float64. In float32 POT works on subnormal numbers, which are inexact, and slow on Intel processors."""
    import ot

    x, landmarks = np.float64(x), np.float64(landmarks)

    def run():
        a, b = (np.full(len(each), 1 / len(each)) for each in (x, landmarks))
        return ot.da.sinkhorn_lpl1_mm(a, y, b, euclidean_distances(x, landmarks), 2.0, 10.0)

    return run, lambda plan: sum(
        np.abs(plan.sum(axis=1 - axis, dtype=float) - 1 / plan.shape[axis]).sum() for axis in (0, 1)
    )


def nearest(x, y, x_test, y_test, **_):
    model = KNeighborsClassifier(1, algorithm="brute")
    return lambda: y[
        model.fit(x, y).kneighbors(x_test, return_distance=False)[:, 0]
    ], lambda found: 100 * np.mean(found == y_test)


def faiss_nearest(x, y, x_test, y_test, **_):
    import faiss

    return lambda: y[faiss.knn(x_test, x, 1)[1][:, 0]], lambda found: 100 * np.mean(found == y_test)


def _map_at_r(y):
    """From each row's nearest rows, the first of which is itself."""

    def score(index):
        relevant, ranks = np.bincount(y)[y] - 1, np.arange(1, index.shape[1])
        hits = (y[index[:, 1:]] == y[:, None]) & (ranks <= relevant[:, None])
        return np.mean((hits * hits.cumsum(axis=1, dtype=np.float32)) @ (1 / ranks) / relevant)

    return score


def numpy_ranking(x, y):
    depth = np.bincount(y).max()

    def ranked(block, norms):
        far = norms - 2 * block @ x.T
        near = np.argpartition(far, depth - 1, axis=1)[:, :depth]
        return np.take_along_axis(near, np.argsort(np.take_along_axis(far, near, axis=1), axis=1), axis=1)

    def run():
        norms = np.sum(x**2, axis=1)
        return np.concatenate([ranked(block, norms) for block in np.array_split(x, len(x) // 128)])

    return run, _map_at_r(y)


def faiss_ranking(x, y):
    import faiss

    return lambda: faiss.knn(x, x, int(np.bincount(y).max()))[1], _map_at_r(y)


def pair_auc(x, y):
    """One matrix product, two sorts and a search. Unlike jaxml's bins, it is exact."""

    def run():
        upper = np.triu(np.ones((len(x), len(x)), bool), 1)
        squares, same = euclidean_distances(x, squared=True)[upper], (y[:, None] == y)[upper]
        near, far = np.sort(squares[same]), np.sort(squares[~same])
        beaten = sum(np.searchsorted(far, near, side).sum() for side in ("left", "right")) / 2
        return 1 - beaten / len(near) / len(far)

    return run, float


def nca(x, y, x_test, y_test, **_):
    return lambda: NeighborhoodComponentsAnalysis(random_state=0).fit(x, y), accuracy(x, y, x_test, y_test, "transform")


def _metric_learn(name, x, y, x_test, y_test, **_):
    import metric_learn

    codes = np.unique(y, return_inverse=True)[1]  # metric-learn reads -1 as no label.
    learner = getattr(metric_learn, name)
    return lambda: learner(random_state=0).fit(x, codes), accuracy(x, y, x_test, y_test, "transform")


lmnn = functools.partial(_metric_learn, "LMNN")
scml = functools.partial(_metric_learn, "SCML_Supervised")


def classic(name, x, y, x_test, y_test):
    import metric_learn

    name, codes = str(name).upper(), np.searchsorted(np.unique(y), y)
    learner = getattr(metric_learn, name if name in ("LFDA", "MLKR") else f"{name}_Supervised")
    # RCA's default 100 chunks need more rows than a small set has, and waste those of a large one.
    options = {"LFDA": {}, "RCA": {"n_chunks": min(len(x[0]) // 3, 300), "random_state": 0}}.get(
        name, {"random_state": 0}
    )

    def quality(first):
        models = [first, *(learner(**options).fit(*each) for each in zip(x[1:], codes[1:], strict=True))]
        return np.mean(
            [accuracy(*data, "transform")(model) for model, *data in zip(models, x, y, x_test, y_test, strict=True)]
        )

    return lambda: learner(**options).fit(x[0], codes[0]), quality


def get_metric(x, y, **_):
    import metric_learn

    distance, rows = metric_learn.LFDA().fit(x[0], y[0]).get_metric(), np.vstack(x)
    return lambda: [distance(row, rows[0]) for row in rows], len
