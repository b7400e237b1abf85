import functools
import json
import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxml
from jaxml import kernels, rvml
from jaxml._model.saving import _checksum
from jaxml._runtime.versions import enable_x64
from tests.helpers import assert_close, blobs

FIXTURES = Path(__file__).parents[1] / "saved"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SAVED = (FIXTURES / "v1-rbf.safetensors").read_bytes()
X, Y = blobs()


def cauchy(a, b, width=30.0):
    return 1 / (1 + jnp.sum((a[:, None] - b) ** 2, axis=-1) / width)


@pytest.mark.parametrize("name", EXPECTED)
def test_files_of_every_released_version_still_open(name):
    """These files are permanent. Never write them again: add new ones for a new version."""
    own = {"kernel": cauchy, "features": jnp.tanh} if "external" in name else {}
    metric = jaxml.load(FIXTURES / f"{name}.safetensors", **own)
    metric = metric.fit(0.1).metric if "statistics" in name else metric
    assert_close(metric.distance(*np.array(EXPECTED[name]["pairs"])), EXPECTED[name]["distances"], 1e-4)
    assert float(getattr(metric, "threshold", 0)) == pytest.approx(EXPECTED[name]["threshold"])


def test_a_stored_classifier_still_opens():
    classifier = jaxml.load(FIXTURES / "v4-classifier.safetensors")
    assert classifier.classes.tolist() == ["high", "low"]
    assert_close(classifier.probabilities([[1.5], [2.5]])[:, 0], [0.05893, 0.93388], 1e-4)


@pytest.mark.parametrize(
    ("name", "columns"), [("v4-names", ["height", "width", 7]), ("v4-statistics", [f"c{i}" for i in range(32)])]
)
def test_stored_names_still_match_a_frame(name, columns):
    stored, rows = jaxml.load(FIXTURES / f"{name}.safetensors"), np.array(EXPECTED[name]["pairs"][0])
    metric = stored.fit(0.1).metric if "statistics" in name else stored
    assert_close(metric(pd.DataFrame(rows, columns=columns)[columns[::-1]]), metric(rows))


def test_own_kernel_and_encoder_are_asked_for_and_checked(tmp_path):
    metric, path = rvml.fit(X, Y, kernel=cauchy, features=jnp.tanh, lam=0.01).metric, tmp_path / "metric"
    jaxml.save(path, metric)
    np.testing.assert_array_equal(jaxml.load(path, kernel=cauchy, features=jnp.tanh)(X), metric(X))
    for given_again, message in [
        ({"kernel": cauchy}, r"own features, tanh.*features=\.\.\."),
        ({"features": jnp.tanh}, r"own kernel, cauchy.*kernel=\.\.\."),
        ({"features": jnp.tanh, "kernel": functools.partial(cauchy, width=3.0)}, "other values"),
        ({"features": [jnp.tanh, jnp.tanh], "kernel": cauchy}, "no further features"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxml.load(path, **given_again)


def test_float64_survives_a_program_without_x64(tmp_path):
    with enable_x64():
        metric = rvml.fit(X.astype(float) + 1e9, Y, kernel=kernels.rbf, lam=0.01).metric
        jaxml.save(tmp_path / "a", metric)
        expected = np.asarray(metric(X.astype(float) + 1e9))
    loaded = jaxml.load(tmp_path / "a")
    assert_close(loaded(X.astype(float) + 1e9), expected)
    jaxml.save(tmp_path / "b", loaded)
    jax.tree.map(np.testing.assert_array_equal, jaxml.load(tmp_path / "b"), metric)


@settings(max_examples=500)
@given(
    start=st.integers(0, len(SAVED)),
    removed=st.integers(0, 2) | st.integers(0, len(SAVED)),
    added=st.binary(max_size=2),
)
def test_any_edit_gives_a_clear_error_or_the_same_metric(tmp_path, start, removed, added):
    (tmp_path / "edited").write_bytes(SAVED[:start] + added + SAVED[start + removed :])
    try:
        loaded = jaxml.load(tmp_path / "edited")
    except ValueError as error:
        assert "edited" in str(error)
    else:
        jax.tree.map(np.testing.assert_array_equal, loaded, jaxml.load(FIXTURES / "v1-rbf.safetensors"))


def test_other_files_are_refused_and_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    def ours(structure, version="1"):
        header = {
            "format": "jaxml-metric",
            "version": version,
            "structure": structure,
            "sha256": _checksum(structure, {}),
        }
        return safetensors.numpy.save({}, header)

    for content, message in [
        (b"", "not a saved metric"),
        (pickle.dumps(Trap()), "not a saved metric"),
        (safetensors.numpy.save({"weights": X}), "but not a saved metric"),
        (SAVED[:-1] + bytes([SAVED[-1] ^ 1]), "checksum"),
        (ours("{}", "5"), "version '5'.*upgrade"),
        (ours("[1]"), "does not describe a metric"),
        (ours('{"type": "kernel", "name": "jnp", "parameters": null, "degree": null}'), "valid metric"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jaxml.load(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (tmp_path / "metric").write_bytes(SAVED)
    fit = rvml.fit(X, Y, lam=0.01)
    with pytest.raises(TypeError, match=r"fit\.metric"):
        jaxml.save(tmp_path / "metric", fit)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxml.save(tmp_path / "metric", fit.metric)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SAVED]


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        jaxml.save(tmp_path / "pipe", jaxml.Metric.linear([[2.0]]))
        (tmp_path / "copy").write_bytes(reader.read())
    assert (tmp_path / "pipe").is_fifo()
    assert jaxml.load(tmp_path / "copy").distance([0], [1]) == 2
