"""jaxml's side of each row. Inputs are NumPy arrays on the host, as the peers get them."""

import functools

import jax
import numpy as np

from jaxml import baselines, evaluate, kernels, maurer, rvml, virtual_points

KEY = jax.random.key(0)


def ready(function, *arguments, **options):
    return lambda: jax.block_until_ready(function(*arguments, **options))


def accuracy(x, y, x_test, y_test):
    return lambda fit: 100 * evaluate.knn_accuracy(fit.metric(x), y, fit.metric(x_test), y_test)


def objective(fit):
    return fit.objective


def matrix_product():
    a = jax.device_put(np.ones((4000, 4000), np.float32))
    return ready(jax.jit(functools.partial(jax.numpy.matmul, precision="highest")), a, a), lambda _: 2 * 4000**3


def maurer_defaults(x, y, **_):
    return ready(maurer.fit, x, y, key=KEY, kernel=kernels.normalized_rbf), objective


def convex(xa, xb, same):
    return ready(maurer.solve_convex, xa, xb, same, tol=1e-3, standardize=False, rescale=False), objective


def convex_defaults(xa, xb, same):
    return ready(maurer.solve_convex, xa, xb, same, standardize=False, rescale=False), objective


def _kernel_rvml(x, y, x_test, y_test, gamma, function=rvml.fit, **options):
    kernel = functools.partial(kernels.rbf, gamma=gamma)
    run = ready(function, x, y, key=KEY, kernel=kernel, standardize=False, solver="cholesky", **options)
    return run, accuracy(x, y, x_test, y_test)


auto_anchors = functools.partial(_kernel_rvml, lam=1e-5, anchors="auto")
fixed_anchors = functools.partial(_kernel_rvml, lam=1e-5, anchors=1000)
exact_kernel = functools.partial(_kernel_rvml, lam=1e-5)


def cross_validate(x, y, x_test, y_test, gamma):
    run, _ = _kernel_rvml(x, y, x_test, y_test, gamma, rvml.cross_validate, folds=np.arange(len(x)) % 5)
    return run, lambda fit: 100 * fit.scores.mean(axis=1).max()


def _with_rbf(options, x, y, x_test, y_test, **_):
    return ready(rvml.fit, x, y, key=KEY, kernel=kernels.rbf, **options), accuracy(x, y, x_test, y_test)


exact_defaults = functools.partial(_with_rbf, {"lam": 1e-5})
exact_choosing_lam = functools.partial(_with_rbf, {})
auto_choosing_lam = functools.partial(_with_rbf, {"anchors": "auto"})


def retrieval(x, y):
    return lambda: evaluate.retrieval_scores(x, y), lambda scores: scores.map_at_r


def many_anchors(x, y):
    return ready(rvml.fit, x, y, key=KEY, kernel=kernels.rbf, anchors=6000, lam=1e-5), objective


def linear(x, y):
    return ready(rvml.fit, x, y, lam=1e-3, standardize=False), accuracy(x[:5000], y[:5000], x[-5000:], y[-5000:])


def linear_choosing_lam(x, y):
    return ready(rvml.fit, x, y), accuracy(x[:5000], y[:5000], x[-5000:], y[-5000:])


def linear_defaults(x, y):
    return ready(rvml.fit, x, y), objective


def transport(x, y, landmarks):
    def marginal_error(result):
        plan = np.asarray(result.plan, float)
        return sum(np.abs(plan.sum(axis=1 - axis) - 1 / plan.shape[axis]).sum() for axis in (0, 1))

    return ready(virtual_points.transport, x, y, landmarks=landmarks), marginal_error


def nearest(x, y, x_test, y_test, **_):
    return lambda: evaluate.knn_predict(x, y, x_test), lambda predicted: 100 * np.mean(predicted == y_test)


def pair_auc(x, y):
    return lambda: evaluate.pair_auc(x, y), float


def _baseline(module, x, y, x_test, y_test, **_):
    return ready(module.fit, x, y, key=KEY, standardize=False), accuracy(x, y, x_test, y_test)


def _in_float64(module, x, y, x_test, y_test, **_):
    """As the peers of LMNN and NCA work, whatever they are given."""
    jax.config.update("jax_enable_x64", True)
    return _baseline(module, np.float64(x), y, np.float64(x_test), y_test)


lmnn_float64 = functools.partial(_in_float64, baselines.lmnn)
nca_float64 = functools.partial(_in_float64, baselines.nca)
lmnn = functools.partial(_baseline, baselines.lmnn)
nca = functools.partial(_baseline, baselines.nca)
scml = functools.partial(_baseline, baselines.scml)


def classic(name, x, y, x_test, y_test):
    """Each array has an entry for each split, and the first is timed. MLKR regresses on the class's number."""
    learn, codes = functools.partial(getattr(baselines, str(name)).fit, key=KEY), np.searchsorted(np.unique(y), y)

    def quality(first):
        fits = [first, *map(learn, x[1:], codes[1:])]
        return np.mean([accuracy(*data)(fit) for fit, *data in zip(fits, x, y, x_test, y_test, strict=True)])

    return ready(learn, x[0], codes[0]), quality


def get_metric(x, y, **_):
    from jaxml.sklearn import LFDA

    distance, rows = LFDA().fit(x[0], y[0]).get_metric(), np.vstack(x)
    return lambda: [distance(row, rows[0]) for row in rows], len


def stream(x, y, batches):
    """The same batch again and again, so that making data is no part of the time."""
    return lambda: jax.block_until_ready(
        rvml.fit_stream(((x, y) for _ in range(batches)), num_classes=10, lam=1e-3)
    ), objective


def large_rvml(x, y):
    return ready(rvml.fit, x, y, key=KEY, kernel=kernels.rbf, anchors=1000, lam=1e-5), objective


def large_maurer(x, y):
    return ready(maurer.fit, x, y, key=KEY, kernel=kernels.rbf, anchors=1000), objective


def large_evaluation(x, y):
    return lambda: (evaluate.knn_accuracy(x, y), evaluate.pair_auc(x, y)), lambda scores: scores[1]
