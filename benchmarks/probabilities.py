"""RVML's probabilities beside those of scikit-learn's SVC, with the same RBF kernel on at most 1000 training rows."""

import time
import warnings

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import log_loss
from sklearn.svm import SVC

from benchmarks import harness
from jaxml import datasets, evaluate, kernels, rvml

SETS = ("mnist", "banking77", "cifar40_dino", "isolet", "letter", "splice", "svmguide1", "amazon")
# No choice was made on these.
FURTHER = {"digits": load_digits, "breast cancer": load_breast_cancer}
ROWS = 1000


def load(name):
    data = dict(zip("xy", FURTHER[name](return_X_y=True), strict=True)) if name in FURTHER else datasets.load(name)
    x, y, x_test, y_test = harness.split(data)
    chosen = np.random.default_rng(0).permutation(len(x))[:ROWS]
    x, x_test = (np.float32(rows).reshape(len(rows), -1) for rows in (x[chosen], x_test))
    return x, y[chosen], x_test, y_test


def timed(function):
    """The result, and the seconds of the first call and of the fastest of three more."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - started)
    return result, [seconds[0], min(seconds[1:])]


def scores(probabilities, predicted, classes, y):
    probabilities = np.asarray(probabilities, float)
    loss = log_loss(y, probabilities / probabilities.sum(axis=1, keepdims=True), labels=classes)
    return {
        "accuracy": 100 * np.mean(predicted == y),
        "confidence": 100 * probabilities.max(axis=1).mean(),
        "loss": loss,
    }


def measure(name):
    x, y, x_test, y_test = load(name)
    jax.clear_caches()
    fit, fitting = timed(lambda: rvml.fit(x, y, kernel=kernels.rbf))
    classifier, calibrating = timed(lambda: rvml.classifier(fit, x, y))
    *scaling, columns = fit.metric.features.stages  # The peer gets the same scaled rows and the same width.
    rows, rows_test = x, x_test
    for stage in scaling:
        rows, rows_test = stage(rows), stage(rows_test)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        peer = SVC(C=10, gamma=float(columns.kernel.parameters["gamma"]), probability=True, random_state=0).fit(rows, y)
        theirs = scores(peer.predict_proba(rows_test), peer.predict(rows_test), peer.classes_, y_test)
    return {
        "nearest": 100 * evaluate.knn_accuracy(fit.metric(x), y, fit.metric(x_test), y_test),
        "ours": scores(classifier.probabilities(x_test), classifier.predict(x_test), classifier.classes, y_test),
        "peer": theirs,
        "seconds": {"fit": fitting, "classifier": calibrating},
    }


def main():
    options = harness.parser(__doc__).parse_args()
    results, rows = harness.Results("probabilities", options), []
    for name in ["breast cancer"] if options.quick else [*SETS, *FURTHER]:
        found = results.measure(name, measure, name)
        ours, peer, (fitting, calibrating) = found["ours"], found["peer"], found["seconds"].values()
        percents = (
            f"{each:.1f}" for each in (found["nearest"], ours["accuracy"], ours["confidence"], peer["accuracy"])
        )
        ratios = " / ".join(f"{added / taken:.2f}" for added, taken in zip(calibrating, fitting, strict=True))
        rows.append([name, *percents, f"{ours['loss']:.3f}", f"{peer['loss']:.3f}", ratios])
    header = ["Set", "1-NN", "Accuracy", "Confidence", "SVC's accuracy", "Log-loss", "SVC's", "Time, first / warm"]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
