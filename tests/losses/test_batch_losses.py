"""The batch losses against loops, on awkward batches, and as objectives."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from jaxml import evaluate, learn, losses
from tests.helpers import KEY, blobs
from tests.losses.batches import BATCHES, LOSSES, MORE, MORE_Y, PROXIES, WITH_MEMORY, WITH_PROXIES, Y, Z

_triplets = jax.jit(losses.batch_triplet_loss, static_argnames=("mining", "normalize"))


@pytest.mark.parametrize("mining", ["all", "semihard"])
@given(st.lists(st.integers(0, 4), min_size=12, max_size=12))
def test_triplets_equal_a_loop_even_with_ties(mining, places):
    z, gaps = np.float32(places)[:, None], []
    for a, p, n in itertools.permutations(range(12), 3):
        if Y[a] == Y[p] != Y[n]:
            gaps.append(abs(places[a] - places[n]) - abs(places[a] - places[p]))
    costs = [2 - gap for gap in gaps if gap < 2 and (mining == "all" or gap > 0)]
    assert _triplets(z, Y, mining=mining, margin=2.0, normalize=False) == pytest.approx(np.mean(costs or [0]))


def test_prototypes_equal_a_softmax_over_class_means():
    means = np.stack([Z[code == Y].mean(axis=0) for code in range(3)])
    expected = -log_softmax(-cdist(MORE, means, "sqeuclidean") / 2, axis=1)[MORE_Y < 3, MORE_Y[MORE_Y < 3]].mean()
    names = np.array(list("abcd"))
    assert losses.prototype_loss(Z, names[Y], MORE, names[MORE_Y], temperature=2.0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient_are_finite_on_awkward_batches(name):
    both = jax.jit(jax.value_and_grad(LOSSES[name]))
    for z, y in [*BATCHES.values(), (0 * Z, Y), (0 * Z + 1, Y), (PROXIES, np.arange(12))]:
        assert all(np.isfinite(each).all() for each in both(np.float32(z), y))
    assert np.isnan(both(np.float32(Z * np.where(np.arange(12) == 4, np.nan, 1)[:, None]), Y)[0])
    half = jnp.asarray(Z, jnp.bfloat16)
    value, gradient = both(half, Y)
    assert value == pytest.approx(float(both(np.float32(half), Y)[0]), rel=1e-5) and jnp.isfinite(gradient).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_MEMORY)
def test_a_memory_adds_rows_to_compare_with(name):
    loss, names = WITH_MEMORY[name], np.array(list("abcd"))
    assert loss(Z, Y, memory=(MORE[:0], MORE_Y[:0])) == pytest.approx(float(loss(Z, Y)), rel=1e-5)
    # One row at a time, with all the others as its memory, makes the same comparisons as the whole batch.
    if name in ("multi-similarity", "circle", "contrastive", "pairs"):
        alone = [loss(Z[[i]], names[Y[[i]]], memory=(np.delete(Z, i, 0), names[np.delete(Y, i)])) for i in range(12)]
        assert np.mean(alone) == pytest.approx(float(loss(Z, Y)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_each_learns_a_metric_in_minimize(name):
    x, y = blobs(120)
    loss, params = (WITH_PROXIES[name], PROXIES[:3, :2]) if name in WITH_PROXIES else (LOSSES[name], None)
    fit = learn.minimize(loss, learn.space(x, y), key=KEY, rank=2, params=params, max_steps=150, tol=0)
    before, after = (evaluate.retrieval_scores(z, y).map_at_r for z in (x, fit.metric(x)))
    assert after > before + 0.1


def test_faults_are_named():
    for call, message in [
        (lambda: losses.batch_triplet_loss(Z, Y, mining="easy"), "mining must be one of"),
        (lambda: losses.circle_loss(Z, Y, memory=(MORE[:, :2], MORE_Y)), "5 features but memory has 2"),
        (lambda: losses.circle_loss(Z[:, 0], Y), "shape \\(rows, rank\\)"),
        (lambda: losses.proxy_anchor_loss(Z, Y + 1, PROXIES[:3]), "from 0 to 2"),
        (lambda: losses.angular_margin_loss(Z, Y.astype(str), PROXIES), "row number of each class's proxy"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(jax.jit(losses.proxy_anchor_loss)(Z, Y + 1, PROXIES[:3]))


@pytest.mark.parametrize("mining", ["all", "semihard", "hard"])
def test_smooth_triplets_equal_a_loop(mining):
    table, leads = cdist(Z, Z), []
    for a in range(12):
        near, far = table[a, (Y[a] == Y) & (np.arange(12) != a)], table[a, Y[a] != Y]
        leads.extend([far.min() - near.max()] if mining == "hard" else (far - near[:, None]).ravel())
    excess = np.array([1 - lead / 2 for lead in leads if lead < 2 and (mining != "semihard" or lead > 0)])
    expected = 2 * np.where(excess < 0.5, excess**2, excess - 0.25).mean()
    found = losses.batch_triplet_loss(Z, Y, mining=mining, margin=2.0, normalize=False, loss=losses.smooth_hinge)
    assert found == pytest.approx(expected, rel=1e-5)
    listed = losses.triplet_loss(Z[:4], Z[4:8], Z[8:], 2.0, loss=losses.squared)
    assert listed == pytest.approx(2 * np.mean(((table.diagonal(8) - table.diagonal(4)[:4]) / 2 - 1) ** 2), rel=1e-5)


@pytest.mark.parametrize("slots", [1, 40])
def test_far_rows_in_the_memory_change_no_near_comparison(slots):
    far, near = ((np.full((slots, 5), size, np.float32), np.full(slots, -1)) for size in (1e5, 30))
    for loss in (functools.partial(losses.batch_triplet_loss, margin=1.0, normalize=False), losses.all_pairs_loss):
        both = jax.jit(jax.value_and_grad(loss))
        chex.assert_trees_all_close(both(Z / 3, Y, memory=far), both(Z / 3, Y, memory=near), atol=1e-5)


@pytest.mark.parametrize("name", ["pairs", "multi-similarity", "proxy anchor", "prototypes"])
def test_labels_that_are_missing_or_real_are_refused_or_give_nan(name):
    traced = jax.jit(LOSSES[name])
    for y in (np.where(Y, Y, np.nan), Y + 0.25):
        for form in (np.asarray, jnp.asarray):
            with pytest.raises(ValueError, match=r"missing|continuous"):
                LOSSES[name](Z, form(y))
        assert np.isnan(traced(Z, y))
    assert traced(Z, 1.0 * Y) == pytest.approx(float(LOSSES[name](Z, Y)), rel=1e-5)


def test_bad_settings_are_refused_or_give_nan():
    for loss, name in [
        (lambda value: losses.supervised_contrastive_loss(Z, Y, value), "temperature"),
        (lambda value: losses.in_batch_softmax_loss(Z, Z, value), "temperature"),
        (lambda value: losses.prototype_loss(Z, Y, Z, Y, temperature=value), "temperature"),
        (lambda value: losses.multi_similarity_loss(Z, Y, beta=value), "beta"),
        (lambda value: losses.angular_margin_loss(Z, Y, PROXIES, scale=value), "scale"),
        (lambda value: losses.pair_loss(0.5, True, margin=value), "margin"),
    ]:
        for value in (0.0, -0.1):
            with pytest.raises(ValueError, match=f"{name} must be positive"):
                loss(value)
        assert np.isnan(jax.jit(loss)(-0.1))


def test_grades_are_not_flags_and_a_mask_must_fit():
    squares, grades = np.float32([4, 4, 4]), np.float32([0, 0.05, 1])
    with pytest.raises(ValueError, match=r"has 0\.05\d* at row 1"):
        losses.pair_loss(squares, grades)
    np.testing.assert_array_equal(jax.jit(losses.pair_loss)(squares, grades), [0, np.nan, 4])
    for allowed in (np.ones((7, 7), bool), np.zeros((7, 12))):
        with pytest.raises(ValueError, match="allowed must hold a boolean"):
            losses.in_batch_softmax_loss(MORE, Z, allowed=allowed)


def test_the_manuals_recipe_for_shard_map_gives_the_gradient_of_one_device():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("rows",)), PartitionSpec("rows")

    def loss(weights, x, y):
        z, y = jax.lax.all_gather((x @ weights, y), "rows", tiled=True)
        return jax.lax.pmean(losses.multi_similarity_loss(z, y), "rows")

    slope = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=PartitionSpec())
    expected = jax.jit(jax.grad(lambda weights: losses.multi_similarity_loss(Z @ weights, Y)))(MORE.T)
    chex.assert_trees_all_close(jax.jit(slope)(MORE.T, Z, Y), expected, atol=1e-5)
