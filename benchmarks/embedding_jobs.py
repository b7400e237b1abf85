"""`adapt` on search, matching, similarity and translation, with short vectors and with a map on one side or both."""

import functools
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, f1_score
from tqdm.auto import tqdm

from benchmarks import harness
from benchmarks.embeddings_table import KEY, known_and_new, scores, timed
from jaxml import adapt, datasets, evaluate


def sides_of(fit, *arguments, **options):
    """What embeds each side, and the record of the fit."""
    metric, record = timed(functools.partial(fit, key=KEY, **options), *arguments)
    return metric, metric.documents, record


def baseline(rows, rank):
    return np.float32 if rank is None else PCA(rank, random_state=0).fit(np.float32(rows)).transform


def search(data, k=10, **options):
    """nDCG at k, which at 1 is the share of queries whose match comes first."""
    train, test = ([data[f"{side}_{part}"] for side in ("query", "document")] for part in ("train", "test"))
    first, second, record = sides_of(adapt.fit_pairs, *train, **options)
    plain = baseline(np.concatenate(train), options.get("rank"))
    before, after = (
        evaluate.ranking_scores(a(test[0]), b(test[1]), k).ndcg_at_k for a, b in ((plain, plain), (first, second))
    )
    return record | {"before": 100 * before, "after": 100 * after}


def lengths(x, pairs, first=np.float32, second=np.float32):
    return np.linalg.norm(first(x[pairs[:, 0]]) - second(x[pairs[:, 1]]), axis=1)


def matching(data, **options):
    """Average precision, and the F1 of our threshold beside that of one tuned on the validation pairs."""
    x, train, valid, test = (data[name] for name in ("x", "pairs_train", "pairs_valid", "pairs_test"))
    *maps, record = sides_of(adapt.fit_pairs, x[train[:, 0]], x[train[:, 1]], scores=train[:, 2], **options)
    tuned = evaluate.calibrate_threshold(distances=lengths(x, valid, *maps), same=valid[:, 2], strategy="f_beta")
    before, after = (100 * average_precision_score(test[:, 2], -lengths(x, test, *each)) for each in ((), maps))
    ours, theirs = (
        f1_score(test[:, 2], same) for same in (maps[0].same(*x[test[:, :2].T]), lengths(x, test, *maps) < tuned)
    )
    return record | {"before": before, "after": after, "note": f"F1 {100 * ours:.1f}; tuned {100 * theirs:.1f}"}


def similarity(data):
    x, train = data["x"], data["pairs_train"]
    *maps, record = sides_of(adapt.fit_pairs, *x[train.T], scores=data["score_train"])
    before, after = (
        100 * spearmanr(-lengths(x, data["pairs_test"], *each), data["score_test"])[0] for each in ((), maps)
    )
    return record | {"before": before, "after": after}


def judged(data, **options):
    """nDCG@10. Each contiguous half of the queries trains for the other."""
    queries, documents, (asked, found, grade) = data["query"], data["document"], data["qrels"].T
    grades, totals = np.zeros((len(queries), len(documents))), np.zeros(2)
    grades[asked, found], choices, seconds = grade, [], 0
    for half in np.arange(len(queries)) // -(-len(queries) // 2) == np.c_[[0, 1]]:
        *maps, record = sides_of(adapt.fit_pairs, queries[~half], documents, relevant=grades[~half], **options)
        for index, (a, b) in enumerate([(np.float32, np.float32), maps]):
            totals[index] += (
                100
                * half.mean()
                * evaluate.ranking_scores(a(queries[half]), b(documents), relevant=grades[half]).ndcg_at_k
            )
        choices, seconds = [*choices, record["choice"]], seconds + record["seconds"] / 2
    return {"before": totals[0], "after": totals[1], "choice": "; ".join(choices), "seconds": seconds}


def labelled(data, rank):
    x, y, tests = known_and_new(data)
    metric, _, record = sides_of(adapt.fit, x, y, rank=rank)
    before, after = scores(baseline(x, rank), tests), scores(metric, tests)
    note = f"new classes {before['new']:.1f} to {after['new']:.1f}"
    return record | {"before": before["known"], "after": after["known"], "note": note}


JOBS = [
    ("medquad", search, {}),
    ("medquad", search, {"rank": 32}),
    ("medquad", search, {"sides": "queries"}),
    ("medquad", search, {"sides": "both"}),
    ("code_search", search, {"rank": 32}),
    ("translations", functools.partial(search, k=1), {"sides": "both"}),
    ("abt_buy", matching, {}),
    ("abt_buy", matching, {"sides": "both"}),
    ("stsb", similarity, {}),
    ("cranfield", judged, {}),
    ("cranfield", judged, {"sides": "queries"}),
    ("banking77", labelled, {"rank": 64}),
]


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--sets", nargs="+", help="only these data sets")
    arguments.add_argument("--own", type=Path, help="an .npz of your own, with the arrays of medquad or of abt_buy")
    options = arguments.parse_args()
    results, rows, load = harness.Results("embedding_jobs", options), [], datasets.load
    jobs = [job for job in (JOBS[1:2] if options.quick else JOBS) if not options.sets or job[0] in options.sets]
    if options.own:
        load = functools.partial(datasets.load, folder=options.own.parent)
        like = "abt_buy" if "pairs_train" in load(options.own.stem) else "medquad"
        jobs = [(options.own.stem, *job[1:]) for job in JOBS if job[0] == like]
    for name, job, settings in tqdm(jobs, leave=False, disable=None):
        shown = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        record = results.measure(f"{name}/{shown}", functools.partial(job, load(name), **settings))
        figures = (f"{record[key]:.1f}" for key in ("before", "after", "seconds"))
        rows.append([name, shown, *figures, record["choice"], record.get("note", "")])
    print(harness.table(["Set", "Arguments", "Input or PCA", "Adapted", "Seconds", "Choice", "Also"], rows))


if __name__ == "__main__":
    main()
