"""Special-purpose peers: the fastest short code that we could write for each row, with settings tuned on that row.

They check no input, and most have no stopping rule. All work in float32, except the convex one.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.linalg import blas, lapack
from scipy.spatial import KDTree
from threadpoolctl import ThreadpoolController

from benchmarks.speed import peers
from benchmarks.speed.peers import class_points

# These peers return a function that embeds rows, and not an estimator.
accuracy = functools.partial(peers.accuracy, method="__call__")


def _threaded():
    """A `map` that spends the threads allowed to BLAS on whole blocks."""
    libraries = ThreadpoolController().select(user_api="blas")

    def each(function, blocks):
        threads = libraries.info()[0]["num_threads"]
        with libraries.limit(limits=1), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, blocks))

    return each


def _factors(x):
    """Two matrices whose rows' inner products are the squared distances."""
    norms, ones = np.sum(x**2, axis=1, keepdims=True), np.ones((len(x), 1), x.dtype)
    return np.hstack([x, norms, ones]), np.hstack([-2 * x, ones, norms])


def _rbf(a, b, gamma):
    """In Fortran order, for LAPACK."""
    gram = blas.sgemm(-gamma, _factors(a)[0].T, _factors(b)[1].T, trans_a=True)
    return np.exp(gram, out=gram)


def _maurer_objective(x, y):
    """Over all pairs and in float64, from the coefficients of the kernel's columns."""

    def objective(a):
        unit, a, same = np.float64(x).reshape(len(x), -1), np.asarray(a, float), y[:, None] == y
        unit /= np.linalg.norm(unit, axis=1, keepdims=True)
        z = 0.5 * np.exp(8 * (unit @ unit.T - 1)) @ a
        left, right = _factors(z)
        squares = left @ right.T
        pull, push = squares[same].sum() / (same.sum() - len(x)), np.maximum(2 - squares[~same], 0).mean()
        return (pull + push) / 2 + 0.005 / np.sqrt(len(x)) * np.linalg.norm(a.T @ z)

    return objective


def torch_preconditioned(x, y, count=60, rate=0.6, momentum=0.85, others=512, **_):
    """Maurer's objective from a kernel ridge start, by momentum steps that the same ridge solve preconditions."""
    import torch

    torch.set_flush_denormal(True)

    def run():
        torch.manual_seed(0)
        n, v = len(x), torch.tensor(class_points(y))
        sizes, strength = v.sum(0), 0.005 * n**0.5
        ridge, pull = strength / len(sizes) ** 0.5, n * (v @ sizes)[:, None] / (sizes @ sizes - n)
        unit = torch.nn.functional.normalize(torch.tensor(x, dtype=torch.float32).flatten(1))
        gram = (unit @ unit.T).sub_(1).mul_(8).exp_().mul_(0.5)
        gram.diagonal().add_(ridge)
        factor, solve = torch.linalg.cholesky(gram), torch.linalg.solve_triangular

        def smoothed(g):
            """The ridge regression onto g: its coefficients, and its fitted values."""
            a = solve(factor.T, solve(factor, g, upper=False), upper=True)
            return torch.stack([a, g - ridge * a])

        state, velocity = smoothed(v - v.mean(0)), 0
        for step in range(count):
            (a, z), rows = state + momentum * velocity, torch.randperm(n)[:others]
            norms, metric = (z**2).sum(1, keepdim=True), a.T @ z
            # Adding 2 to classmates' squared distances puts them outside the margin.
            close = torch.addmm(norms[rows].T, torch.hstack([z, v]), 2 * torch.hstack([-z, v])[rows].T).lt_(2 - norms)
            push = (close.sum(1, keepdim=True) * z - close @ z[rows]) * n**2 / len(rows) / (n**2 - sizes @ sizes)
            gradient = pull * (z - v @ (v.T @ z / sizes[:, None])) - push + a @ (strength * metric / metric.norm())
            velocity = momentum * velocity - rate * min(1, 2 - 2 * step / count) * smoothed(gradient)
            state = state + velocity
        return state[0].numpy()

    return run, _maurer_objective(x, y)


def _hits(z, y, train):
    """The 1-NN accuracy of the other rows."""
    if z.shape[1] <= 4:
        found = KDTree(z[train], balanced_tree=False).query(z[~train])[1]
    else:
        left, right = _factors(z - z.mean(axis=0))
        found = blas.sgemm(1, right[train].T, left[~train].T, trans_a=True).argmin(axis=0)
    return np.mean(y[train][found] == y[~train])


def folds_lapack(x, y, gamma, **_):
    """The scikit-learn loop, with LAPACK called directly."""

    def solve(gram, v, lam):
        system = gram.copy(order="F")
        system[np.diag_indices(len(v))] += lam * len(v)
        return lapack.sposv(system, v, lower=True, overwrite_a=True)[1]

    def run():
        gram, v, lams, scores = _rbf(x, x, gamma), class_points(y), 10.0 ** np.arange(-5, 2), []
        for fold in range(5):
            train = np.arange(len(x)) % 5 != fold
            rows = gram.T[train]
            block = rows.compress(train, axis=1).T
            z = blas.sgemm(1, rows.T, np.hstack([solve(block, v[train], lam) for lam in lams]))
            scores.append([_hits(each, y, train) for each in np.hsplit(z, len(lams))])
        solve(gram, v, lams[np.mean(scores, axis=0).argmax()])
        return np.transpose(scores)

    return run, lambda scores: 100 * scores.mean(axis=1).max()


def folds_low_rank(x, y, gamma, **_):
    """LAPACK's pivoted Cholesky factor, stopped at rounding level, and then ridge regressions on its columns."""

    def solve(features, v, lams):
        gram, cross, eye = features.T @ features / len(v), features.T @ v / len(v), np.eye(features.shape[1], dtype="f")
        return [lapack.sposv(gram + float(lam) * eye, cross)[1] for lam in lams]

    def run():
        factor, order, rank, _ = lapack.spstrf(_rbf(x, x, gamma), tol=2e-6, lower=True, overwrite_a=True)
        features = np.tril(factor[:, :rank])[np.argsort(order)]
        v, lams, scores = class_points(y), 10.0 ** np.arange(-5, 2), []
        for fold in range(5):
            train = np.arange(len(x)) % 5 != fold
            scores.append([_hits(features @ each, y, train) for each in solve(features[train], v[train], lams)])
        solve(features, v, [lams[np.mean(scores, axis=0).argmax()]])
        return np.transpose(scores)

    return run, lambda scores: 100 * scores.mean(axis=1).max()


def normal_equations(x, y):
    each = _threaded()

    def run():
        eye = np.eye(y.max() + 1, dtype=np.float32)

        def sums(start):
            block = x[start : start + 2048]
            return np.hstack([block.T @ block, block.T @ eye[y[start : start + 2048]]])

        gram, cross = np.hsplit(sum(each(sums, range(0, len(x), 2048))) / len(x), [x.shape[1]])
        mean, shares = cross.sum(axis=1, keepdims=True), np.float32(np.bincount(y) / len(y))
        gram, cross = gram - mean * mean.T, cross - mean * shares
        weights = np.linalg.solve(gram + 1e-3 * np.eye(len(gram), dtype=np.float32), cross)
        return lambda rows: rows @ weights

    return run, accuracy(x[:5000], y[:5000], x[-5000:], y[-5000:])


def kernel_lapack(x, y, x_test, y_test, gamma):
    """One triangle of the Gram matrix, factored in place."""

    def run():
        gram, norms = blas.ssyrk(2 * gamma, x.T, trans=True, lower=True), gamma * np.sum(x**2, axis=1)
        for j in range(len(x)):
            np.exp(gram[j:, j] - norms[j:] - norms[j], out=gram[j:, j])
        gram[np.diag_indices(len(x))] += 1e-5 * len(x)
        weights = lapack.sposv(gram, class_points(y), lower=True, overwrite_a=True)[1]
        return lambda rows: _rbf(rows, x, gamma) @ weights

    return run, accuracy(x, y, x_test, y_test)


def nystroem_lapack(x, y, x_test, y_test, gamma, anchors=1000):
    """Random anchors, whitened by a triangular product."""

    def run():
        chosen, eye = x[np.random.default_rng(0).permutation(len(x))[:anchors]], np.eye(anchors, dtype=np.float32)
        factor = scipy.linalg.cholesky(_rbf(chosen, chosen, gamma) + 2e-5 * eye, lower=True, check_finite=False)
        whiten = lapack.strtri(factor, lower=True)[0]
        features = blas.strmm(1, whiten, _rbf(chosen, x, gamma), lower=True, overwrite_b=True)
        system = blas.ssyrk(1, features, lower=True) + 1e-5 * len(x) * eye
        solved = lapack.sposv(system, blas.sgemm(1, features, class_points(y)), lower=True)[1]
        weights = blas.sgemm(1, whiten, solved, trans_a=True)
        return lambda rows: _rbf(rows, chosen, gamma) @ weights

    return run, accuracy(x, y, x_test, y_test)


def pair_auc_by_class(x, y):
    """Each pair's distance once, with no masks. Exact, as the present peer is."""
    each = _threaded()

    def run():
        (left, right), ends = _factors(x[np.argsort(y)]), np.cumsum(np.unique(y, return_counts=True)[1])
        spans = list(zip([0, *ends[:-1]], ends, strict=True))
        near = np.sort(np.concatenate([(left[a:b] @ right[a:b].T)[np.tri(b - a, k=-1, dtype=bool)] for a, b in spans]))

        def beaten(part):
            """Counts for one of two shares of the classes. An exact tie counts as a loss."""
            far = np.concatenate([(left[a:b] @ right[b:].T).ravel() for a, b in spans[part::2]])
            far.sort()
            return np.searchsorted(far, near, "right").sum(), len(far)

        losses, count = np.sum(each(beaten, range(2)), axis=0)
        return 1 - losses / count / len(near)

    return run, float


def packed_ranking(x, y, block=64):
    """MAP@R itself. Each distance's last bit says whether it is a classmate's, so values are sorted and not indices."""
    each = _threaded()

    def run():
        (left, right), ends = _factors(x[np.argsort(y)]), np.cumsum(np.unique(y, return_counts=True)[1])
        right = np.ascontiguousarray(right.T)

        def precisions(job):
            start, first, end = job
            keys, r = (left[start : min(start + block, end)] @ right).view(np.int32), end - first - 1
            keys &= -2
            keys[:, first:end] |= 1
            np.fill_diagonal(keys[:, start:], 2**31 - 1)
            keys.partition(r - 1, axis=1)
            hits = np.sort(keys[:, :r], axis=1) & 1
            return (hits * hits.cumsum(axis=1, dtype=np.int32)).sum(axis=0) @ (1 / np.arange(1, r + 1)) / r

        jobs = [(start, a, b) for a, b in zip([0, *ends[:-1]], ends, strict=True) for start in range(a, b, block)]
        return sum(each(precisions, jobs)) / len(x)

    return run, float


def blocked_nearest(x, y, x_test, y_test, block=64, **_):
    each = _threaded()

    def run():
        left, right = _factors(x_test)[0], np.ascontiguousarray(_factors(x)[1].T)
        found = each(lambda start: (left[start : start + block] @ right).argmin(axis=1), range(0, len(left), block))
        return y[np.concatenate(found)]

    return run, lambda found: 100 * np.mean(found == y_test)


def _adam(x, loss, steps, rate, scale):
    """From the leading principal axes, scaled so that the embeddings have a total variance of `scale`."""
    import torch

    torch.manual_seed(0)
    variances, axes = torch.linalg.eigh(torch.cov(x.T))
    weights = (axes[:, -128:] * (scale / variances[-128:].sum()).sqrt()).requires_grad_()
    optimizer = torch.optim.Adam([weights], rate * weights.detach().square().mean().sqrt().item())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weights, torch.randperm(len(x))).backward()
        optimizer.step()
        schedule.step()
    return lambda rows: rows @ weights.detach().numpy()


def torch_nca(x, y, x_test, y_test, steps=100, rate=0.3, queries=256, others=4096, scale=16, **_):
    """Adam on a batch of rows, each against a larger batch."""
    import torch

    torch.set_flush_denormal(True)
    torch.optim.Adam([torch.zeros(1)])
    points, labels = torch.tensor(x), torch.tensor(y)

    def loss(weights, order):
        z, codes = points[order[:others]] @ weights, labels[order[:others]]
        scores = torch.addmm(-(z**2).sum(1), 2 * z[:queries], z.T)
        scores.detach().fill_diagonal_(-torch.inf)
        return (scores.softmax(1) * (codes[:queries, None] != codes)).sum() / queries

    return lambda: _adam(points, loss, steps, rate, scale), accuracy(x, y, x_test, y_test)


def torch_lmnn(x, y, x_test, y_test, steps=100, rate=0.1, queries=256, others=256, scale=16, **_):
    """Adam on a batch of rows, each against a sample of possible impostors."""
    import torch

    torch.optim.Adam([torch.zeros(1)])
    points, labels = torch.tensor(x), torch.tensor(y)

    def run():
        targets = np.zeros((len(x), 3), int)
        for rows in (np.flatnonzero(y == label) for label in np.unique(y)):
            targets[rows] = rows[KDTree(x[rows]).query(x[rows], 4)[1][:, 1:]]
        offsets = torch.tensor(x[targets] - x[:, None])

        def loss(weights, order):
            rows, rest = order[:queries], order[-others:]
            pulls, a, b = (offsets[rows] @ weights).square().sum(2), points[rows] @ weights, points[rest] @ weights
            squares = torch.addmm((b**2).sum(1) + 1e9 * (labels[rows, None] == labels[rest]), -2 * a, b.T)
            reach = 1 + pulls - (a**2).sum(1, keepdim=True)
            return (pulls.sum() + torch.relu(reach[:, :, None] - squares[:, None]).sum() * len(x) / others) / queries

        return _adam(points, loss, steps, rate, scale)

    return run, accuracy(x, y, x_test, y_test)


def convex_lbfgs(xa, xb, same, rank=16, steps=40):
    """SciPy's L-BFGS on a whitened factor of the matrix, with an ever less rounded hinge. It proves no bound."""
    delta, r, strength = xa - xb, 2.0 * same - 1, 0.005 / np.sqrt(len(same))

    def run():
        variances, axes = np.linalg.eigh(delta.T @ delta / len(r))
        scales = (variances + strength) ** -0.5
        white = delta @ axes * scales

        def cost(flat, width):
            u = flat.reshape(-1, rank)
            z, t = white @ u, scales[:, None] * u
            excess, small = 1 - r * (1 - np.einsum("ij,ij->i", z, z)), t.T @ t
            slope, norm = np.clip(excess / width + 0.5, 0, 1), np.linalg.norm(small)
            value = np.mean(slope * (excess + width * (1 - slope) / 2)) + strength * norm
            gradient = white.T @ (z * (slope * r / len(r))[:, None]) + scales[:, None] * t @ small * (strength / norm)
            return value, 2 * gradient.ravel()

        flat = 0.03 * np.random.default_rng(0).standard_normal(len(axes) * rank)
        for width in (0.5, 0.05):
            flat = scipy.optimize.minimize(cost, flat, width, "L-BFGS-B", True, options={"maxiter": steps}).x
        return cost(flat, 1e-12)[0]

    return run, float


def transport_by_class(x, y, landmarks):
    """Sinkhorn on one fixed float32 kernel, since the penalty is a factor for each class and landmark."""

    def run():
        order, sizes = np.argsort(y), np.unique(y, return_counts=True)[1]
        kernel = _factors(x[order])[0] @ _factors(landmarks)[1].T
        np.sqrt(np.maximum(kernel, 0, out=kernel), out=kernel)
        blocks = np.split(np.exp(np.multiply(kernel, -0.5, out=kernel), out=kernel), np.cumsum(sizes)[:-1])
        factors, penalty, share = np.ones((len(sizes), len(landmarks))), 0, 1 / len(landmarks)
        for _ in range(10):
            for _ in range(300):
                factors /= factors.max(axis=1, keepdims=True)
                columns = np.float32(factors + 1e-25)
                rows = [1 / len(x) / (block @ each) for block, each in zip(blocks, columns, strict=True)]
                mass = np.stack([each @ block for block, each in zip(blocks, rows, strict=True)]) * factors
                if np.abs(mass.sum(axis=0) - share).sum() < 1e-4:
                    break
                scale = np.ones(len(landmarks))
                for _ in range(200):  # Mass moves slowly between classes, so that small problem is solved first.
                    scale = share / (sizes / len(x) / (mass @ scale) @ mass)
                factors *= scale
            previous, penalty = penalty, 10 / 2 * 0.5 / np.sqrt(mass + 1e-3)
            factors *= np.exp(previous - penalty)
        for block, row, column in zip(blocks, rows, columns, strict=True):
            block *= row[:, None] * column
        return kernel[np.argsort(order)]

    return run, lambda plan: sum(
        np.abs(plan.sum(axis=1 - axis, dtype=float) - 1 / plan.shape[axis]).sum() for axis in (0, 1)
    )


more_anchors = functools.partial(nystroem_lapack, anchors=1500)
narrow_nca = functools.partial(torch_nca, others=1024, scale=100)
wide_nca = functools.partial(torch_nca, others=1024, queries=512)
