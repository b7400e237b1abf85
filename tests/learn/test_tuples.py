"""Learning from listed tuples, the coordinates of new rows, and folds as masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from jaxml import distances, evaluate, kernels, learn, losses, maurer, regularizers
from tests.helpers import KEY, assert_close, blobs

X, Y = blobs()
PAIRS = np.random.default_rng(0).integers(len(X), size=(300, 2))
SAME = np.equal(*Y[PAIRS].T)


def pair_loss(z, same):
    return losses.pair_loss(jnp.sum((z[:, 0] - z[:, 1]) ** 2, axis=1), same).mean()


@pytest.mark.parametrize("batch_size", [None, 64])
def test_a_loss_on_pairs_reaches_the_convex_optimum(batch_size):
    best = maurer.solve_convex(*X[PAIRS.T], SAME, lam=0.1, standardize=False, rescale=False).objective
    options = {"lam": 0.1 / len(PAIRS) ** 0.5, "regularizer": regularizers.gram_norm, "batch_size": batch_size}
    fit = learn.minimize(
        pair_loss, learn.space(X, standardize=False), key=KEY, tuples=PAIRS, tuple_labels=SAME, **options
    )
    assert fit.converged and best * 0.999 < fit.objective < 1.03 * best


def test_triplets_need_no_labels_and_may_be_traced():
    def fit(triplets):
        loss = lambda z, _: losses.triplet_loss(*z.swapaxes(0, 1))  # noqa: E731
        return learn.minimize(loss, learn.space(X, kernel=kernels.rbf), tuples=triplets, rank=2, lam=1e-3)

    triplets = np.concatenate([(np.arange(60)[:, None] + [0, 3 * step, step]) % 60 for step in (1, 2, 4, 5)])
    assert evaluate.knn_accuracy(jax.jit(fit)(triplets).metric(X), Y) > 0.9
    with pytest.raises(ValueError, match="from 0 to 59"):
        fit(triplets + 1)


def test_faults_in_tuples_are_named():
    for space, options, message in [
        (learn.space(X), {"tuples": PAIRS * 1.0}, "integer row numbers"),
        (learn.space(X), {"tuples": PAIRS, "tuple_labels": SAME[1:]}, "tuple_labels has 299"),
        (learn.space(X), {"tuple_labels": SAME}, "needs tuples="),
        (learn.space(X, Y, unlabeled=0), {"tuples": PAIRS % 10}, "without sample_weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn.minimize(pair_loss, space, **options)


@pytest.mark.parametrize("options", [{}, {"kernel": kernels.rbf}, {"kernel": kernels.rbf, "anchors": 20, "key": KEY}])
@pytest.mark.usefixtures("x64")
def test_new_rows_get_the_coordinates_that_the_metric_uses(options):
    x, new = X + np.float64(1e8), blobs(seed=1)[0] + np.float64(1e8)
    space = learn.space(x, **options)
    operator = np.random.default_rng(0).normal(size=(space.dimension, 2))
    assert_close(space.coordinates(x), space.coordinates())
    assert_close(space.coordinates(new) @ operator, space.metric(operator)(new))
    assert space.coordinates(new[0]).shape == (space.dimension,)


@pytest.mark.parametrize("dissimilarity", [None, distances.euclidean])
def test_masked_folds_equal_scikit_learn(dissimilarity):
    held, options = (
        np.arange(60) // 15 == np.arange(4)[:, None],
        {"k": 3, "weights": "distance", "dissimilarity": dissimilarity},
    )
    found = jax.vmap(lambda m: evaluate.knn_accuracy(X, Y, X, Y, train_mask=~m, test_mask=m, **options))(held)
    assert_close(found, [KNeighborsClassifier(3, weights="distance").fit(X[~m], Y[~m]).score(X[m], Y[m]) for m in held])
    kept = ~held[0]
    assert evaluate.knn_accuracy(X, Y, train_mask=kept, **options) == evaluate.knn_accuracy(X[kept], Y[kept], **options)
    with pytest.raises(ValueError, match="not row numbers"):
        evaluate.knn_accuracy(X, Y, train_mask=np.arange(60))
