"""Runs each entry of the manual's table. Select with `-k`, as in `-m "" -k "rvml.fit and shard_map"`."""

import fnmatch
import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxml import maurer, rvml
from tests.transformations.calls import CALLS, PURE, SHARES_CODE_WITH, fitted, inputs
from tests.transformations.checks import assert_same, case, one_number, refused, run
from tests.transformations.table import ENTRIES, HOST_ONLY, PUBLIC, TABLE, entry, function_of

pytestmark = pytest.mark.usefixtures("x64")

DEVICES = 2
MAPS, MODES = ("jit", "vmap", "scan", "shard_map"), ("forward", "reverse")
AXES = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}
QUICK = {"kernels.rbf-columns", "losses.all_pairs_loss"}
SCANNED = QUICK | {"rvml.fit", "maurer.fit", "maurer.step", "evaluate.retrieval_scores", "virtual_points.transport"}


def mesh_of(axes):
    if jax.device_count() < DEVICES:
        pytest.skip("It needs two devices.")
    return Mesh(np.array(jax.devices()[:DEVICES]), ("r",), axis_types=(AXES[axes],))


def is_its_own_case(call, column):
    """The body of a `scan` is traced just as a jitted function is, and automatic axes forgive more than explicit ones.

    So in those columns a few calls stand for all.
    """
    if column in ("scan", "automatic"):
        return call in SCANNED
    return column in ("jit", "reverse") or call not in SHARES_CODE_WITH


def cases(columns, *entries, calls=CALLS, quick=QUICK):
    chosen = [(call, column) for call in calls for column in columns if entry(call, column) in entries]
    chosen = [each for each in chosen if entries == ("no",) or is_its_own_case(*each)]
    return pytest.mark.parametrize(("call", "column"), [case(*each, quick=each[0] in quick) for each in chosen])


def over_problems(function, problems, column, checked=True):
    """The result of each problem, under one of `MAPS`."""
    if column == "jit":
        return list(map(jax.jit(function), problems))
    if column == "vmap":
        mapped = jax.vmap(function)
    elif column == "scan":
        mapped = lambda stack: lax.scan(lambda _, given: (None, function(given)), None, stack)[1]  # noqa: E731
    else:

        def on_device(stack):
            return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], function(pick(stack, 0)))

        mapped = jax.shard_map(
            on_device, mesh=mesh_of("automatic"), in_specs=P("r"), out_specs=P("r"), check_vma=checked
        )
    results = jax.device_get(jax.jit(mapped)(jax.tree.map(lambda *leaves: np.stack(leaves), *problems)))
    return [pick(results, index) for index in range(len(problems))]


def pick(stack, index):
    return jax.tree.map(lambda leaf: leaf[index], stack)


def along_a_line(call, **options):
    """The call as a function of one number, which moves its rows and its setting. Its labels are constants."""
    given, random = inputs(call), np.random.default_rng(1)
    direction = {name: random.normal(size=given[name].shape) for name in given if name != "y"}
    return lambda t: one_number(run(call, given | {k: given[k] + t * direction[k] for k in direction}, **options))


def slope(function, column):
    return jax.jit(jax.jacfwd(function) if column == "forward" else jax.grad(function))(0.0)


def sharded(given, mesh):
    return {name: jax.device_put(a, NamedSharding(mesh, P("r"))) if a.ndim else a for name, a in given.items()}


def prepare(call):
    """Bounds and certificates take a fit, which must be made outside the transformation."""
    if call.endswith(("bound", "certify")):
        fitted(rvml if call.startswith("rvml") else maurer)


def test_the_table_has_every_public_function_once():
    on_host = {name for pattern in HOST_ONLY for name in fnmatch.filter(PUBLIC, pattern)}
    assert sorted(name for name, _ in ENTRIES) == sorted(PUBLIC.keys() - on_host)
    assert all(fnmatch.filter(PUBLIC, pattern) for pattern in HOST_ONLY)
    assert set(map(function_of, CALLS)) == TABLE.keys()


def test_every_entry_is_one_that_a_test_runs():
    for call, stand_in in SHARES_CODE_WITH.items():
        assert stand_in not in SHARES_CODE_WITH
        assert all(entry(call, column) == entry(stand_in, column) for column in (*MAPS, *AXES)), call
    for call in CALLS:
        assert {entry(call, column) for column in MAPS} <= {"yes", "unchecked", "no"}, call
        differentiable = (
            {"yes", "optimum", "fixed weights", "zero", "no"} if inputs(call).keys() & {"x", "s"} else {"n/a"}
        )
        assert {entry(call, column) for column in MODES} <= differentiable, call
        assert {entry(call, column) for column in AXES} <= {"yes", "eager", "n/a"}, call
        assert "x" not in inputs(call) or "n/a" not in {entry(call, column) for column in AXES}, call


@cases(MAPS, "yes", quick=QUICK | {"rvml.fit", "evaluate.knn_accuracy", "Metric.distance"})
def test_equals_the_plain_call(call, column):
    problems = [inputs(call, seed) for seed in range(DEVICES)]
    found = over_problems(functools.partial(run, call), problems, column)
    assert_same(found, [run(call, given) for given in problems])


@cases(["shard_map"], "unchecked")
def test_needs_shard_map_without_its_checks(call, column):
    function, problems = functools.partial(run, call), [inputs(call, seed) for seed in range(DEVICES)]
    with refused("check_vma=False"):
        over_problems(function, problems, column)
    assert_same(over_problems(function, problems, column, checked=False), list(map(function, problems)))


@cases(["shard_map"], "yes", calls=[call for call in CALLS if inputs(call).keys() > {"s"}])
def test_a_sweep_of_one_setting_on_shared_rows(call, column):
    """Only some of a loop's inputs then differ from device to device."""
    given, settings = inputs(call), [inputs(call, seed)["s"] for seed in range(DEVICES)]
    found = over_problems(lambda s: run(call, given | {"s": s}), settings, column)
    assert_same(found, [run(call, given | {"s": s}) for s in settings])


@cases(MODES, "yes", "optimum", "zero")
def test_derivative_equals_finite_differences(call, column):
    """The descents take a fixed number of steps here. tests/learn/test_optimum.py has their optimum."""
    function = along_a_line(call)
    expected = float(function(1e-6) - function(-1e-6)) / 2e-6
    assert (abs(expected) < 1e-7) == (entry(call, column) == "zero")
    assert float(slope(function, column)) == pytest.approx(expected, rel=1e-3, abs=1e-7)


@cases(AXES, "yes", "eager")
def test_sharded_rows(call, column):
    prepare(call)
    mesh, given = mesh_of(column), inputs(call)
    expected = run(call, given)
    with jax.set_mesh(mesh):
        assert_same(run(call, sharded(given, mesh)), expected)
        compiled = jax.jit(functools.partial(run, call))
        if entry(call, column) == "yes":
            assert_same(compiled(sharded(given, mesh)), expected)
        else:
            with refused("outside"):
                compiled(sharded(given, mesh))


@cases(AXES, "yes", calls=PURE)
def test_gradient_in_sharded_rows(call, column):
    mesh, given = mesh_of(column), inputs(call)
    gradient = jax.grad(lambda x, given: one_number(run(call, given | {"x": x})))
    expected = jax.jit(gradient)(given["x"], given)
    with jax.set_mesh(mesh):
        given = sharded(given, mesh)
        assert_same(jax.jit(gradient)(given["x"], given), expected)
        if call in QUICK or call == "kernels.rbf":  # An eager gradient compiles each of its steps.
            assert_same(gradient(given["x"], given), expected)


@cases(["explicit"], "yes", calls=[call for call in PURE if call.startswith(("kernels", "distances"))])
def test_a_table_keeps_the_sharding_of_its_rows(call, column):
    mesh = mesh_of(column)
    with jax.set_mesh(mesh):
        table = run(call, sharded(inputs(call), mesh))
    assert table.sharding.is_equivalent_to(NamedSharding(mesh, P("r")), 2)


@cases(MAPS + MODES, "no", quick=[call for call in CALLS if call not in ("maurer.certify", "maurer.risk_bound")])
def test_what_is_not_supported_is_refused(call, column):
    prepare(call)
    with refused("outside"):
        if column in MODES:
            slope(along_a_line(call), column)
        else:
            over_problems(functools.partial(run, call), [inputs(call)] * DEVICES, column)


def _spread(given, form=lambda x: x, **options):
    x = form(jax.numpy.where(abs(given["x"]) > 0.2, given["x"], 0))
    weights = jax.numpy.ones(len(given["y"])).at[3].set(given["s"] - 0.3)  # In the first problem it is 0.
    fit = rvml.fit(x, given["y"], lam=given["s"], sample_weight=weights, num_classes=3, **options)
    return jax.numpy.var(fit.metric(x)) + fit.objective


@pytest.mark.slow
@pytest.mark.parametrize("column", MAPS + MODES)
def test_sparse_rows_equal_dense_ones(column, monkeypatch):
    monkeypatch.setattr("jaxml._inputs.sparse._SMALL", 0)
    on_sparse = functools.partial(_spread, form=lambda x: BCOO.fromdense(x, nse=x.size))
    problems = [inputs("rvml.fit", seed) for seed in range(DEVICES)]
    if column in MAPS:
        assert_same(over_problems(on_sparse, problems, column, checked=False), over_problems(_spread, problems, "jit"))
    else:
        x, s = problems[0]["x"], problems[0]["s"]
        found, expected = (
            slope(lambda t, f=f: f(problems[0] | {"x": x + t * x**2, "s": s + t}), column) for f in (on_sparse, _spread)
        )
        assert found == pytest.approx(float(expected), rel=1e-6)
