"""Balanced batches and episodes hold what they promise, and draw evenly."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

from jaxml import sampling
from tests.helpers import KEY

Y = np.random.default_rng(0).permutation(np.repeat(np.arange(8), [1, 2, 3, 5, 8, 8, 8, 40]))
KEYS = jax.random.split(KEY, 4000)


def test_a_balanced_batch_has_distinct_classes_and_repeats_rows_only_if_it_must():
    draw = functools.partial(sampling.balanced_batch, y=np.array(list("abcdefgh"))[Y], classes=3, each=4)
    batches = np.asarray(jax.jit(jax.vmap(draw))(KEYS))
    np.testing.assert_array_equal(draw(KEYS[7]), batches[7])
    rows = np.sort(batches.reshape(-1, 3, 4), axis=2)
    classes = Y[rows[:, :, 0]]
    assert (Y[rows] == classes[..., None]).all() and np.diff(np.sort(classes)).all()
    np.testing.assert_array_equal(1 + (np.diff(rows) > 0).sum(axis=2), np.minimum(np.bincount(Y), 4)[classes])
    assert stats.chisquare(np.bincount(classes.ravel())).pvalue > 0.001
    assert stats.chisquare(np.bincount(rows.ravel())[Y == 7]).pvalue > 0.001


def test_an_episode_shares_classes_but_no_row_between_support_and_queries():
    draw = functools.partial(sampling.episode, ways=3, shots=2, queries=3)
    support, queries = (np.asarray(each).reshape(len(KEYS), 3, -1) for each in jax.vmap(draw, (0, None))(KEYS, Y))
    rows = np.concatenate([support, queries], axis=2)
    assert (Y[rows] == Y[rows[:, :, :1]]).all() and np.diff(np.sort(rows.reshape(len(KEYS), -1))).all()
    assert set(Y[rows.ravel()]) == {3, 4, 5, 6, 7}
    np.testing.assert_array_equal(jax.jit(draw)(KEYS[0], Y)[0], support[0].ravel())


def test_an_impossible_request_is_named():
    with pytest.raises(ValueError, match="classes is 32, but y has only 8 classes"):
        jax.jit(lambda key: sampling.balanced_batch(key, Y))(KEY)
    with pytest.raises(ValueError, match="ways is 2, but y has only 1 classes of at least 16 rows"):
        sampling.episode(KEY, Y, ways=2)
    assert (jax.jit(sampling.balanced_batch)(KEY, Y) == -1).all()


def test_the_first_of_very_many_classes_or_rows_are_not_favoured():
    keys, numbers = jax.random.split(KEY, 40_000), np.arange(40_000)
    for y, classes, each in ((numbers, 8, 1), (0 * numbers, 1, 8)):
        draw = functools.partial(sampling.balanced_batch, y=y, classes=classes, each=each)
        count = int((jax.jit(jax.vmap(draw))(keys) < 8).sum())
        assert stats.poisson(64).ppf(0.001) < count < stats.poisson(64).ppf(0.999)
