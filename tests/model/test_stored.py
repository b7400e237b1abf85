"""Pickles hold the stored form and not our classes, and a stream resumes from a file."""

import copy
import functools
import io
import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxml.sklearn
from jaxml import Fit, kernels, losses, maurer, rvml
from jaxml._model import stored
from tests.helpers import KEY, assert_close, blobs
from tests.released.samples import X as RELEASED_X
from tests.released.samples import Y as RELEASED_Y

X, Y = blobs()
TESTS = Path(__file__).parents[1]
STREAMS = {
    "default": {},
    "kernel": {"kernel": kernels.rbf, "anchors": 10},
    "bound loss": {"loss": functools.partial(losses.smooth_hinge, width=0.3), "margin": (0.5, 2.0)},
    "noisy optimiser": {"optimizer": optax.chain(optax.add_noise(0.01, 0.5, KEY), optax.adam(0.01))},
}


def squared(t):
    return jax.nn.relu(1 - t) ** 2


def our_names_in(pickled):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("jaxml")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_new_pickle_of_each_released_object_names_none_of_our_classes():
    for path in sorted(TESTS.glob("released/3012103/*.pickle")):
        if path.stem not in ("get_metric", "spectrum", "state", "transport"):
            names = our_names_in(pickle.dumps(pickle.loads(path.read_bytes())))
            assert names - {"jaxml._model.stored.blank"} == {"jaxml._model.stored.unpickle"}, path.stem


def test_every_kind_of_fit_has_a_stored_form():
    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    assert {cls for cls in descendants(Fit) if cls.__module__.startswith("jaxml")} <= stored._KINDS.keys()


def test_a_batch_of_fits_comes_back_leaf_for_leaf_and_so_do_host_arrays():
    fits = jax.vmap(lambda lam: rvml.fit(X, Y, lam=lam))(jnp.array([0.1, 1.0]))
    on_host = jax.tree.map(lambda leaf: np.asarray(leaf, float), fits)
    for fit in (fits, on_host):
        for again in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
            chex.assert_trees_all_equal(again, fit, strict=True)


def test_a_pickle_of_a_newer_format_says_so():
    function, (_, *rest) = stored._pickled(jaxml.Metric.linear([[1.0]]))
    with pytest.raises(ValueError, match="upgrade"):
        function("99", *rest)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "default")) for name in STREAMS]
)
def test_a_stream_resumed_from_a_file_or_a_pickle_equals_one_that_never_stopped(name, tmp_path):
    options, batches = STREAMS[name], [(X, Y)] * 3
    state = maurer.fit_stream(batches, key=KEY, **options).state
    jaxml.save(tmp_path / "state", state)
    expected = maurer.fit_stream(2 * batches, key=KEY, **options).metric(X)
    for again in (jaxml.load(tmp_path / "state"), pickle.loads(pickle.dumps(state))):
        assert_close(
            maurer.fit_stream(batches, state=again, optimizer=options.get("optimizer")).metric(X), expected, 1e-6
        )


@pytest.mark.slow
def test_a_loaded_state_asks_for_the_users_loss_and_optimiser_before_it_takes_a_batch(tmp_path):
    own = {"loss": squared, "optimizer": optax.adam(0.01)}
    first = maurer.fit_stream([(X, Y)], key=KEY, **own)
    jaxml.save(tmp_path / "state", first.state)
    state, batches = jaxml.load(tmp_path / "state"), iter([(X, Y)])
    with pytest.raises(ValueError, match=r"own loss, squared.*loss=\.\.\."):
        maurer.fit_stream(batches, state=state, optimizer=own["optimizer"])
    with pytest.raises(ValueError, match="same optimizer"):
        maurer.fit_stream(batches, state=state, loss=squared, optimizer=optax.sgd(0.01))
    expected = maurer.fit_stream([(X, Y)], state=first.state, **own)
    assert_close(maurer.fit_stream(batches, state=state, **own).metric(X), expected.metric(X), 1e-6)


def test_the_permanent_file_of_a_stream_resumes_as_its_releases_pickle_does():
    pickled = pickle.loads((TESTS / "released/3012103/maurer_stream_anchors.pickle").read_bytes()).state
    found, expected = (
        maurer.fit_stream([(RELEASED_X, RELEASED_Y)] * 2, state=state).metric(RELEASED_X)
        for state in (jaxml.load(TESTS / "saved/v4-stream.safetensors"), pickled)
    )
    assert_close(found, expected, 1e-6)
