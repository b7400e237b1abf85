"""Traced masks, closures and NaN, for every traceable function that takes them."""

import inspect
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxml import Metric, kernels, maurer, rvml, virtual_points
from tests.helpers import KEY, blobs
from tests.transformations.calls import CALLS, CLASSES, PROBE, ROWS, SCORES, SHARES_CODE_WITH, W, inputs, summary
from tests.transformations.checks import assert_same, case, one_number, run
from tests.transformations.table import PUBLIC, entry, function_of

pytestmark = pytest.mark.usefixtures("x64")

X, Y = blobs()
KEPT = np.arange(ROWS) % 4 != 3
# These choose something from the rows, which a mask must not disturb.
RVML_OPTIONS = {
    "transport": {"targets": "transport"},
    "anchors": {"kernel": kernels.rbf, "anchors": 6, "key": KEY},
}
# One call for each way in which a metric is built.
CLOSING = {"rvml.fit", "rvml.fit_stream", "maurer.fit", "baselines.kpca.fit", "baselines.lfda.fit"}
# These take a fit's weights again, and their own files test them with traced masks.
AFTER_A_FIT = {"rvml.leave_one_out", "rvml.classifier"}


def arguments(call):
    """The names that a function takes, with those of its typed `**options`."""
    for name, parameter in inspect.signature(PUBLIC[function_of(call)]).parameters.items():
        yield name
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from typing.get_args(parameter.annotation)[0].__annotations__


def taking(argument, only=lambda call: True):
    calls = [call for call in CALLS if entry(call, "jit") == "yes" and argument in arguments(call) and only(call)]
    calls = [call for call in calls if SHARES_CODE_WITH.get(call) not in calls and call not in AFTER_A_FIT]
    return pytest.mark.parametrize("call", [case(call, quick=call == "rvml.fit") for call in calls])


def from_one_start(call):
    """Maurer's random start follows the rows' numbers, which a subset changes."""
    return {"init": W[:, :2]} if call.startswith("maurer") else {}


def weighted(call, weights, **options):
    result = run(call, inputs(call), sample_weight=weights, **from_one_start(call), **options)
    return result[KEPT] if PUBLIC[function_of(call)] in (virtual_points.transport, virtual_points.propagate) else result


def on_the_subset(call, **options):
    given = {name: value[KEPT] if value.ndim else value for name, value in inputs(call).items()}
    return run(call, given, **from_one_start(call), **options)


@taking("sample_weight")
def test_a_traced_mask_equals_the_plain_call_and_the_subset(call):
    found = jax.jit(lambda weights: weighted(call, weights))(1.0 * KEPT)
    assert_same(found, weighted(call, 1.0 * KEPT))
    assert_same(found, on_the_subset(call))


@pytest.mark.slow
@pytest.mark.parametrize("name", RVML_OPTIONS)
def test_a_traced_mask_leaves_the_choices_of_rvml_alone(name):
    options = RVML_OPTIONS[name]
    found = jax.jit(lambda weights: weighted("rvml.fit", weights, **options))(1.0 * KEPT)
    assert_same(found, weighted("rvml.fit", 1.0 * KEPT, **options))
    assert_same(found, on_the_subset("rvml.fit", **options))


@taking("unlabeled", only=lambda call: "y" in inputs(call) and "propagate" not in call)
def test_traced_unlabeled_rows_are_left_out(call):
    given, options = inputs(call), from_one_start(call)
    found = jax.jit(lambda y: run(call, given | {"y": y}, unlabeled=CLASSES, **options))(
        np.where(KEPT, given["y"], CLASSES)
    )
    assert_same(found, on_the_subset(call))


def test_unlabeled_rows_join_a_traced_mask():
    given, first_half = inputs("rvml.fit"), np.arange(ROWS) < ROWS // 2
    given["y"] = np.where(KEPT | first_half, given["y"], -1)
    found = jax.jit(lambda w: run("rvml.fit", given, sample_weight=w, unlabeled=-1))(1.0 * (KEPT | ~first_half))
    assert_same(found, on_the_subset("rvml.fit"))


@taking("sample_weight", only=lambda call: call.startswith(("rvml", "baselines.kpca", "virtual_points.transport")))
def test_derivative_in_a_weight_of_zero(call):
    both = jax.jit(jax.value_and_grad(lambda w: one_number(weighted(call, jnp.ones(ROWS).at[3].set(w)))))
    value, slope = both(0.0)
    assert float(slope) == pytest.approx(float(both(1e-6)[0] - value) / 1e-6, rel=1e-2)


@taking("features", only=CLOSING.__contains__)
def test_a_fit_whose_encoder_closes_over_a_traced_array_leaves_jit(call):
    def fit(scale):
        return CALLS[call](**inputs(call), features=lambda rows: jnp.tanh(rows * scale))

    scale = np.linspace(0.5, 1.5, 5)
    assert_same(summary(jax.jit(fit)(scale)), summary(fit(scale)))


@taking("kernel", only=CLOSING.__contains__)
def test_a_fit_whose_kernel_closes_over_a_traced_array_leaves_vmap(call):
    def fit(gamma):
        return CALLS[call](**inputs(call), kernel=lambda a, b: kernels.rbf(a, b, gamma), **options)

    # A stream has no exact kernel. Eager pairs sort their rows to find repeats, which rotates the coordinates.
    # The random start and Adam depend on that, but a given start and plain gradient steps do not.
    unrotated = {"init": Metric.linear(W[:, :2]), "optimizer": optax.sgd(0.01)}
    options = {"rvml.fit_stream": {"anchors": PROBE[0]}, "maurer.fit_pairs": unrotated}.get(call, {})

    fits = jax.jit(jax.vmap(fit))(np.array([0.2, 0.4]))
    assert_same(summary(jax.tree.map(lambda leaf: leaf[1], fits)), summary(fit(np.asarray(0.4))))


@pytest.mark.parametrize(
    "call",
    [
        case(call, quick=call == "evaluate.knn_accuracy")
        for call in SCORES
        if call not in ("evaluate.knn_search", "evaluate.knn_predict")  # These return rows and labels, not scores.
    ],
)
def test_embeddings_with_a_nan_score_nan_under_jit(call):
    given = inputs(call)
    given["x"][5, 2] = np.nan
    assert np.isnan(jax.tree.leaves(jax.jit(lambda given: run(call, given))(given))[0]).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda bad: rvml.solve(X, X[:, 0], bad),
        lambda bad: rvml.solve(np.c_[X, X], X[:, 0], 0 * bad),
        lambda bad: rvml.objective(np.ones((5, 5), "f4"), (X, X), lam=bad),
        lambda bad: maurer.objective(np.ones((5, 2), "f4"), (X, Y), lam=bad),
        lambda bad: maurer.objective(np.ones((5, 2), "f4"), (X, Y), margin=bad),
        lambda bad: Metric.linear([[1.0]]).with_threshold(bad).threshold,
        lambda bad: Metric.linear([[1.0]]).blend(Metric.linear([[2.0]]), 1 - bad)([1.0]),
    ],
)
def test_what_a_plain_call_refuses_is_nan_where_there_is_no_status(call):
    with pytest.raises(ValueError):
        call(-0.01)
    assert np.isnan(jax.jit(call)(-0.01)).all()
