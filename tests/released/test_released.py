"""What a release offered still works. The fixtures are permanent: add a new release's beside them."""

import json
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone

import jaxml
from tests.released.samples import use
from tests.released.surface import surface

HERE = Path(__file__).parent
# Calls that relied on the first release's default still work, but need not give the same digits. "auto" solves the
# same system as "lu", by Cholesky for a large kernel, and with many anchors by conjugate gradients. Those are
# approximate: they stop within about 0.1% of the least objective. `solver="lu"` still gives the first release's result.
NEW_DEFAULTS = {
    (name, "solver KEYWORD_ONLY 'lu'"): "solver KEYWORD_ONLY 'auto'"
    for name in ("jaxml.rvml.fit", "jaxml.rvml.fit_stream", "jaxml.sklearn.RVML")
}
PICKLES = sorted(HERE.glob("*/*.pickle"))


def public(parameters):
    """Less private fields, and the addresses in the reprs of functions."""
    return [re.sub(r" at 0x\w+", "", each) for each in parameters if not each.startswith("_")]


@pytest.mark.parametrize("path", sorted(HERE.glob("*/signatures.json")), ids=lambda path: path.parent.name)
def test_every_released_call_still_binds_in_the_same_way(path):
    now = surface()
    for name, released in json.loads(path.read_text()).items():
        assert name in now
        released = [NEW_DEFAULTS.get((name, each), each) for each in public(released)]
        # A required argument may gain a default.
        required = {each.split()[0] for each in released if each.endswith("REQUIRED")}
        current = [
            " ".join([*each.split()[:2], "REQUIRED"]) if each.split()[0] in required else each
            for each in public(now[name])
        ]
        positional = [each for each in released if "POSITIONAL" in each]
        assert current[: len(positional)] == positional, name
        assert set(released) <= set(current), name
        assert all(each.endswith("REQUIRED") <= ("VAR_" in each) for each in set(current) - set(released)), name


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_pickles_open_and_work(path):
    sample, expected = pickle.loads(path.read_bytes()), json.loads((path.parent / "expected.json").read_text())
    assert repr(sample)
    if isinstance(sample, BaseEstimator):
        assert clone(sample).get_params() == sample.get_params()
    else:
        sample = jax.tree.map(lambda leaf: leaf, sample)
    sample = pickle.loads(pickle.dumps(sample))
    np.testing.assert_allclose(np.float64(list(use(path.stem, sample))), expected[path.stem], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.safetensors")), ids=lambda path: path.stem)
def test_a_saved_metric_with_two_sides_opens_as_its_pickle_does(path):
    pickled = pickle.loads(path.with_suffix(".pickle").read_bytes()).metric
    queries, documents = np.random.default_rng(0).normal(size=(2, 5, *pickled.input_shape))
    np.testing.assert_array_equal(jaxml.load(path).pairwise(queries, documents), pickled.pairwise(queries, documents))
