"""One suite over every learner: the common result, and every kind of input that users bring."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jaxml
from jaxml import evaluate, kernels
from tests.helpers import KEY, assert_close, blobs
from tests.learners import FROM_LABELS, LEARNERS, over, taking

X, Y = blobs(d=6)
PIXELS = np.round(4 * X - (4 * X).min()).astype(np.uint8)
WITH_KERNELS = [
    "rvml_kernel",
    "rvml_cross_validate",
    "maurer",
    "maurer_pairs",
    "maurer_convex",
    "lmnn",
    "nca",
    "kpca",
    "lfda",
    "itml",
    "mlkr",
]
WITH_OPTIMIZERS = ["rvml_kernel", "maurer", "maurer_pairs", "maurer_stream", "lmnn", "nca", "scml"]

every_learner = over(LEARNERS)
label_learners = over(FROM_LABELS)


def distances(name, x, y=Y, **options):
    return np.asarray(LEARNERS[name](x, y, **options).metric.pairwise(x))


@functools.cache
def fitted(name):
    return LEARNERS[name](X, Y)


@functools.cache
def on_pixels(name):
    return distances(name, PIXELS.astype(np.float32))


class Tensor:
    """What the library uses of a torch tensor that requires gradients."""

    def __init__(self, array):
        self.array = array

    def detach(self):
        return self

    cpu = detach

    def is_floating_point(self):
        return False

    def numpy(self):
        return self.array


@every_learner
def test_result_is_a_frozen_pytree_with_a_short_repr(name):
    fit = fitted(name)
    assert isinstance(fit, jaxml.Fit)
    assert fit.converged or name == "maurer_stream"
    assert np.isfinite(fit.objective)
    assert {leaf.dtype for leaf in jax.tree.leaves(fit.metric) if leaf.dtype.kind == "f"} == {np.dtype("float32")}
    assert len(repr(fit)) < 250
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.objective = 0
    assert_close(jax.jit(lambda metric: metric.distance(X, X[::-1]))(fit.metric), fit.metric.distance(X, X[::-1]))


@over([name for name in LEARNERS if name not in ("kpca", "sdml")])
def test_beats_the_plain_distance_on_new_rows(name):
    x_test, y_test = blobs(d=6, seed=1)
    learned = np.mean(Y[np.argmin(fitted(name).metric.pairwise(x_test, X), axis=1)] == y_test)
    assert learned >= evaluate.knn_accuracy(X, Y, x_test, y_test) + 0.1


@every_learner
def test_saves_and_pickles_exactly(name, tmp_path):
    metric = fitted(name).metric
    jaxml.save(tmp_path / "metric", metric)
    for copy in (jaxml.load(tmp_path / "metric"), pickle.loads(pickle.dumps(fitted(name))).metric):
        assert jax.tree.structure(copy) == jax.tree.structure(metric)
        jax.tree.map(np.testing.assert_array_equal, copy, metric)
        np.testing.assert_array_equal(copy.pairwise(X), metric.pairwise(X))


@every_learner
def test_same_key_gives_same_metric_and_progress_changes_nothing(name, capsys, compilations):
    expected = fitted(name).metric.pairwise(X)
    compilations.clear()
    np.testing.assert_array_equal(distances(name, X, progress=True), expected)
    assert capsys.readouterr().err or name not in taking("max_steps")  # A quick closed form may show no bar.
    np.testing.assert_array_equal(distances(name, X, progress=False), expected)
    assert not capsys.readouterr().err
    assert not compilations


@every_learner
def test_any_container_gives_the_float_matrix_result(name):
    frame, images = pd.DataFrame(PIXELS).astype({0: "Int64", 1: float}), PIXELS.reshape(-1, 2, 3)
    for x in (PIXELS, PIXELS.tolist(), frame, images, scipy.sparse.csr_array(PIXELS), jnp.asarray(PIXELS)):
        # Squares, since sparse rows round in their own way, and a root near 0 would magnify that.
        assert_close(distances(name, x) ** 2, on_pixels(name) ** 2, 0.1 if isinstance(x, jax.Array) else 2e-6)
    bits = np.median(PIXELS, axis=0) < PIXELS
    assert_close(distances(name, bits), distances(name, bits.astype(np.float32)), 1e-6)


@label_learners
def test_tensors_and_columns_of_embeddings(name):
    try:
        import torch

        x, y = torch.tensor(PIXELS, dtype=torch.float32, requires_grad=True), torch.tensor(Y)
    except ModuleNotFoundError:
        x, y = Tensor(PIXELS), Y
    assert_close(distances(name, x, y), on_pixels(name), 1e-6)
    assert_close(distances(name, [Tensor(row) for row in PIXELS]), on_pixels(name), 1e-6)
    assert_close(distances(name, pd.Series(list(PIXELS))), on_pixels(name), 1e-6)


@label_learners
def test_any_labels_give_the_same_distances(name):
    expected = fitted(name).metric.pairwise(X)
    for classes in (["a", "b", "c"], [1, 2, 3], [-2, 1, 40], [-1, 0, 1], [1, 2**32 + 1, 2**33 + 1], [0.0, 1.0, 2.0]):
        assert_close(distances(name, X, np.array(classes)[Y]), expected, 1e-5)
    assert_close(distances(name, X, pd.Series(Y).astype(str).astype("category")), expected, 1e-5)


@over([name for name in FROM_LABELS if name != "mlkr"])
def test_bad_labels_are_named(name):
    for y, message in [
        (Y + 0.31, "0.31 at row 0.*targets="),
        ([*"abc" * 19, "a", None, "c"], "y has a missing label at row 58"),
        ([*"abc" * 19, "a", np.nan, "c"], "y has a missing label at row 58"),
        (np.where(np.arange(60) == 7, np.nan, Y), "y has a missing .* at row 7"),
        (Y[:-1], "x has 60 rows but y has 59"),
        (np.zeros(60, int), "1 class.*at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            LEARNERS[name](X, y)


@every_learner
def test_bad_rows_are_named(name):
    for value, spelled in ((np.nan, "NaN"), (-np.inf, "-inf"), ("high", "'high'")):
        x = X.astype(object)
        x[7, 2] = x[9, 0] = value
        with pytest.raises(ValueError, match=f"xa? .*{spelled} at row 7, column 2"):
            LEARNERS[name](x, Y)
    with pytest.raises(ValueError, match=r"empty.*\(0,"):
        LEARNERS[name](X[:0], Y[:0])
    with pytest.raises(ValueError, match=r"5 features.*takes 6"):
        fitted(name).metric.pairwise(X[:, :5])


@every_learner
def test_constant_and_dependent_columns_and_repeated_rows(name):
    x = X.copy()
    x[:, 3], x[:, 4], x[:, 5], x[3:9] = 0.1, x[:, 0], x[:, 0] - x[:, 1], x[0]
    metric = LEARNERS[name](x, Y).metric
    found = metric.pairwise(x)
    assert np.isfinite(found).all()
    assert found[0, 3] <= 2e-3 * found.max()
    assert found.max() > 0


@every_learner
def test_a_class_of_one_example(name):
    y = np.concatenate([np.minimum(Y[:-1], 1), [2]])
    found = distances(name, X, y)
    assert np.isfinite(found).all()
    assert found[-1, :-1].min() > 0


@every_learner
@pytest.mark.parametrize(("offset", "dtype"), [(1e4, np.float32), (1e12, np.float64)])
def test_a_large_common_offset_changes_nothing(name, offset, dtype):
    found = distances(name, PIXELS.astype(dtype) + dtype(offset))
    assert found.min() >= 0
    # A descent on a hinge magnifies rounding, and so does the choice among tied neighbours.
    closed_form = name.startswith(("rvml", "kpca"))
    assert np.abs(found - on_pixels(name)).mean() < (1e-3 if closed_form else 0.1) * found.mean()


@over([name for name in LEARNERS if name != "rvml"])
def test_sparse_rows_past_the_limit_are_refused(name, monkeypatch):
    monkeypatch.setenv("JAXML_MEMORY_GB", "0.001")
    x = scipy.sparse.random_array((100, 5000), density=0.01, format="csr", rng=0)
    with pytest.raises(MemoryError, match=r"sparse .*\(100, 5000\) dense needs"):
        if name in FROM_LABELS:
            LEARNERS[name](x, np.arange(100) % 3)
        else:
            LEARNERS[name].__wrapped__(x, x, np.arange(100) % 2, key=KEY)


@over([*WITH_KERNELS, "rvml_search"])
def test_exact_kernel_on_500000_rows_is_refused(name):
    x, y = blobs(500_000, 2)
    with pytest.raises(MemoryError, match="anchors="):
        LEARNERS[name](x, y, **({} if name == "rvml_search" else {"kernel": kernels.rbf}))


@over(WITH_OPTIMIZERS)
def test_a_learning_rate_of_1000_is_an_error(name):
    with pytest.raises(ValueError, match="learning rate"):
        LEARNERS[name](X, Y, optimizer=optax.adam(1000.0))


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        (
            "lam",
            ["rvml", "rvml_stream", "maurer", "maurer_pairs", "maurer_convex", "maurer_stream", "scml", "scml_local"],
        ),
        ("margin", ["maurer", "maurer_pairs", "maurer_convex", "maurer_stream"]),
        ("rank", ["maurer", "maurer_pairs", "maurer_stream", "lmnn", "nca", "kpca", "gblmnn"]),
    ],
)
def test_negative_settings_are_named(argument, names):
    for name in names:
        with pytest.raises(ValueError, match=f"{argument} must be .*got -1"):
            LEARNERS[name](X, Y, **{argument: -1})


@over(taking("unlabeled"))
def test_rows_with_no_label_are_left_out_on_request(name):
    x, names = np.vstack([X, 2 * X[:3]]), np.array([*"abc"])[Y].tolist()
    for y, mark in (([*Y, -1, -1, -1], -1), ([*names, None, np.nan, None], np.nan)):
        assert_close(LEARNERS[name](x, y, unlabeled=mark).metric.pairwise(X), fitted(name).metric.pairwise(X), 1e-5)


@over(["rvml_kernel", "rvml_anchors", "rvml_cross_validate", "maurer_kernel", "nca", "kpca", "lfda"])
def test_a_precomputed_kernel_equals_its_function_and_saves(name, tmp_path):
    def kernel(a, b):
        return kernels.rbf(a, b, 0.01)

    new, steps = blobs(d=6, seed=1)[0][:9], {"max_steps": 5, "tol": 0} if name in ("nca", "maurer_kernel") else {}
    steps |= {"lam": 0.1} if name == "lfda" else {"rank": 4} if name == "nca" else {}
    jaxml.save(tmp_path / "metric", LEARNERS[name](kernel(X, X), Y, kernel="precomputed", **steps).metric)
    expected = LEARNERS[name](X, Y, kernel=kernel, **steps).metric.pairwise(new)
    assert_close(jaxml.load(tmp_path / "metric").pairwise(kernel(new, X)), expected, 5e-3)
    with pytest.raises(ValueError, match="square Gram matrix"):
        LEARNERS[name](X, Y, kernel="precomputed")


@over([name for name in taking("lam") if name != "maurer_stream"])
def test_lam_reaches_the_result(name):
    strong, weak = (distances(name, X, lam=lam) for lam in (0.03, 0.003))
    assert np.abs(strong - weak).max() > 1e-3 * weak.max()


@over(taking("callback"), quick={"maurer", "itml"})
def test_a_callbacks_stop_iteration_reaches_the_user(name):
    optimizer = {"optimizer": optax.adam(0.01)} if name.startswith("rvml") else {}
    with pytest.raises(StopIteration):
        LEARNERS[name](X, Y, callback=lambda _: next(iter(())), **optimizer)
