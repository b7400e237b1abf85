"""A setting in another ordinary form gives the plain one's result, and one that cannot take effect is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxml import Status, evaluate, kernels, learn, losses, maurer, rvml
from jaxml.baselines import kpca, lmnn, nca
from tests.helpers import KEY, assert_close, blobs

X, Y = blobs()


@pytest.mark.parametrize("flag", [False, True])
def test_numpys_booleans_are_pythons(flag):
    for fit in (
        lambda value: rvml.fit(X, Y, lam=0.1, standardize=value, intercept=value),
        lambda value: rvml.fit_stream([(X, Y)], num_classes=3, lam=0.1, standardize=value, intercept=value),
        lambda value: kpca.fit(X, kernel=None, rank=2, standardize=value, whiten=value),
    ):
        np.testing.assert_array_equal(fit(np.bool_(flag)).metric(X), fit(flag).metric(X))
    with pytest.raises(ValueError, match="neither standardize=True"):
        rvml.fit(X @ X.T, Y, kernel="precomputed", standardize=np.True_)


def test_numpys_variable_width_strings_may_hold_a_missing_label():
    y = np.array(["a", "b", "c"] * 19 + [np.nan] * 3, np.dtypes.StringDType(na_object=np.nan))
    with pytest.raises(ValueError, match="missing label at row 57"):
        rvml.fit(X, y, lam=0.1)
    assert_close(rvml.fit(X, y, lam=0.1, unlabeled=np.nan).metric(X), rvml.fit(X[:57], Y[:57], lam=0.1).metric(X))


@pytest.mark.slow
def test_lmnns_push_may_be_a_jax_number_or_traced():
    fit = functools.partial(lmnn.fit, X, Y, key=KEY, tol=0, max_steps=3)
    swept = jax.jit(jax.vmap(lambda push: fit(push=push)))(jnp.array([0.3, 1.5]))
    assert swept.objective[0] == pytest.approx(float(fit(push=jnp.float32(0.3)).objective), rel=1e-4)
    assert swept.status[1] == Status.BAD_INPUT


def test_objectives_refuse_what_is_no_label_or_flag():
    for objective in (lambda y: nca.objective(X, y), lambda y: maurer.objective(jnp.ones((5, 2)), (X, y))):
        with pytest.raises(ValueError, match="continuous"):
            objective(Y / 2)
        assert np.isnan(jax.jit(objective)(Y / 2))
    with pytest.raises(ValueError, match="same must hold booleans"):
        maurer.objective(jnp.ones((5, 2)), (X, X, Y / 2))


def test_vectors_of_row_numbers_are_not_taken_for_tuples():
    vectors = np.arange(60), np.roll(np.arange(60), 3), np.roll(np.arange(60), 1)
    with pytest.raises(ValueError, match="column_stack"):
        learn.minimize(lambda z, _: losses.triplet_loss(*z.swapaxes(0, 1)), learn.space(X), tuples=vectors)


def test_a_resumed_stream_takes_its_own_space_again_and_no_other():
    def given(encoder=1.0, width=1.0, anchors=0):
        kernel = lambda a, b: kernels.rbf(a, b, width)  # noqa: E731
        return {"features": lambda x: jnp.tanh(encoder * x), "kernel": kernel, "anchors": X[anchors : anchors + 8]}

    state = maurer.fit_stream([(X, Y)], key=KEY, **given()).state
    assert maurer.fit_stream([(X, Y)], state=state, **given()).steps == 2
    for name, changed in {"features": {"encoder": 2.0}, "kernel": {"width": 2.0}, "anchors": {"anchors": 1}}.items():
        with pytest.raises(ValueError, match=f"already fixes {name}="):
            maurer.fit_stream([(X, Y)], state=state, **given(**changed))


@pytest.mark.parametrize("aim", [{"false_accept_rate": 0.5}, {"true_accept_rate": 0.5}])
def test_no_threshold_is_chosen_that_another_beats_on_both_rates(aim):
    assert evaluate.calibrate_threshold(distances=[1, 2, 3, 4, 10, 11, 12, 13], same=np.arange(8) < 4, **aim) == 7


def test_a_beta_of_0_asks_for_precision_alone():
    assert evaluate.calibrate_threshold(distances=[1, 2, 3, 4], same=[0, 1, 1, 0], strategy="f_beta", beta=0) == 3.5
