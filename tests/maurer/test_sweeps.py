"""Batches that sweep a labelled set, beside the pairs' weights written out in full."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxml._pairs.sets import LabelledPairs
from jaxml._pairs.sweeps import over_pairs, shuffled
from tests.helpers import assert_close

BITS = np.array([3, 4], np.uint32)


def sweep_of(y, size):
    return over_pairs(LabelledPairs.of(y, None, np.float32), size)[0]


@given(st.integers(1, 300), st.integers(0, 2**32 - 1))
def test_a_shuffle_is_a_permutation(count, seed):
    found = jax.jit(shuffled)(np.arange(300, dtype=np.uint32) % count, np.uint32(count), np.uint32([seed]))
    found = np.asarray(found)[:count]
    assert sorted(found) == list(range(count))


@pytest.mark.parametrize("size", [2, 3, 6, 8])
@pytest.mark.slow
def test_batches_are_unbiased_with_uneven_classes_and_weights(size):
    y, weights, steps = np.repeat([0, 1, 2, 3], [12, 5, 2, 1]), np.linspace(0.5, 2, 20), 200_000
    same, products = y[:, None] == y, np.outer(weights, weights) * (1 - np.eye(20))
    expected = products / np.where(same, 2 * products[same].sum(), 2 * products[~same].sum())
    sweep, points = over_pairs(LabelledPairs.of(y, weights, np.float32), size)
    rows = np.asarray(sweep.rows(BITS, np.int32(0), steps))
    met = np.bincount((20 * rows[:, :, None] + rows[:, None]).ravel(), minlength=400).reshape(20, 20) / steps
    found, by_class = met * np.asarray(points.against(points)[1]), np.eye(4)[y]
    assert_close(by_class.T @ found @ by_class, by_class.T @ expected @ by_class, 0.015)
    assert_close(found, expected, 0.08)
    assert not found.diagonal().any()


def test_a_pass_over_equal_classes_holds_each_row_once_and_the_next_has_another_order():
    first, second = np.asarray(sweep_of(np.arange(96) % 6, 16).rows(BITS, np.int32(0), 12)).reshape(2, 96)
    assert sorted(first) == sorted(second) == list(range(96))
    assert np.mean(first == second) < 0.2


def test_a_steps_rows_depend_on_the_key_and_its_number_alone():
    y = np.arange(50) % 7
    rows = np.asarray(sweep_of(y, 8).rows(BITS, np.int32(0), 30))
    assert (np.asarray(jax.jit(lambda y, step: sweep_of(y, 8).rows(BITS, step, 10))(y, 20)) == rows[20:]).all()
    assert np.mean(np.asarray(sweep_of(y, 8).rows(BITS + 1, np.int32(0), 30)) == rows) < 0.2
