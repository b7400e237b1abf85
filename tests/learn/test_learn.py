"""The public seam: spaces, descent, and the options that all learners share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import jaxml
from jaxml import Metric, Status, kernels, learn, losses, maurer, regularizers, rvml
from jaxml.baselines import lmnn, nca
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, paper_gamma, standardized
from tests.learners import LEARNERS

X, Y = blobs(d=6)
S = standardized(X)
SPACES = {"linear": {}, "exact": {"kernel": kernels.rbf}, "anchored": {"kernel": kernels.rbf, "anchors": X}}
DESCENTS = {name: LEARNERS[name] for name in ("maurer", "maurer_kernel", "maurer_pairs", "lmnn", "nca", "scml")} | {
    "rvml": functools.partial(rvml.fit, lam=0.01, optimizer=optax.adam(0.05))
}


def squared_error(z, targets):
    return losses.squared(z, targets).sum(axis=1).mean()


@pytest.mark.parametrize("kind", SPACES)
def test_coordinates_reproduce_the_kernel_and_the_metric_embeds_raw_rows_by_them(kind):
    space = learn.space(X, Y, **SPACES[kind])
    u = np.asarray(space.coordinates())
    assert u.shape == (len(space), space.dimension) == (60, 6 if kind == "linear" else 60)
    assert_close(u @ u.T, S @ S.T if kind == "linear" else rbf_kernel(S, gamma=paper_gamma(S)), 1e-4)
    operator = u.T @ np.random.default_rng(0).standard_normal((60, 2), np.float32)
    assert_close(space.metric(operator)(X), u @ operator, 1e-3)
    with pytest.raises(ValueError, match=rf"operator must have shape \({space.dimension}, rank\), got \(2, "):
        space.metric(operator.T)


def test_a_space_drops_rows_of_weight_0_and_its_threshold_is_midway():
    weights = np.arange(60) % 4
    space, kept = learn.space(X, np.array(list("cba"))[Y], targets=X[:, 0], sample_weight=weights), weights > 0
    assert space.codes.tolist() == (2 - Y[kept]).tolist() and space.num_classes == 3
    assert_close(space.weights, weights[kept] / 2)
    assert_close(space.targets, X[kept, :1])
    metric = space.metric(np.eye(6))
    squares, same = np.asarray(metric.pairwise(X)) ** 2, Y[:, None] == Y
    products = np.outer(weights, weights) * (1 - np.eye(60))
    assert_close(metric.threshold, np.mean([np.average(squares, weights=products * k) ** 0.5 for k in (same, ~same)]))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_squared_loss_reaches_the_ridge_solution(weighted):
    weights, targets = np.linspace(0.1, 3, 60) if weighted else None, np.eye(3)[Y]
    space = learn.space(X, targets=targets, sample_weight=weights)
    fit, u = learn.minimize(squared_error, space, key=KEY, rank=3, lam=0.01, tol=1e-3), np.asarray(space.coordinates())
    expected = Ridge(0.6, fit_intercept=False).fit(u, targets, np.asarray(space.weights)).coef_.T
    assert fit.status == Status.CONVERGED
    assert_close(fit.operator, expected, 0.03)


def test_a_loss_learns_parameters_of_its_own():
    def shifted(z, targets, params):
        return squared_error(z + params["offset"], targets)

    space = learn.space(X, targets=X[:, 0] + 2)
    fit = learn.minimize(shifted, space, rank=1, params={"offset": np.ones(1)}, tol=1e-5)
    assert_close(fit.params["offset"], [2 + X[:, 0].mean()], 1e-2)


@pytest.mark.parametrize("kind", ["linear", "exact"])
def test_an_objective_of_the_users_chooses_batches_start_and_stop_and_sees_no_padding(kind):
    targets = np.eye(3, dtype=np.float32)[Y]

    class OnEvenRows(learn.Objective):
        def defaults(self, space):
            return learn.Defaults(batch_size=30, rank=3, rate=1.0, threshold=0.5)

        def stopping(self, batch_size, default_optimizer):
            return learn.Stopping(tol=1e-4, interval=50)

        def sampler(self, space, batch_size):
            return lambda key, first_step, steps: jnp.tile(2 * jnp.arange(batch_size), (steps, 1))

        def start(self, space, rank, key):
            return np.full((space.dimension, rank), 0.1)

        def preconditioner(self, space):
            return learn.Preconditioner(np.eye(space.dimension, 1, dtype="f4"), np.ones(1, "f4"), np.float32(1))

        def loss(self, space, batch_size):
            def loss(embed, batch, params):
                z = embed(None)[::2] if batch is None else embed(batch)
                return squared_error(z, targets[::2])

            return loss

    space = learn.space(X, **SPACES[kind])
    fit, u = learn.minimize(OnEvenRows(), space, key=KEY, lam=0.01), np.asarray(space.coordinates())
    assert fit.converged and fit.steps % 50 == 0 and fit.metric.threshold == 0.5
    assert_close(fit.operator, Ridge(0.3, fit_intercept=False).fit(u[::2], targets[::2]).coef_.T, 0.03)


def test_a_space_crosses_jit():
    space, operator = learn.space(X, np.array(list("abc"))[Y], kernel=kernels.rbf), np.eye(60, 2, dtype=np.float32)
    metric, z = jax.jit(lambda space: (space.metric(operator), space.embed(operator, np.arange(5))))(space)
    assert_close(metric(X), space.metric(operator)(X), 1e-3)
    assert_close(metric.threshold, space.metric(operator).threshold)
    assert_close(z, space.coordinates()[:5, :2])


def test_a_users_row_loss_and_regularizer_see_no_padding():
    def check_sizes(z, codes, weights, rows):
        assert len(z) == len(codes) == len(weights) == 60
        return jnp.sum((z[rows] - z.mean(axis=0)) ** 2, axis=1)

    def mean_square(operator):
        assert operator.shape == (60, 2)
        return jnp.mean(operator**2)

    space, options = learn.space(X, Y, kernel=kernels.rbf), {"rank": 2, "max_steps": 1, "tol": 0}
    fit = learn.minimize(learn.RowLoss(check_sizes), space, lam=0.5, regularizer=mean_square, **options)
    assert_close(fit.objective, np.var(fit.metric(X), axis=0).sum() + 0.5 * np.mean(fit.operator**2), 1e-3)


@pytest.mark.parametrize("name", DESCENTS)
def test_a_callback_sees_usable_fits_and_can_stop_them(name):
    seen = []
    fit = DESCENTS[name](X, Y, callback=lambda so_far: seen.append(so_far) or len(seen) == 2)
    assert (len(seen), len(fit.history), fit.status, bool(fit.converged)) == (2, 2, Status.STOPPED, False)
    assert type(seen[0]) is type(fit)
    assert_close(fit.metric(X), seen[1].metric(X))
    assert np.abs(seen[0].metric(X) - fit.metric(X)).max() > 0


@pytest.mark.parametrize(("name", "calls"), [("gblmnn", 2), ("scml_local", 2), ("maurer_stream", 1)])
def test_the_other_loops_take_a_callback_too(name, calls):
    fit = LEARNERS[name](X, Y, callback=lambda so_far: len(so_far.history) == calls)
    assert (fit.status, len(fit.history)) == (Status.STOPPED, calls)
    assert np.isfinite(fit.metric.pairwise(X)).all()


@pytest.mark.parametrize("name", DESCENTS)
def test_a_warm_start_begins_where_the_metric_is(name):
    done = DESCENTS[name](X, Y)
    cold, warm = (DESCENTS[name](X, Y, max_steps=1, tol=0, **options) for options in ({}, {"init": done.metric}))
    assert warm.history[0] == pytest.approx(float(done.objective), rel=0.02, abs=1e-3)
    assert cold.history[0] > 1.1 * warm.history[0]


def test_a_linear_metric_can_start_a_kernel_fit():
    linear = Metric.linear(np.eye(6, 2))
    assert_same_distances(
        nca.fit(X, Y, key=KEY, kernel=kernels.rbf, init=linear, max_steps=1, tol=0).metric(X), X[:, :2], 0.01
    )
    with pytest.raises(ValueError, match="rank is 3, but init has 2"):
        nca.fit(X, Y, key=KEY, init=linear, rank=3)


@pytest.mark.slow
@pytest.mark.parametrize("module", [maurer, nca, lmnn])
def test_a_fixed_number_of_steps_is_differentiable(module, x64):
    x, nudge = X.astype(float), 1e-7 * np.random.default_rng(0).standard_normal(X.shape)

    def spread(x):
        return jnp.var(module.fit(x, Y, key=KEY, rank=2, max_steps=3, tol=0).metric(X.astype(float)))

    both = jax.jit(jax.value_and_grad(spread))
    assert np.sum(both(x)[1] * nudge) == pytest.approx(float(both(x + nudge)[0] - both(x - nudge)[0]) / 2, rel=1e-3)


@pytest.mark.slow
def test_forward_mode_passes_a_fixed_number_of_line_searches(x64):
    def objective(lam):
        options = {"optimizer": optax.lbfgs(), "max_steps": 3, "tol": 0}
        return maurer.fit(X.astype(float), Y, key=KEY, lam=lam, rank=2, **options).objective

    along = jax.jit(lambda lam: jax.jvp(objective, (lam,), (1.0,)))
    assert along(0.01)[1] == pytest.approx(float(along(0.01 + 1e-7)[0] - along(0.01 - 1e-7)[0]) / 2e-7, rel=1e-3)


def test_each_status_is_reported_under_jit():
    @jax.jit
    def status(x, lam, rate):
        return maurer.fit(x, Y, key=KEY, lam=lam, optimizer=optax.adam(rate), max_steps=2000, tol=1e-3).status

    cases = {
        Status.CONVERGED: (X, 0.005, 0.1),
        Status.OUT_OF_STEPS: (X, 0.005, 1e-5),
        Status.DIVERGED: (X, 0.005, 1e3),
        Status.BAD_INPUT: (X, -1.0, 0.1),
        Status.COLLAPSED: (X, 50.0, 0.1),
    }
    assert [Status(int(status(*case))) for case in cases.values()] == list(cases)
    assert jax.jit(lambda x: rvml.fit(x, Y, lam=0.0))(np.c_[X, X]).status is Status.SINGULAR


def test_an_optimizer_that_levels_off_early_has_stalled():
    dying = optax.adam(optax.exponential_decay(0.05, 2, 0.5, end_value=1e-12))
    with pytest.warns(RuntimeWarning, match="short of the optimum"):
        assert maurer.fit(X, Y, key=KEY, optimizer=dying).status == Status.STALLED


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [optax.lookahead(optax.adam(0.1), 5, 0.5), optax.contrib.sophia(0.1), optax.MultiSteps(optax.adam(0.1), 32)],
    ids=["lookahead", "sophia", "accumulating"],
)
def test_unusual_optimizers_reach_the_optimum(optimizer):
    found = maurer.fit(X, Y, key=KEY, optimizer=optimizer, max_steps=10**30)
    assert found.converged
    assert found.objective < 1.03 * maurer.fit(X, Y, key=KEY).objective


def test_a_linear_metric_saves_with_nothing_passed_back(tmp_path):
    matrix = np.random.default_rng(0).standard_normal((6, 2))
    jaxml.save(tmp_path / "metric", Metric.linear(matrix))
    assert_close(jaxml.load(tmp_path / "metric").pairwise(X), cdist(X @ matrix, X @ matrix))


def test_faults_are_named():
    space = learn.space(X, Y)
    for call, message in [
        (lambda: learn.minimize(lambda z, codes: z[:, 0], space), "one number for a batch"),
        (lambda: learn.minimize(learn.RowLoss(lambda z, *_: z.sum()), space), "one number for each of its rows"),
        (lambda: learn.minimize(lambda z, codes: jnp.log(-1 - z.var()), space), "not finite at the start"),
        (lambda: learn.minimize(losses.all_pairs_loss, space, batch_size=8), "needs key="),
        (lambda: learn.minimize(losses.all_pairs_loss, space, regularizer=regularizers.gram_norm), "needs lam="),
        (lambda: jax.jit(lambda x: nca.fit(x, Y, key=KEY, callback=print))(X), "callback= works on the host"),
        (lambda: rvml.fit(X, Y, callback=print), "callback needs optimizer="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
