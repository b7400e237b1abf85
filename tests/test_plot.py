"""Each picture holds the numbers that it claims to show."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from jaxml import evaluate, kernels, maurer, plot, rvml, virtual_points
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, standardized

X, Y = blobs(d=6)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_embeddings_roc_spectrum_and_training_curve():
    fit = maurer.fit(X, Y, key=KEY)
    flat = fit.metric.truncate(2)
    drawn = np.vstack([each.get_offsets() for each in plot.before_after(flat, X, Y)[1].collections])
    assert_same_distances(drawn, np.asarray(flat(X))[np.argsort(Y, kind="stable")])
    x, y = plot.roc({"raw": X}, Y).lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(evaluate.pair_auc(X, Y), abs=1e-3)
    assert_close(plot.spectrum(fit.metric).lines[0].get_ydata(), fit.metric.spectrum().singular_values)
    assert_close(plot.training_curve(fit).lines[0].get_ydata(), fit.history)


def test_lam_paths():
    fit = rvml.cross_validate(X, Y, key=KEY)
    assert_close(np.array(plot.lam_path(fit).lines[0].get_data(), float), [fit.lams, fit.scores.mean(axis=1)])
    searched = rvml.search(X, Y, key=KEY, kernels=[None, kernels.rbf], widths=[1.0])
    assert any(searched.trials[0].accuracy in line.get_ydata() for line in plot.lam_path(searched).lines)
    with pytest.raises(ValueError, match="closed form"):
        plot.training_curve(fit)


def test_transport_shows_landmarks_and_points():
    x = standardized(X[:, :2])
    result = virtual_points.transport(x, Y)
    *_, points, marks = plot.transport(result, x, Y).collections
    assert_close(points.get_offsets(), result.points)
    assert_close(marks.get_offsets(), result.landmarks)


def test_gallery_frames_the_mistakes():
    images = Y[:, None, None] * np.ones((60, 4, 4))
    for z, all_right in ((np.eye(3)[Y], True), (X[:, 2:], False)):
        ax = plot.one_shot_gallery(images, Y, z, key=KEY, count=5)
        shown = ax.images[0].get_array()[::4, ::4]
        assert len(ax.patches) == np.sum(shown != shown[:, :1])
        assert (not ax.patches) == all_right
