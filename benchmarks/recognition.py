"""The recipe of the guide "Recognise, or reject", on identities that the metric never saw."""

import warnings

import jax
import numpy as np
from scipy import ndimage

from benchmarks import harness
from jaxml import adapt, datasets, evaluate

RATE, DRAWS = 0.05, 20


def banking77():
    data = datasets.load("banking77")
    return (np.concatenate([data[f"{name}_train"], data[f"{name}_test"]]) for name in "xy")


def omniglot():
    """Each drawing is centred on its ink, blurred, and cut to 21 × 21 pixels."""
    data = datasets.load("omniglot_subset")
    centred = [ndimage.shift(each, 52 - np.array(ndimage.center_of_mass(each)), order=0) for each in data["x"]]
    return ndimage.gaussian_filter(np.float32(centred), (0, 3, 3))[:, 2::5, 2::5].reshape(-1, 441), data["y"]


# The loader, the identities that train the metric, and those enrolled. The rest are strangers.
SETS = {"Banking77": (banking77, 27, 10), "Omniglot": (omniglot, 122, 20)}


def draw(z, y, enrolled, rows, random):
    """The shares of new strangers that are accepted, and of new rows of the enrolled that are recognised."""
    identities = random.permutation(np.unique(y))
    members = [random.permutation(np.flatnonzero(y == identity)) for identity in identities[:enrolled]]
    gallery = np.stack([z[each[:rows]].mean(axis=0) for each in members])
    known = [np.concatenate([each[rows + half :: 2] for each in members]) for half in (0, 1)]
    parts = np.split(identities[enrolled:], [3 * (len(identities) - enrolled) // 4])
    strangers = [np.flatnonzero(np.isin(y, part)) for part in parts]

    probes = np.concatenate([known[0], strangers[0]])
    nearest = evaluate.knn_search(gallery, z[probes])[0][:, 0]
    is_enrolled = np.isin(y[probes], identities[:enrolled])
    threshold = evaluate.calibrate_threshold(distances=nearest, same=is_enrolled, false_accept_rate=RATE)

    named = evaluate.knn_predict(gallery, identities[:enrolled], z, threshold=threshold, unknown=-1)
    return np.mean(named[strangers[1]] != -1), np.mean(named[known[1]] == y[known[1]])


def measure(name, draws):
    load, trained, enrolled = SETS[name]
    x, y = load()
    x, seen = np.float32(x), np.isin(y, np.random.default_rng(0).permutation(np.unique(y))[:trained])
    with warnings.catch_warnings(action="ignore"):
        fit = adapt.fit(x[seen], y[seen], key=jax.random.key(0), new_classes=1)
    found = {"choice": fit.choice}
    for space, z in (("input", x[~seen]), ("learned", np.asarray(fit.metric(x[~seen])))):
        for rows in (1, 3):
            shares = [draw(z, y[~seen], enrolled, rows, np.random.default_rng(seed)) for seed in range(draws)]
            found[f"{space} {rows}"] = [*np.mean(shares, axis=0), np.max(shares, axis=0)[0]]
    return found


def main():
    options = harness.parser(__doc__).parse_args()
    results, table = harness.Results("recognition", options), []
    for name in list(SETS)[: 1 if options.quick else None]:
        found = results.measure(name, measure, name, 2 if options.quick else DRAWS)
        for rows in (1, 3):
            cells = [[100 * share for share in found[f"{space} {rows}"]] for space in ("input", "learned")]
            table.append(
                [
                    name,
                    rows,
                    *(f"{each[0]:.1f} ({each[2]:.0f})" for each in cells),
                    *(f"{each[1]:.1f}" for each in cells),
                ]
            )
    header = ["Set", "Rows enrolled", "Strangers accepted, input", "Learned", "Recognised, input", "Learned"]
    print(harness.table(header, table))


if __name__ == "__main__":
    main()
