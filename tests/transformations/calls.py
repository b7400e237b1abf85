"""One tiny call of each public function.

A call names the inputs that it uses: the rows `x`, their labels `y`, and a real setting `s`. One that uses the constant
`Y` does not get traced labels. Whatever a call derives from `x` is derived row by row, so that it suits any sharding.
"""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxml
from jaxml import (
    Metric,
    adapt,
    distances,
    evaluate,
    kernels,
    landmarks,
    learn,
    losses,
    maurer,
    regularizers,
    rvml,
    sampling,
    virtual_points,
)
from jaxml.baselines import gblmnn, itml, kpca, lfda, lmnn, lsml, mlkr, mmc, nca, rca, scml, sdml
from tests.helpers import KEY

ROWS, COLUMNS, CLASSES = 24, 5, 3
Y = np.arange(ROWS, dtype=np.int32) % CLASSES
_random = np.random.default_rng(0)
PROBE, W = _random.normal(size=(2, 4, COLUMNS)), _random.normal(size=(COLUMNS, 3)) / 2
NEIGHBORS = (np.arange(ROWS)[:, None] + CLASSES) % ROWS
SGD = optax.sgd(0.01)


def problem(seed):
    x = np.random.default_rng(seed).normal(size=(ROWS, COLUMNS)) / 2 + np.eye(COLUMNS)[Y] / 2
    return {"x": x, "y": Y, "s": np.asarray(0.3 + 0.1 * seed)}


def inputs(call, seed=0):
    return {name: value for name, value in problem(seed).items() if name in inspect.signature(CALLS[call]).parameters}


def summary(result):
    """The numbers to compare. An embedding is fixed only up to rotation, so a metric gives its distances."""
    if isinstance(result, learn.Space):
        return (result.coordinates() ** 2).sum(axis=1).max()
    if isinstance(result, rvml.Statistics):
        return summary(result.fit(0.1))
    if isinstance(result, jaxml.Fit):
        return result.objective, summary(result.metric)
    if isinstance(result, Metric | scml.LocalMetric):
        return result.distance(*PROBE)
    return result.value if isinstance(result, jaxml.Bound) else result


def near(x):
    return x + 0.3 * jnp.sin(5 * x[:, ::-1])


def far(x):
    return jnp.cos(3 * x[:, ::-1])


def targets(x):
    return jnp.sin(x[:, :2])


def pairs(x, y):
    return x, jnp.where(y[:, None] == 0, near(x), far(x)), y == 0


def linear(s):
    return Metric.linear(W + s)


def local(s):
    return scml.LocalMetric(linear(s), Metric.linear(W), W[:3], W[0])


def own_state(s):
    """Under `shard_map` it differs from device to device, so that their gradients are not summed."""
    return dataclasses.replace(rvml.init(COLUMNS, 2, SGD), weights=W[:, :2] + s)


def statistics(x, **options):
    return rvml.Statistics.of(x, targets(x), **options)


def classified(x, y, s):
    return rvml.classifier(rvml.fit(x, y, lam=s, kernel=kernels.rbf, **labelled({})), x, y)


def classifier():
    return rvml.Classifier(Metric.linear(W), np.array(2.0), np.arange(3.0) / 9, (4, 5, 6), "<i4")


def roc_summary(curve):
    """Under `jit` the curve is padded, which changes neither its area nor its largest finite threshold."""
    false_accepts, true_accepts, thresholds = curve
    return jnp.trapezoid(true_accepts, false_accepts), jnp.where(jnp.isfinite(thresholds), thresholds, 0).max()


def steps(options):
    return {"key": KEY, "tol": 0, "max_steps": 3} | options


def labelled(options):
    return {"num_classes": CLASSES} | options


@functools.cache
def fitted(module):
    x = problem(0)["x"]
    return rvml.fit(x, Y, lam=0.1) if module is rvml else maurer.fit(x, Y, rank=2, **steps({}))


PURE = {
    "distances.squared_euclidean": lambda x: distances.squared_euclidean(x, near(x)),
    "distances.euclidean": lambda x: distances.euclidean(x, x),
    "distances.manhattan": lambda x: distances.manhattan(x, near(x)),
    "kernels.linear": lambda x: kernels.linear(x, x),
    "kernels.polynomial": lambda x, s: kernels.polynomial(x, x, coef0=s),
    "kernels.rbf": lambda x: kernels.rbf(x, x),
    "kernels.rbf-columns": lambda x, s: kernels.rbf(x, PROBE[0], s * np.arange(COLUMNS)),
    "kernels.laplacian": lambda x: kernels.laplacian(x, near(x)),
    "kernels.normalized_rbf": lambda x, s: kernels.normalized_rbf(x, x, s),
    "kernels.hellinger_rbf": lambda x, s: kernels.hellinger_rbf(x**2, x**2, s),
    "losses.hinge": lambda x, s: losses.hinge(x, s),
    "losses.smooth_hinge": lambda x, s: losses.smooth_hinge(x, s),
    "losses.squared": lambda x, s: losses.squared(x, s),
    "losses.pair_loss": lambda x, y, s: losses.pair_loss((x**2).sum(axis=1), y == 0, jnp.stack([s, 2 * s])),
    "losses.all_pairs_loss": lambda x, y, s, **o: losses.all_pairs_loss(x, y, s, **o),
    "losses.triplet_loss": lambda x, s: losses.triplet_loss(x, far(x), near(x), s),
    "losses.in_batch_softmax_loss": lambda x, s: losses.in_batch_softmax_loss(x, near(x), s),
    "losses.supervised_contrastive_loss": lambda x, y, s, **o: losses.supervised_contrastive_loss(x, y, s, **o),
    "losses.batch_triplet_loss": lambda x, y, s, **o: losses.batch_triplet_loss(x, y, margin=s, mining="semihard", **o),
    "losses.batch_triplet_loss-hard": lambda x, y, s, **o: losses.batch_triplet_loss(
        x, y, margin=s, mining="hard", **o
    ),
    "losses.multi_similarity_loss": lambda x, y, s, **o: losses.multi_similarity_loss(
        x, y, base=s, memory=(far(x), y), **o
    ),
    "losses.circle_loss": lambda x, y, s, **o: losses.circle_loss(x, y, margin=s, **o),
    "losses.proxy_anchor_loss": lambda x, y, s, **o: losses.proxy_anchor_loss(x, y, W.T + s, **o),
    "losses.angular_margin_loss": lambda x, y, s, **o: losses.angular_margin_loss(x, y, W.T, margin=50 * s, **o),
    "losses.prototype_loss": lambda x, y, s, **o: losses.prototype_loss(x, y, near(x), y, temperature=s, **o),
    "regularizers.gram_norm": lambda x: regularizers.gram_norm(x),
    "regularizers.squared_gram_norm": lambda x: regularizers.squared_gram_norm(x),
    "regularizers.trace": lambda x: regularizers.trace(x),
    "baselines.lmnn.objective": lambda x, y, s: lmnn.objective(x, y, NEIGHBORS, s),
    "baselines.nca.objective": lambda x, y: nca.objective(x, y),
}
SCORES = {
    "evaluate.knn_search": lambda x: evaluate.knn_search(x, near(x), k=2),
    "evaluate.knn_predict": lambda x: evaluate.knn_predict(x, Y, far(x)),
    "evaluate.knn_accuracy": lambda x, y: evaluate.knn_accuracy(x, y),
    "evaluate.knn_accuracy-masks": lambda x, y: evaluate.knn_accuracy(
        x, y, x, y, train_mask=x[:, 3] > 0, test_mask=x[:, 3] < 0
    ),
    "evaluate.one_shot_error": lambda x: evaluate.one_shot_error(x, Y, key=KEY, trials=4),
    "evaluate.few_shot_accuracy": lambda x: evaluate.few_shot_accuracy(x, Y, key=KEY, ways=2, queries=2, episodes=4),
    "evaluate.pair_auc": lambda x, y: evaluate.pair_auc(x, y),
    "evaluate.pair_risk": lambda x, y: evaluate.pair_risk(x, y),
    "evaluate.roc_curve": lambda x: roc_summary(evaluate.roc_curve(x, Y)),
    "evaluate.equal_error_rate": lambda x: evaluate.equal_error_rate(x, Y),
    "evaluate.calibrate_threshold": lambda x: evaluate.calibrate_threshold(x, Y),
    "evaluate.retrieval_scores": lambda x: evaluate.retrieval_scores(x, Y, k=2),
    "evaluate.ranking_scores": lambda x: evaluate.ranking_scores(x, x + far(x), k=2),
}
METRICS = {
    "Metric.__call__": lambda x, s: linear(s)(x),
    "Metric.distance": lambda x, s: linear(s).distance(x, near(x)),
    "Metric.pairwise": lambda x, s: linear(s).pairwise(x, far(x)),
    "Metric.kernel": lambda x, s: linear(s).kernel(x, x),
    "Metric.same": lambda x, s: linear(s).same(x, near(x)),
    "Metric.normalized": lambda x, s: linear(s).normalized()(x),
    "Metric.blend": lambda x, s: linear(s).blend(Metric.linear(W), s)(x),
    "Metric.truncate": lambda x, s: linear(s).truncate(2).distance(x, near(x)),
    "Metric.linear": lambda s: linear(s),
    "Metric.matrix": lambda s: linear(s).matrix(),
    "Metric.affine": lambda s: linear(s).affine(),
    "Metric.spectrum": lambda s: (linear(s).spectrum().trace_norm, Metric.linear(W.T + s).spectrum().singular_values),
    "Metric.with_threshold": lambda s: Metric.linear(W).with_threshold(s).threshold,
    "baselines.scml.LocalMetric.weights": lambda x, s: local(s).weights(x),
    "baselines.scml.LocalMetric.distance": lambda x, s: local(s).distance(x, near(x)),
    "baselines.scml.LocalMetric.pairwise": lambda x, s: local(s).pairwise(x, far(x)),
}
PARTS = {
    "landmarks.select": lambda x: landmarks.select(x, count=3),
    "sampling.balanced_batch": lambda y: sampling.balanced_batch(KEY, y, classes=2),
    "sampling.episode": lambda y: sampling.episode(KEY, y, ways=2, queries=2),
    "virtual_points.classes": lambda y: virtual_points.classes(y, num_classes=CLASSES),
    "virtual_points.propagate": lambda x, y, s, **o: virtual_points.propagate(
        x, jnp.where(x[:, 0] > 0.3, -1, y), neighbors=6, spread=s, **labelled(o)
    ),
    "virtual_points.transport": lambda x, y, s, **o: (
        virtual_points.transport(x, y, landmarks=PROBE[0], epsilon=s, rounds=2, tol=1e-11, **labelled(o)).points
    ),
    "learn.space": lambda x, y, **o: learn.space(x, y, **labelled(o)),
    "learn.Space.coordinates": lambda x: learn.space(x).coordinates(),
    "learn.Space.coordinates-new": lambda x: learn.space(x, kernel=kernels.rbf).coordinates(PROBE[0]),
    "learn.Space.metric": lambda x, s: learn.space(x).metric(W + s),
    "learn.Space.fit": lambda x, s: learn.space(x, Y).fit(W + s, s),
    "learn.Space.coordinates_at": lambda x: learn.space(x).coordinates_at(np.arange(3)),
    "learn.Space.embed": lambda x, s: learn.space(x).embed(W + s, np.arange(3)),
    "learn.Space.pad": lambda x: (space := learn.space(x)).pad(space.coordinates())[:ROWS],
    "learn.Space.sample": lambda x: (space := learn.space(x)).coordinates_at(space.sample(5)),
    "learn.Preconditioner.__call__": lambda s: learn.Preconditioner(np.eye(COLUMNS, 2), s * np.ones(2), s)(W),
    "rvml.fit_stream": lambda x, s, **o: rvml.fit_stream([(x, targets(x)), (far(x), targets(x))], lam=s, **o),
    "rvml.solve": lambda x, s: rvml.solve(x, targets(x), s),
    "rvml.objective": lambda x, s: rvml.objective(W[:, :2], (x, targets(x)), lam=s),
    "rvml.step": lambda x, s: rvml.step(own_state(s), (x, targets(x)), SGD, lam=s)[0].weights,
    "rvml.Statistics.of": lambda x, **o: statistics(x, **o),
    "rvml.Statistics.update": lambda x, **o: statistics(PROBE[0]).update(x, targets(x), **o),
    "rvml.Statistics.merge": lambda x: statistics(x).merge(statistics(far(x))),
    "rvml.Statistics.fit": lambda x, s: statistics(x).fit(s),
    "rvml.leave_one_out": lambda x, y, s: rvml.leave_one_out(rvml.fit(x, y, lam=s, **labelled({})), x, y),
    "rvml.classifier": lambda x, y, s: classified(x, y, s).probabilities(PROBE[0]),
    "rvml.Classifier.probabilities": lambda x: classifier().probabilities(x),
    "rvml.Classifier.predict": lambda x: classifier().predict(x),
    "maurer.init": lambda y: maurer.init(jax.random.fold_in(KEY, y.sum()), COLUMNS, 2, SGD).weights,
    "maurer.objective": lambda x, y, s: maurer.objective(W, (x, y), lam=s),
    "maurer.step": lambda x, y, s: maurer.step(own_state(s), (x, y), SGD, lam=s)[0].weights,
}
FITS = {
    "learn.minimize": lambda x, y, s, **o: learn.minimize(
        losses.all_pairs_loss, learn.space(x, y, num_classes=CLASSES), rank=2, lam=s, **steps(o)
    ),
    "rvml.fit": lambda x, y, s, **o: rvml.fit(x, y, lam=s, **labelled(o)),
    "rvml.fit-kernel": lambda x, y, s, **o: rvml.fit(x, y, lam=s, **labelled({"kernel": kernels.rbf} | o)),
    "maurer.fit": lambda x, y, s, **o: maurer.fit(x, y, rank=2, lam=s, **labelled(steps(o))),
    "maurer.fit_pairs": lambda x, y, s, **o: maurer.fit_pairs(*pairs(x, y), rank=2, lam=s, **steps(o)),
    "baselines.lmnn.fit": lambda x, y, **o: lmnn.fit(x, y, rank=2, k=1, **labelled(steps(o))),
    "baselines.nca.fit": lambda x, y, **o: nca.fit(x, y, rank=2, **labelled(steps(o))),
    "baselines.mlkr.fit": lambda x, **o: mlkr.fit(x, targets(x), rank=2, **steps(o)),
    "baselines.kpca.fit": lambda x, **o: kpca.fit(x, rank=2, **o),
    "baselines.lfda.fit": lambda x, y, **o: lfda.fit(x, y, rank=2, k=2, **labelled(o)),
    "baselines.rca.fit": lambda x, y, **o: rca.fit(x, y, **labelled(o)),
}
ON_THE_HOST = {
    "rvml.cross_validate": lambda x: rvml.cross_validate(x, Y, key=KEY, lams=[0.1, 1.0], folds=2),
    "rvml.search": lambda x: rvml.search(x, Y, key=KEY, kernels=[None]),
    "rvml.consistency_bound": lambda x: rvml.consistency_bound(fitted(rvml), x, Y),
    "rvml.pair_bound": lambda x: rvml.pair_bound(fitted(rvml), x, Y),
    "maurer.search": lambda x: maurer.search(x, Y, key=KEY, kernels=[None], margins=[1.0], lams=[0.1], rank=2),
    "maurer.fit_stream": lambda x: maurer.fit_stream([(x, Y)], key=KEY, num_examples=ROWS, rank=2),
    "maurer.solve_convex": lambda x: maurer.solve_convex(*pairs(x, Y)),
    "maurer.certify": lambda x: maurer.certify(fitted(maurer), x, Y).gap,
    "maurer.risk_bound": lambda x: maurer.risk_bound(fitted(maurer), x, Y),
    "baselines.rca.fit_pairs": lambda x: rca.fit_pairs(*pairs(x, Y)),
    "baselines.itml.fit": lambda x: itml.fit(x, Y, **steps({})),
    "baselines.itml.fit_pairs": lambda x: itml.fit_pairs(*pairs(x, Y), **steps({})),
    "baselines.mmc.fit": lambda x: mmc.fit(x, Y, **steps({})),
    "baselines.mmc.fit_pairs": lambda x: mmc.fit_pairs(*pairs(x, Y), **steps({})),
    "baselines.sdml.fit": lambda x: sdml.fit(x, Y, **steps({})),
    "baselines.sdml.fit_pairs": lambda x: sdml.fit_pairs(*pairs(x, Y), **steps({})),
    "baselines.lsml.fit": lambda x: lsml.fit(x, Y, **steps({})),
    "baselines.lsml.fit_quadruplets": lambda x: lsml.fit_quadruplets(x, far(x), x, -x, **steps({})),
    "baselines.scml.fit": lambda x: scml.fit(x, Y, num_bases=8, **steps({})),
    "baselines.scml.fit_triplets": lambda x: scml.fit_triplets(x, near(x), far(x), num_bases=8, **steps({})),
    "baselines.scml.fit_local": lambda x: scml.fit_local(x, Y, num_bases=8, **steps({})),
    "baselines.gblmnn.fit": lambda x: gblmnn.fit(x, Y, num_trees=2, rank=2, k=1, **steps({})),
    "adapt.fit": lambda x: adapt.fit(x, Y, key=KEY, linear=True),
    "adapt.fit_pairs": lambda x: adapt.fit_pairs(x, near(x), key=KEY, linear=True),
    "adapt.fit_triplets": lambda x: adapt.fit_triplets(x, near(x), far(x), key=KEY, linear=True),
}
CALLS = PURE | SCORES | METRICS | PARTS | FITS | ON_THE_HOST
# Each of these runs the code of the call that it names, with other arithmetic or another door. It is traced and
# differentiated itself, and the costly transformations of that other call stand for its own.
SHARES_CODE_WITH = {
    "kernels.normalized_rbf": "kernels.rbf",
    "kernels.hellinger_rbf": "kernels.rbf",
    "regularizers.squared_gram_norm": "regularizers.gram_norm",
    "evaluate.knn_predict": "evaluate.knn_accuracy-masks",
    "evaluate.knn_accuracy": "evaluate.knn_accuracy-masks",
    "evaluate.roc_curve": "evaluate.calibrate_threshold",
    "evaluate.equal_error_rate": "evaluate.pair_auc",
    "Metric.same": "Metric.distance",
    "sampling.episode": "sampling.balanced_batch",
    "learn.Space.coordinates": "learn.space",
    "learn.Space.metric": "learn.Space.fit",
    "learn.Space.pad": "learn.space",
    "learn.Space.sample": "learn.Space.coordinates_at",
    "rvml.objective": "rvml.step",
    "rvml.Classifier.predict": "rvml.Classifier.probabilities",
    "rvml.Statistics.of": "rvml.Statistics.update",
    "rvml.Statistics.merge": "rvml.Statistics.update",
    "rvml.Statistics.fit": "rvml.Statistics.update",
    "maurer.objective": "maurer.step",
    "baselines.mlkr.fit": "baselines.nca.fit",
    "baselines.rca.fit": "baselines.lfda.fit",
    "rvml.consistency_bound": "rvml.pair_bound",
    "baselines.mmc.fit": "baselines.itml.fit",
    "baselines.sdml.fit": "baselines.itml.fit",
    "baselines.lsml.fit": "baselines.itml.fit",
    "baselines.mmc.fit_pairs": "baselines.itml.fit_pairs",
    "baselines.sdml.fit_pairs": "baselines.itml.fit_pairs",
    "baselines.lsml.fit_quadruplets": "baselines.itml.fit_pairs",
    "baselines.scml.fit": "baselines.scml.fit_local",
    "adapt.fit_triplets": "adapt.fit_pairs",
}
