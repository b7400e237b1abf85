"""How often a default float32 fit on wine has a derivative, and how far that is from the slope of refits."""

import functools
import itertools

import jax
import numpy as np
from sklearn.datasets import load_wine

from benchmarks import harness
from jaxml import kernels, losses, maurer
from jaxml.baselines import lmnn, nca

MARGINS = (0.3, 0.5, 0.7, 0.9, 1.2, 1.4)
# For each learner: its fit, the setting that is differentiated, that setting's values, and the refits' step in it.
JOBS = {
    "Maurer, linear": (maurer.fit, "margin", MARGINS, 0.1),
    "Maurer, RBF": (functools.partial(maurer.fit, kernel=kernels.rbf), "margin", MARGINS, 0.1),
    "LMNN": (lmnn.fit, "push", (0.2, 0.35, 0.5, 0.65), 0.1),
    "NCA": (nca.fit, "lam", (0.001, 0.002, 0.003, 0.004), 0.0003),
}


def halves(seed):
    """Training rows and labels, then validation rows and labels."""
    x, y = load_wine(return_X_y=True)
    x, y = np.float32((x - x.mean(axis=0)) / x.std(axis=0)), np.int32(y)
    return [each[rows] for rows in np.random.default_rng(seed).permutation(178).reshape(2, -1) for each in (x, y)]


def slopes(name, seeds):
    """For each value and seed: the derivative of a validation loss, and the slopes of tight refits below and above."""
    fit, setting, values, step = JOBS[name]

    def loss(value, x, y, x_valid, y_valid, **options):
        metric = fit(x, y, key=jax.random.key(0), num_classes=3, **{setting: value}, **options).metric
        return losses.all_pairs_loss(metric(x_valid), y_valid)

    gradient, refit = jax.jit(jax.grad(loss)), jax.jit(functools.partial(loss, tol=1e-6))
    records = []
    for data, value in itertools.product(map(halves, seeds), values):
        sides = np.diff([float(refit(value + shift, *data)) for shift in (-step, 0.0, step)]) / step
        records.append([float(gradient(value, *data)), *sides])
    return records


def summary(records):
    """Where the loss turns, the mean of the two slopes is near 0. So "too large" is judged by the steeper one."""
    found, *sides = np.array(records).T
    ratios, too_large = found / np.mean(sides, axis=0), abs(found) > 3 * np.abs(sides).max(axis=0)
    counts = np.isnan(found), abs(ratios - 1) <= 0.25, (ratios >= 0.5) & (ratios <= 2), ratios < 0, too_large
    return [len(found), *(int(each.sum()) for each in counts)]


def main():
    options = harness.parser(__doc__).parse_args()
    results, seeds = harness.Results("optimum_slopes", options), range(1 if options.quick else 5)
    rows = [[name, *summary(results.measure(name, slopes, name, seeds))] for name in JOBS]
    header = [
        "Learner",
        "Fits",
        "NaN",
        "Within 25%",
        "Within a factor of 2",
        "Wrong sign",
        "Over 3 times too large",
    ]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
