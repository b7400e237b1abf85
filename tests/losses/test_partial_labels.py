"""Batches with unlabelled rows, and with several labels a row."""

import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxml import losses
from tests.helpers import assert_close

Z, MORE, PROXIES = np.split(np.float32(np.random.default_rng(0).normal(size=(23, 4))), [12, 20])
Y, MORE_Y = np.arange(12) % 3, np.arange(8) % 3
KEPT, MORE_KEPT = np.arange(12) % 4 > 0, np.arange(8) < 3
PAIRWISE = {
    "all_pairs": losses.all_pairs_loss,
    "supervised_contrastive": losses.supervised_contrastive_loss,
    "multi_similarity": losses.multi_similarity_loss,
    "circle": losses.circle_loss,
    "smooth_triplets": functools.partial(losses.batch_triplet_loss, margin=0.5, loss=losses.smooth_hinge),
} | {
    mining: functools.partial(losses.batch_triplet_loss, mining=mining, margin=1.0, normalize=False)
    for mining in ("all", "hard", "semihard")
}
LOSSES = {name: lambda z, y, m, my, f=f, **o: f(z, y, memory=(m, my), **o) for name, f in PAIRWISE.items()} | {
    "no_memory": lambda z, y, m, my, **o: losses.multi_similarity_loss(z, y, **o),
    "proxy_anchor": lambda z, y, m, my, **o: losses.proxy_anchor_loss(z, y, PROXIES, **o),
    "angular_margin": lambda z, y, m, my, **o: losses.angular_margin_loss(z, y, PROXIES, **o),
    "prototype": losses.prototype_loss,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_unlabelled_rows_change_neither_value_nor_gradient(name):
    value, slopes = jax.jit(jax.value_and_grad(LOSSES[name], (0, 2)))(
        Z[KEPT], Y[KEPT], MORE[MORE_KEPT], MORE_Y[MORE_KEPT]
    )
    padded = jax.jit(jax.value_and_grad(functools.partial(LOSSES[name], unlabeled=-1), (0, 2)))
    y, more_y = np.where(KEPT, Y, -1), np.where(MORE_KEPT, MORE_Y, -1)
    for filler in np.float32([0, 1e4, -3e38]):
        z, more = np.where(KEPT[:, None], Z, filler), np.where(MORE_KEPT[:, None], MORE, filler)
        found, found_slopes = padded(z, y, more, more_y)
        assert_close(found, value, 1e-4)
        for slope, expected, kept in zip(found_slopes, slopes, (KEPT, MORE_KEPT), strict=True):
            np.testing.assert_allclose(slope[kept], expected, atol=1e-4 * abs(slopes[0]).max())
            assert not slope[~kept].any()
    nothing = padded(z, np.full(12, -1), more, np.full(8, -1))
    assert not any(leaf.any() for leaf in jax.tree.leaves(nothing))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "prototype"])
def test_one_hot_flags_equal_labels_and_no_flag_is_no_label(name):
    flags, more_flags = np.eye(3, dtype=bool)[Y] & KEPT[:, None], np.eye(3, dtype=bool)[MORE_Y]
    expected = jax.jit(LOSSES[name])(Z[KEPT], Y[KEPT], MORE, MORE_Y)
    assert_close(jax.jit(LOSSES[name])(Z, flags, MORE, more_flags), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "mark"), [(["a", "b", "c"], "?"), (["a", "b", "c"], np.nan), ([0.0, 1.0, 2.0], np.nan)]
)
def test_any_mark_and_a_queue_that_is_still_empty(names, mark):
    y = [names[code] if kept else mark for code, kept in zip(Y, KEPT, strict=True)]
    found = losses.circle_loss(Z, y, memory=(MORE, [mark] * 8), unlabeled=mark)
    assert_close(found, losses.circle_loss(Z[KEPT], Y[KEPT]), 1e-5)


def test_rows_that_share_any_flag_are_classmates():
    flags = np.eye(3, dtype=int)[Y] | np.eye(3, dtype=int)[np.arange(12) // 4]
    unit = Z / np.linalg.norm(Z, axis=1, keepdims=True)
    chances = log_softmax(unit @ unit.T / 0.1 - 1e9 * np.eye(12), axis=1)
    expected = -chances.mean(axis=1, where=(flags @ flags.T > 0) & ~np.eye(12, dtype=bool)).mean()
    assert_close(losses.supervised_contrastive_loss(Z, flags), expected, 1e-5)
    with pytest.raises(ValueError, match="must both be flags"):
        losses.circle_loss(Z, flags, memory=(MORE, MORE_Y))
    assert np.isnan(jax.jit(losses.circle_loss)(Z, 2 * flags))
