"""The batches of `minimize` mix all classes, hold classmates, and do not depend on the classes' names."""

import jax
import numpy as np
import optax
import pytest

from jaxml import distances, evaluate, learn, losses, maurer
from jaxml.baselines import lmnn, nca
from jaxml.learn._batch_loss import BatchLoss
from tests.helpers import KEY, blobs


def draw(y, batch_size, steps=3000, **options):
    sampler = BatchLoss(abs).sampler(learn.space(blobs(len(y))[0], y, **options), batch_size)
    return np.asarray(sampler(KEY, np.int32(0), steps))


@pytest.mark.parametrize("batch_size", [75, 3, 2])
@pytest.mark.parametrize("sizes", [[2] * 150, [100] * 3, [290, 7, 2, 1], [3] * 33 + [2] * 100])
@pytest.mark.slow
def test_batches_hold_distinct_rows_evenly_with_both_kinds_of_pair(sizes, batch_size):
    y = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = draw(y, batch_size, 96_000 // batch_size)
    assert (np.diff(np.sort(rows), axis=1) > 0).all()
    counts = np.bincount(rows.ravel(), minlength=len(y))
    assert np.abs(counts / counts.mean() - 1).max() < 0.2
    assert 0.25 < np.mean(y[rows[:, 1:]] == y[rows[:, :-1]]) < 0.99


def test_every_two_classes_meet_and_their_names_do_not_matter():
    y = np.arange(2048) // 8
    rows = draw(y, 256, 200)
    present = np.eye(256)[y[rows]].max(axis=1)
    assert (present.T @ present).min() > 0
    assert (draw(np.random.default_rng(0).permutation(256)[y], 256, 200) == rows).all()


@pytest.mark.parametrize("batch_size", [33, 2])
def test_weighted_rows_come_by_their_weights_and_with_classmates(batch_size):
    y, weights = np.arange(300) // 3, 1.0 + np.arange(300) % 2
    rows = draw(y, batch_size, 20_000, sample_weight=weights)
    assert rows.shape == (20_000, batch_size)
    assert np.mean(rows % 2) == pytest.approx(2 / 3, abs=0.01)
    assert 0.4 < np.mean(y[rows[:, 1:]] == y[rows[:, :-1]]) < 0.8


def families(seed):
    """256 classes, of which each 4 with neighbouring names are alike."""
    random, y = np.random.default_rng(seed), np.arange(2048) // 8
    family = random.normal(size=(64, 24))[y // 4] + 0.1 * random.normal(size=(len(y), 24))
    own = random.normal(size=(256, 4))[y] + 0.3 * random.normal(size=(len(y), 4))
    return np.hstack([family, own, random.normal(size=(len(y), 8))]).astype("f4"), y


def batch_hard(z, codes):
    squares, same = distances.squared_euclidean(z, z), codes[:, None] == codes
    return jax.nn.relu(1 + (same * squares).max(axis=1) - (squares + 1e9 * same).min(axis=1)).mean()


DESCENTS = {
    "batch hard": lambda x, y, key: learn.minimize(batch_hard, learn.space(x, y), key=key),
    "odd batch": lambda x, y, key: learn.minimize(
        losses.supervised_contrastive_loss, learn.space(x, y), key=key, batch_size=75
    ),
    "weighted": lambda x, y, key: learn.minimize(
        batch_hard, learn.space(x, y, sample_weight=1 + np.arange(len(y)) % 2), key=key
    ),
    "maurer": lambda x, y, key: maurer.fit(x, y, key=key),
    "nca": lambda x, y, key: nca.fit(x, y, key=key, max_steps=50, tol=0),
    "lmnn": lambda x, y, key: lmnn.fit(x, y, key=key, max_steps=50, tol=0),
}


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
@pytest.mark.parametrize("name", DESCENTS)
def test_renaming_hundreds_of_classes_changes_a_descent_no_more_than_its_key_does(name):
    (x, y), fresh = families(0), families(1)[0]
    ordered, renamed = (
        [evaluate.retrieval_scores(DESCENTS[name](x, names, key).metric(fresh), y).map_at_r for key in keys]
        for names in (y, np.random.default_rng(0).permutation(256)[y])
        for keys in [jax.random.split(KEY, 3)]
    )
    assert abs(np.mean(ordered) - np.mean(renamed)) <= max(np.ptp(ordered), np.ptp(renamed)) + 1e-3


@pytest.mark.parametrize("opaque", [False, True])
def test_sharpness_aware_minimisation_works(opaque):
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
    optimizer, space = optax.contrib.sam(optax.adam(0.05), adversary, opaque_mode=opaque), learn.space(*blobs())
    found, expected = (learn.minimize(losses.all_pairs_loss, space, optimizer=each) for each in (optimizer, None))
    assert found.objective < 1.05 * expected.objective
