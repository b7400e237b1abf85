"""Every entry point of each method runs its paper's one file: a change there changes what it returns."""

import functools

import jax
import numpy as np
import optax
import pytest

from jaxml import kernels, losses, maurer, rvml, virtual_points
from jaxml._papers import maurer as maurer_paper
from jaxml._papers import rvml as rvml_paper
from jaxml._runtime import jit
from tests.helpers import KEY, blobs, random_pairs

X, Y = blobs()
V, PAIRS, SGD, W = np.eye(3, dtype=np.float32)[Y], random_pairs(X, Y), optax.sgd(1e-3), np.ones((5, 3), np.float32) / 9
FEW = {"key": KEY, "tol": 0, "max_steps": 2}
ANCHORED = {"kernel": kernels.rbf, "anchors": 30, "key": KEY, "lam": 0.1}


def maurer_fit():
    return maurer.fit(X, Y, **FEW)


# For each entry point: the paper's functions that it must run, and a number that depends on the first of them.
MAURER = {
    "fit": ("objective step pair_loss hinge", lambda: maurer_fit().objective),
    "fit under jit": ("objective step hinge", lambda: jax.jit(lambda x: maurer.fit(x, Y, **FEW).objective)(X)),
    "fit_pairs": ("objective step hinge", lambda: maurer.fit_pairs(*PAIRS, **FEW).objective),
    "fit_stream": ("objective step hinge", lambda: maurer.fit_stream([(X, Y)], key=KEY).objective),
    "solve_convex": ("lower_bound objective", lambda: maurer.solve_convex(*PAIRS, tol=0.6).gap),
    "certify": ("objective lower_bound", lambda: maurer.certify(maurer_fit(), X, Y, max_steps=1).objective),
    "risk_bound": ("risk_bound pair_loss", lambda: maurer.risk_bound(maurer_fit(), X, Y).value),
    "objective": ("objective hinge", lambda: maurer.objective(W, PAIRS)),
    "step": ("step objective", lambda: maurer.step(maurer.init(KEY, 5, 2, SGD), (X, Y), SGD)[1]),
    "losses": ("pair_loss hinge", lambda: losses.all_pairs_loss(X, Y)),
}
RVML_ = {
    "fit": ("primal_solution primal_minimum", lambda: rvml.fit(X, Y, lam=0.1).objective),
    "fit, wide": ("kernel_solution class_points", lambda: rvml.fit(X[:4], Y[:4], lam=0.1).objective),
    "fit, exact": (
        "kernel_solution kernel_minimum rbf_gamma",
        lambda: rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1).objective,
    ),
    "fit, anchored": ("primal_solution", lambda: rvml.fit(X, Y, solver="cholesky", **ANCHORED).objective),
    "fit by CG": ("primal_minimum primal_solution", lambda: rvml.fit(X, Y, solver="cg", **ANCHORED).objective),
    "fit by descent": ("objective step", lambda: rvml.fit(X, Y, lam=0.1, optimizer=SGD, **FEW).objective),
    "fit_stream": ("primal_solution", lambda: rvml.fit_stream([(X, V)], lam=0.1).objective),
    "Statistics": ("primal_solution", lambda: rvml.Statistics.of(X, V).fit(0.1).objective),
    "cross_validate": ("primal_solution", lambda: rvml.cross_validate(X, Y, key=KEY, lams=[0.1]).objective),
    "solve": ("primal_solution", lambda: rvml.solve(X, V, 0.1)[0, 0]),
    "objective": ("objective", lambda: rvml.objective(W, (X, V), lam=0.1)),
    "step": ("step objective", lambda: rvml.step(rvml.init(5, 3, SGD), (X, V), SGD, lam=0.1)[1]),
    "bounds": ("pair_bound consistency_bound pair_margins", lambda: rvml.pair_bound(rvml.fit(X, Y, lam=1), X, Y).value),
    "transport": ("transport_points class_penalty_slope", lambda: virtual_points.transport(X / 9, Y).points[0, 0]),
}
QUICK = {"fit", "step", "objective"}
CASES = [
    pytest.param(paper, *case, id=f"{paper.__name__}: {name}", marks=[pytest.mark.slow] * (name not in QUICK))
    for paper, cases in ((maurer_paper, MAURER), (rvml_paper, RVML_))
    for name, case in cases.items()
]


@pytest.mark.parametrize(("paper", "names", "call"), CASES)
def test_an_entry_point_runs_its_papers_file(paper, names, call, monkeypatch):
    plain, names, ran = float(call()), names.split(), set()

    def altered(name, function):
        def run(*arguments, **keywords):
            ran.add(name)
            result = function(*arguments, **keywords)
            return jax.tree.map(lambda leaf: 0.9 * leaf, result) if name == names[0] else result

        return run

    for name in names:
        monkeypatch.setattr(paper, name, altered(name, getattr(paper, name)))
    # Programs of the true formulas must not run now, nor those of the altered ones later.
    monkeypatch.setattr(jit, "_jitted", functools.cache(jit._jitted.__wrapped__))
    assert float(call()) != pytest.approx(plain, rel=1e-3)
    assert ran == set(names)


@pytest.mark.parametrize("paper", [maurer_paper, rvml_paper])
def test_a_papers_file_knows_nothing_of_padding_tracing_placement_or_progress(paper):
    used = {getattr(value, "__module__", None) or getattr(value, "__name__", "") for value in vars(paper).values()}
    ours = {name for name in used if name.startswith("jaxml")} - {paper.__name__}
    assert ours <= {"jaxml._runtime.gradient_step", "jaxml._runtime.numerics", "jaxml._runtime.pytree"}
