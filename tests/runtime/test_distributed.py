"""Row-sharded arrays on 4 simulated devices, and on 2 processes, against one device."""

import functools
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

from jaxml import maurer
from jaxml._runtime import blocks as _blocks
from jaxml.maurer import _objective
from tests.helpers import KEY, assert_close
from tests.runtime.sharded_jobs import X, Y, jobs

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it simulates CPU devices")


def sharder(kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), PartitionSpec("rows"))
    return lambda array: jax.device_put(array, sharding)


@pytest.fixture(scope="module")
def on_one_device():
    return jobs(lambda array: array)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_four_devices_agree_and_never_gather_the_rows(kind, on_one_device, monkeypatch):
    monkeypatch.setattr(_blocks, "_MAX_BLOCK_ROWS", 32)
    programs = []

    def record(function, *arguments, **keywords):
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            programs.append(function._nested.lower(*arguments, **keywords).compile().as_text())
        return function(*arguments, **keywords)

    for module, name in ((_blocks, "_on_devices"), (_blocks, "_take"), (_blocks, "gather"), (_objective, "_step")):
        monkeypatch.setattr(module, name, functools.partial(record, getattr(module, name)))
    for found, expected in zip(jobs(sharder(kind)), on_one_device, strict=True):
        assert_close(found, expected, 1e-3)
    assert sum("all-reduce" in program for program in programs) >= 4
    assert not any(re.search(rf"f32\[{len(X)},{X.shape[1]}\]", program) for program in programs)


def test_maurer_fit_takes_sharded_rows():
    shard, options = sharder(AxisType.Explicit), {"key": KEY, "batch_size": 64, "max_steps": 5, "tol": 0}
    assert_close(maurer.fit(shard(X), shard(Y), **options).objective, maurer.fit(X, Y, **options).objective, 1e-2)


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
