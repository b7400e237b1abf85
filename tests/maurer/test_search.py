import functools

import numpy as np
import pytest
from sklearn.datasets import make_circles

from jaxml import evaluate, kernels, maurer
from tests.helpers import KEY, assert_close, blobs, random_pairs


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.slow
def test_circles_need_a_kernel_and_the_result_is_the_plain_fit_at_the_winning_settings(listed):
    x, y = make_circles(60, noise=0.05, factor=0.4, random_state=0)
    data = random_pairs(x, y, 240) if listed else (x, y)
    fit = maurer.search(*data, key=KEY, kernels=[None, kernels.rbf], margins=[1.0], lams=[0.005, 0.05], rank=2)
    assert (fit.trials[0].kernel, len(fit.trials)) == ("rbf", 4)
    assert fit.trials[0].auc > 0.95 > min(trial.auc for trial in fit.trials)
    plain = (maurer.fit_pairs if listed else maurer.fit)(*data, key=KEY, kernel=fit.kernel, lam=fit.lam, rank=2)
    assert_close(fit.metric(x), plain.metric(x), 1e-3)
    assert evaluate.pair_auc(fit.metric(x), y) > 0.99


def test_a_later_candidate_wins_only_if_it_is_clearly_better():
    x, y = blobs(120, classes=12)
    x[:, :2] += 3 * np.column_stack([np.cos(np.pi * y / 6), np.sin(np.pi * y / 6)]) * 3
    options = {"key": KEY, "kernels": [None], "margins": [1.0]}
    assert maurer.search(x, y, lams=[0.005, 0.0051], **options).lam == np.float32(0.005)
    assert maurer.search(x, y, lams=[1e4, 0.005], **options).lam == np.float32(0.005)


@pytest.mark.slow
def test_rows_without_a_label_or_a_weight_have_no_say():
    (x, y), options = blobs(), {"key": KEY, "kernels": [None], "margins": [1.0], "lams": [0.005, 0.05]}
    weights, noise = np.arange(60) % 5, np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
    expected = maurer.search(x[weights > 0], y[weights > 0], sample_weight=weights[weights > 0], **options)
    spoiled = np.concatenate([x, noise]), np.concatenate([y, np.full(12, -1)])
    found = maurer.search(*spoiled, sample_weight=np.r_[weights, np.ones(12)], unlabeled=-1, **options)
    assert found.trials == expected.trials
    assert_close(found.metric(x), expected.metric(x))
    assert found.trials != maurer.search(x[weights > 0], y[weights > 0], **options).trials


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "gammas"), [({}, {4.0, 1.0}), ({"gamma": 4.0}, {4.0})])
def test_the_papers_kernel_is_tried_at_two_widths_unless_one_is_bound(bound, gammas):
    family = functools.partial(kernels.normalized_rbf, **bound)
    fit = maurer.search(*blobs(), key=KEY, kernels=[family], margins=[1.0], lams=[0.05])
    assert {trial.gamma for trial in fit.trials} == gammas
