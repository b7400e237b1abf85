"""The derivative of a descent's optimum equals that of a closed form, or of refits, and is never plausibly wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import optimum_derivative, optimum_slopes
from jaxml import learn, losses, maurer, rvml
from jaxml._runtime.versions import enable_x64
from jaxml.baselines import lmnn, mlkr, nca
from tests.helpers import KEY, assert_close, blobs

pytestmark = pytest.mark.usefixtures("x64")
X, Y = blobs(dtype=np.float64)


@pytest.mark.parametrize("derivative", [jax.jacrev, pytest.param(jax.jacfwd, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_users_ridge_loss_has_the_derivative_of_its_closed_form(derivative):
    """The loss closes over one setting, and has a parameter of its own."""
    space = learn.space(X[:, 1:], targets=X[:, :1])
    u, v = space.coordinates(), space.targets

    def descended(settings):
        def loss(z, v, bias):
            return jnp.mean((z + bias - settings[1] * v) ** 2)

        fit = learn.minimize(loss, space, rank=1, params=0.0, lam=settings[0], optimizer=optax.lbfgs())
        return jnp.append(fit.operator, jnp.stack([fit.params, fit.objective]))

    def solved(settings):
        t = settings[1] * v
        weights = jnp.linalg.solve(u.T @ u / 60 + settings[0] * jnp.eye(4), u.T @ t / 60)
        value = jnp.mean((u @ weights + t.mean() - t) ** 2) + settings[0] * jnp.sum(weights**2)
        return jnp.append(weights, jnp.stack([t.mean(), value]))

    assert_close(*(jax.jit(derivative(each))(jnp.array([0.05, 2.0])) for each in (descended, solved)), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("space", optimum_derivative.SPACES)
def test_maurers_optimum_moves_as_refits_do(space):
    # A fit on batches keeps some noise, and the validation loss is differentiated at that fit.
    tolerance = 0.05 if space == "batches" else 0.02
    assert optimum_derivative.compare(space, smooth=True, seeds=1)[0]["error"] < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("module", "tolerance"), [(lmnn, 0.1), (nca, 0.02)])
def test_the_baselines_get_it_too(module, tolerance):
    x = np.random.default_rng(0).normal(size=(120, 2)) + np.eye(3, 2)[np.arange(120) % 3]

    def score(tilt, **options):
        weights = jnp.exp(tilt * np.tanh(x[:, 0]))
        return module.fit(x, np.arange(120) % 3, key=KEY, sample_weight=weights, **options).objective

    refit = jax.jit(lambda tilt: score(tilt, tol=1e-6))
    expected = float(refit(0.05) - refit(-0.05)) / 0.1
    assert jax.jit(jax.grad(score))(0.0) == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_a_fit_that_ran_out_of_steps_has_no_derivative():
    def score(lam):
        return maurer.fit(X, Y, key=KEY, lam=lam, max_steps=3).metric.distance(X[0], X[1])

    value, slope = jax.jit(jax.value_and_grad(score))(0.05)
    assert np.isfinite(value) and np.isnan(slope)


@pytest.mark.slow
def test_its_memory_does_not_grow_with_the_steps():
    def room(max_steps):
        slope = jax.grad(lambda lam: maurer.fit(X, Y, key=KEY, lam=lam, max_steps=max_steps).metric(X).var())
        return jax.jit(slope).lower(0.05).compile().memory_analysis().temp_size_in_bytes

    assert room(20_000) < 1.1 * room(200)


def test_weights_that_only_steer_batches_refuse_a_derivative():
    def score(weights):
        return learn.minimize(
            losses.all_pairs_loss, learn.space(X, Y, sample_weight=weights), key=KEY, tol=0, max_steps=2
        ).objective

    with pytest.raises(ValueError, match="RowLoss"):
        jax.make_jaxpr(jax.grad(score))(np.ones(60))


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_a_second_derivative_is_refused(outer):
    space = learn.space(X[:, 1:], targets=X[:, :1])

    def objective(lam):
        return learn.minimize(lambda z, v: jnp.mean((z - v) ** 2), space, rank=1, lam=lam).objective

    with pytest.raises(ValueError, match="only a first derivative"):
        jax.jit(outer(jax.grad(objective))).lower(0.05)


@pytest.mark.slow
def test_rvmls_descent_has_the_second_derivative_of_its_closed_form():
    def distance(lam, **options):
        return rvml.fit(X, Y, lam=lam, **options).metric.distance(X[0], X[1])

    found = jax.jit(jax.grad(jax.grad(lambda lam: distance(lam, optimizer=optax.lbfgs(), tol=1e-10))))(0.05)
    assert found == pytest.approx(float(distance(0.051) - 2 * distance(0.05) + distance(0.049)) / 1e-6, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("cost", [losses.hinge, losses.smooth_hinge])
def test_a_corner_gives_no_derivative_and_a_rounded_one_the_right_one(cost):
    triplets = (np.arange(60)[:, None, None] + np.array([[0, 3, 1], [0, 6, 2], [0, 9, 5]])).reshape(-1, 3) % 60

    def spread(log_lam):
        def loss(z, _):
            return losses.triplet_loss(z[:, 0], z[:, 1], z[:, 2], loss=cost)

        fit = learn.minimize(loss, learn.space(X), tuples=triplets, rank=2, lam=0.02 * jnp.exp(log_lam), tol=1e-7)
        return fit.metric(X).var(axis=0).sum()

    found, refit = jax.jit(jax.grad(spread))(0.0), jax.jit(spread)
    expected = float(refit(0.05) - refit(-0.05)) / 0.1
    assert found == pytest.approx(expected, rel=0.1) or (cost is losses.hinge and np.isnan(found))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Maurer, RBF", "NCA"])
def test_converged_regularised_fits_have_a_derivative_in_float32(name):
    with enable_x64(False):
        _, missing, *_, too_large = optimum_slopes.summary(optimum_slopes.slopes(name, seeds=[7]))
    assert missing == too_large == 0


def test_lam_adds_a_penalty_in_the_units_of_the_objective():
    for learner, y, unit in ((nca, Y, 1), (mlkr, 1e5 * X[:, 0], 1e10)):
        plain, fit = (learner.fit(X, y, key=KEY, lam=lam) for lam in (0, 0.01 * unit))
        risk = learner.fit(X, y, key=KEY, init=fit.operator, optimizer=optax.sgd(0), max_steps=1, tol=0).objective
        assert plain.lam is None and fit.lam == pytest.approx(0.01 * unit)
        assert fit.objective == pytest.approx(float(risk + fit.lam * (fit.operator**2).sum()))
