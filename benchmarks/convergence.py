"""Whether Maurer's `converged` is true: default fits of untidy problems, beside their certified optima."""

import time
import warnings

import jax
import numpy as np
from tqdm.auto import tqdm

from benchmarks import harness
from jaxml import kernels, maurer

ALLOWED = 0.05


def problem(seed):
    """The data of `maurer.fit` or `fit_pairs`, and its settings."""
    random = np.random.default_rng(seed)
    listed, batched = seed % 2 == 1, seed % 4 >= 2
    with_kernel = seed % 16 < 2
    n = 600 if batched and not listed else 60 if with_kernel else 150
    d, classes = random.choice([5, 12]), random.choice([2, 4, 12])
    shares = random.dirichlet(np.full(classes, random.choice([0.3, 30.0])))
    y = np.concatenate([np.repeat(np.arange(classes), 3), random.choice(classes, n - 3 * classes, p=shares)])
    x = random.normal(size=(classes, d))[y] + random.normal(size=(n, d)) * 10 ** random.uniform(-1, 0.5, d)
    x += random.choice([0, 3, 100]) * random.normal(size=(n, 1)) * random.normal(size=d)
    x[random.integers(n, size=random.choice([0, 0, 3]))] *= 30
    x = np.float32(x * 10 ** random.uniform(-3, 3, d) ** random.integers(2))
    options = {"lam": 10 ** random.uniform(-6, -1.5), "margin": random.choice([0.2, 0.5, 1.0, 1.0, 2.0])}
    if with_kernel:  # The default rank is then full, as it is for the linear problems.
        options["kernel"] = kernels.rbf
    if not listed:
        return (x, y), options
    left, right = random.integers(n, size=(2, 2000 if batched else 500))
    mates = [random.choice(np.flatnonzero(y == y[row])) for row in left]
    right = np.where(random.random(len(left)) < random.uniform(0, 0.5), mates, right)
    return (x[left], x[right], y[left] == y[right]), options


def measure(seed):
    data, options = problem(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        started = time.perf_counter()
        fit = (maurer.fit if len(data) == 2 else maurer.fit_pairs)(*data, key=jax.random.key(seed), **options)
        record = {
            "status": str(fit.status),
            "steps": int(fit.steps),
            "seconds": round(time.perf_counter() - started, 2),
        }
        # Any lower bound is valid, so a tighter one is sought only if a quick one leaves doubt.
        for effort in ({"max_steps": 1500}, {}) if fit.converged else ():
            certified = maurer.certify(fit, *data, tol=5e-3, **effort)
            record["excess"] = round(float(certified.gap / (certified.objective - certified.gap)), 4)
            if 0 <= record["excess"] <= ALLOWED:
                break
    return record


def main():
    options = harness.parser(__doc__).parse_args()
    results = harness.Results("convergence", options)
    seeds = tqdm(range(12 if options.quick else 120), leave=False, disable=None)
    records = [results.measure(str(seed), measure, seed) for seed in seeds]
    excess = [record["excess"] for record in records if record["status"] == "converged"]
    others = sorted(record["status"] for record in records if record["status"] != "converged")
    print(f"{len(excess)} of {len(records)} fits converged; the others: {', '.join(others) or 'none'}.")
    print(f"Above the certified lower bound: median {np.median(excess):.2%}, at most {max(excess):.2%}.")
    if max(excess) > ALLOWED:
        raise SystemExit(f"A converged fit is more than {ALLOWED:.0%} above its optimum.")


if __name__ == "__main__":
    main()
