"""Row-sharded arrays on 4 simulated devices, and on 2 processes, against one device."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxml import evaluate, kernels, rvml
from tests.helpers import KEY, assert_close
from tests.runtime.sharded_jobs import X, Y, jobs

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it simulates CPU devices")


def sharder(kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), PartitionSpec("rows"))
    return lambda array: jax.device_put(array, sharding)


@pytest.fixture(scope="module")
def on_one_device():
    return jobs(lambda array: array)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_four_devices_agree_and_never_gather_the_rows(kind, on_one_device, monkeypatch, programs):
    monkeypatch.setattr("jaxml._runtime.blocks._MAX_BLOCK_ROWS", 32)
    for found, expected in zip(jobs(sharder(kind)), on_one_device, strict=True):
        assert_close(found, expected, 1e-3)
    texts = [
        (name, traced.lower().compile().as_text())
        for name, traced, arrays in programs
        if any(len(getattr(array, "devices", tuple)()) > 1 for array in arrays)
    ]
    assert sum("all-reduce" in text for _, text in texts) >= 4
    gathering = {name for name, text in texts if re.search(rf"f32\[{len(X)},({X.shape[1]}|20)\]", text)}
    assert gathering <= {"_labelled_whitening"}  # Its sample may hold 2²² numbers, which here is all the rows.


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_scores_and_tables_take_sharded_rows(kind):
    shard, x, y = sharder(kind), X[:60], Y[:60]
    metric = rvml.fit(x, y, lam=0.1).metric
    for score in (
        evaluate.knn_accuracy,
        evaluate.pair_risk,
        evaluate.pair_auc,
        evaluate.retrieval_scores,
        lambda z, y: evaluate.one_shot_error(z, y, key=KEY),
    ):
        assert_close(*map(jax.tree.leaves, (score(metric(shard(x)), shard(y)), score(metric(x), y))))
    assert_close(metric.pairwise(shard(x)), metric.pairwise(x))


@pytest.mark.slow
def test_sharded_rows_of_weight_0_have_no_say_in_any_estimate():
    shard, weights = sharder(AxisType.Explicit), np.float32(np.arange(len(X)) % 10 == 0)
    spoiled = np.where(weights[:, None] > 0, X, 1000 * X[::-1])
    for options in ({}, {"kernel": kernels.rbf, "anchors": 20, "key": KEY}):
        found = rvml.fit(shard(spoiled), shard(Y), sample_weight=shard(weights), **options)
        expected = rvml.fit(X[::10], Y[::10], **options)
        assert_close(found.lam, expected.lam)
        assert_close(found.metric.threshold, expected.metric.threshold, 5e-3)  # Its leverages are estimates.
        assert_close(found.metric(X[:60]), expected.metric(X[:60]), 1e-3)


@pytest.mark.slow
def test_two_processes_agree(on_one_device):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.runtime.sharded_jobs", str(port)]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        results = next(line for line in output.splitlines() if line.startswith("[["))
        for found, expected in zip(json.loads(results), on_one_device, strict=True):
            assert_close(np.array(found), expected, 1e-3)
