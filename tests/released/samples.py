"""One object of each kind that a user may have pickled. As a program, `FOLDER`, it writes a release's fixtures."""

import functools
import json
import pickle
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.sparse

import jaxml.sklearn
from jaxml import adapt, kernels, learn, losses, maurer, rvml, virtual_points
from jaxml.baselines import gblmnn, itml, kpca, lfda, lmnn, mlkr, nca, rca, scml

KEY, Y = jax.random.key(0), np.arange(18) % 3
X = np.float32(np.sin(np.arange(54.0) ** 2).reshape(18, 3) + Y[:, None] * [2, 0, -1])
PAIRS = X, np.roll(X, 3, axis=0)[np.r_[0:9, 10:18, 9]], np.arange(18) < 9
V = np.eye(3, dtype=np.float32)[Y]
_TOPICS = np.float32(np.sin(np.arange(360.0) ** 2).reshape(120, 3))
MATCHES = _TOPICS, _TOPICS[:, ::-1] * np.float32([1, -2, 1])
WIDE = np.float32(np.sin(np.arange(720.0) ** 2).reshape(18, 40) * np.linspace(1, 2, 40))
SAVED = [
    "adapt_hubs",
    "adapt_two_sided",
    "blend",
    "gblmnn",
    "rvml_shifted",
    "rvml_sparse",
    "scml_local",
    "statistics_of_labels",
]
SMALL = {"SCML": {"num_bases": 4}, "LocalSCML": {"num_bases": 4}, "GBLMNN": {"num_trees": 2, "depth": 2}}
SMALL |= {"SCMLTriplets": {"num_bases": 4}, "Adapter": {"new_classes": 0, "linear": True}}


def cauchy(a, b, width):
    return 1 / (1 + jnp.sum((a[:, None] - b) ** 2, axis=-1) / width)


def scaled_pairs(z, codes, scale):
    return losses.all_pairs_loss(scale * z, codes)


def crowded():
    """Matches on which the correction for hubs won in 953e0a7."""
    random = np.random.default_rng(0)
    return np.float32(random.normal(size=(300, 16)) + random.normal(size=(2, 300, 16)) * np.repeat([0.2, 1.0], 8))


def estimator(name):
    mates, strangers, data = np.roll(X, 3, axis=0), np.roll(X, 1, axis=0), (X.astype(float), Y)
    if "Pair" in name:
        data = np.stack(PAIRS[:2], axis=1), PAIRS[2]
    elif name.endswith(("Triplets", "Quadruplets")):
        data = (np.stack([X, mates, strangers] if "Triplets" in name else [X, mates, X, strangers], axis=1),)
    return getattr(jaxml.sklearn, name)(random_state=0, **SMALL.get(name, {})).fit(*data)


def samples():
    linear, adam = rvml.fit(X, Y), optax.adam(0.1)
    own = functools.partial(cauchy, width=np.float32([3.0]))
    return {
        "rvml": linear,
        "rvml_shifted": rvml.fit(X.astype(float) + 1e3, Y, kernel=kernels.rbf),
        "rvml_own_kernel": rvml.fit(X, Y, kernel=own, features=linear.metric, lam=0.01),
        "rvml_transport": rvml.fit(X, Y, targets="transport", lam=0.01, optimizer=adam),
        "rvml_cross_validate": rvml.cross_validate(X, Y, key=KEY, folds=2),
        "rvml_search": rvml.search(X, Y, key=KEY, kernels=[kernels.laplacian], widths=[1.0]),
        "rvml_stream": rvml.fit_stream([(X, Y)], num_classes=3, lam=0.01),
        "maurer": maurer.fit(X, Y, key=KEY),
        "maurer_pairs": maurer.fit_pairs(*PAIRS, key=KEY, kernel=kernels.rbf, rank=2),
        "maurer_convex": maurer.solve_convex(*PAIRS),
        "maurer_stream": maurer.fit_stream([(X, Y)] * 5, key=KEY),
        "maurer_stream_anchors": maurer.fit_stream([(X, Y)] * 5, key=KEY, kernel=kernels.rbf, anchors=5),
        "maurer_stream_adam": maurer.fit_stream([(X, Y)] * 5, key=KEY, optimizer=adam),
        "lmnn": lmnn.fit(X, Y, key=KEY),
        "nca": nca.fit(X, Y, key=KEY),
        "kpca": kpca.fit(X, rank=2),
        "scml": scml.fit(X, Y, key=KEY, num_bases=4),
        "scml_local": scml.fit_local(X, Y, key=KEY, num_bases=4),
        "gblmnn": gblmnn.fit(X, Y, key=KEY, num_trees=2, depth=2),
        "statistics": rvml.Statistics.of(X, V),
        "state": rvml.step(rvml.init(3, 3, adam), (X, V), adam, lam=0.1)[0],
        "spectrum": linear.metric.spectrum(),
        "transport": virtual_points.transport(X, Y),
        "get_metric": estimator("RVML").get_metric(),
        "adapt": adapt.fit(X, Y, key=KEY, new_classes=0),
        "adapt_pairs": adapt.fit_pairs(X, X[:, ::-1] + X, key=KEY),
        "adapt_two_sided": adapt.fit_pairs(*MATCHES, key=KEY, sides="both", linear=True),
        "adapt_queries": adapt.fit_pairs(*MATCHES, key=KEY, sides="queries"),
        "adapt_hubs": adapt.fit_pairs(*crowded(), key=KEY, relevant=np.arange(300), sides="both"),
        "maurer_search": maurer.search(X, Y, key=KEY, kernels=[kernels.rbf], margins=[1.0], lams=[0.01], rank=2),
        "maurer_stream_from_fit": maurer.fit(X, Y, key=KEY, kernel=kernels.rbf, rank=2),
        "minimize": learn.minimize(scaled_pairs, learn.space(X, Y), params=1.0),
        "mlkr": mlkr.fit(X, X[:, 0], key=KEY),
        "lfda": lfda.fit(X, Y),
        "rca": rca.fit(X, Y),
        "itml": itml.fit(X, Y, key=KEY),
        "blend": linear.metric.normalized().blend(rvml.fit(X, Y, kernel=kernels.rbf).metric, 0.25),
        "statistics_of_labels": rvml.Statistics.of(X, y=np.array(list("abc"))[Y]),
        "rvml_sparse": rvml.fit(scipy.sparse.csr_array(X), Y, lam=0.01, solver="cg"),
        "rvml_propagated": rvml.fit(X, np.where(np.arange(18) < 6, Y, -1), targets="propagate", unlabeled=-1),
        "rvml_regression": rvml.fit(X, targets=X[:, 0] + 5, kernel=kernels.rbf),
        "statistics_wide": rvml.Statistics.of(WIDE, y=Y),
        "sklearn_frame": jaxml.sklearn.RVML(lam=0.1).fit(pd.DataFrame(X, columns=list("abc")), Y),
        "sklearn_sparse": jaxml.sklearn.RVML(lam=0.1, solver="cg").fit(scipy.sparse.csr_array(X), Y),
        "sklearn_partial_fit": jaxml.sklearn.RVML(lam=0.1).partial_fit(X, Y),
    } | {f"sklearn_{name}": estimator(name) for name in jaxml.sklearn.__all__}


def use(name, sample):
    """Numbers from putting the object to work, as its owner would."""
    adam, x = optax.adam(0.1), X + 1e3 * (name == "rvml_shifted")
    if name.startswith("maurer_stream"):
        resumed = maurer.fit_stream([(X, Y)] * 2, state=sample.state, optimizer=adam if "adam" in name else None)
        # At an optimum the gradient is rounding noise, so the steps from there differ between versions of JAX.
        moved = [] if name.endswith("from_fit") else resumed.metric.distance(X[0], X[1:4])
        return [*moved, resumed.steps, *sample.metric.distance(X[0], X[1:4])]
    if name.startswith("sklearn"):
        return [*sample.pair_distance(np.stack([X[:3], X[4:7]], axis=1)), sample.result_.objective]
    if name in ("adapt_two_sided", "adapt_queries", "adapt_hubs"):
        queries, documents = (side[:3] for side in (crowded() if name == "adapt_hubs" else MATCHES))
        table = sample.metric.pairwise(queries, documents)
        return [*table.ravel(), *sample.document_metric(documents[0]), sample.metric.threshold, sample.after]
    if name == "maurer":
        return [maurer.risk_bound(sample, X, Y).value, maurer.certify(sample, X, Y).objective, *sample.margin]
    if hasattr(sample, "metric"):
        return [*sample.metric.distance(x[0], x[1:4]), sample.objective, sample.converged]
    uses = {
        "statistics": lambda: sample.update(X[:5], V[:5]).fit(0.1).metric.distance(X[0], X[1:4]),
        "statistics_wide": lambda: sample.update(WIDE[:5], y=Y[:5]).fit(0.1).metric.distance(WIDE[0], WIDE[1:4]),
        "state": lambda: rvml.step(sample, (X, V), adam, lam=0.1)[0].weights.ravel(),
        "spectrum": lambda: sample.singular_values[:2],
        "transport": lambda: sample.points.ravel(),
        "get_metric": lambda: [sample(X[0], X[1])],
        "blend": lambda: [*sample.distance(X[0], X[1:4]), sample.threshold],
        "statistics_of_labels": lambda: sample.update(X[:2], y=["c", "d"]).fit(0.1).metric.distance(X[0], X[1:4]),
    }
    return uses[name]()


if __name__ == "__main__":
    from tests.released import samples as importable  # So that the pickles do not name __main__.

    warnings.simplefilter("ignore")
    folder, expected = Path(sys.argv[1]), {}
    for name, sample in importable.samples().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample))
        if name in SAVED:
            jaxml.save(folder / f"{name}.safetensors", getattr(sample, "metric", sample))
        expected[name] = [float(f"{float(value):.7g}") for value in use(name, sample)]
    (folder / "expected.json").write_text(json.dumps(expected).replace("], ", "],\n ") + "\n")
