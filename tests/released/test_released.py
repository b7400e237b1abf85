"""What users stored with a release still opens. The fixtures are permanent: add a new release's beside them."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone

import jaxml
from tests.released.samples import use

HERE = Path(__file__).parent
PICKLES = sorted(HERE.glob("*/*.pickle"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_pickles_open_and_work(path):
    sample, expected = pickle.loads(path.read_bytes()), json.loads((path.parent / "expected.json").read_text())
    assert repr(sample)
    sample = pickle.loads(pickle.dumps(sample))
    if isinstance(sample, BaseEstimator):
        assert clone(sample).get_params() == sample.get_params()
    else:
        sample = jax.tree.map(lambda leaf: leaf, sample)
    np.testing.assert_allclose(np.float64(list(use(path.stem, sample))), expected[path.stem], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.safetensors")), ids=lambda path: path.stem)
def test_a_saved_file_opens_as_its_pickle_does(path):
    pickled, saved = pickle.loads(path.with_suffix(".pickle").read_bytes()), jaxml.load(path)
    if isinstance(saved, jaxml.rvml.Statistics):
        pickled, saved = pickled.fit(0.1), saved.fit(0.1).metric
    pickled = getattr(pickled, "metric", pickled)
    queries, documents = np.random.default_rng(0).normal(size=(2, 5, *(getattr(pickled, "input_shape", None) or [3])))
    np.testing.assert_array_equal(saved.pairwise(queries, documents), pickled.pairwise(queries, documents))
