"""Holding out classes, rows and pairs, so that nothing held out is linked to what is trained on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.types import AnyArray
from jaxml._selection import copies
from jaxml._space import samples

FOLDS = 3
LEAST_CLASSES = 2 * FOLDS
_HELD_ROWS, _HELD_PER_CLASS = 1024, 32


def joined(*groupings: np.ndarray) -> np.ndarray:
    """Groups, numbered from 0, such that rows that share a value in any of the `groupings` share a group.

    A grouping has a value for each row, or is a matrix with several for each row.
    """
    from scipy.sparse import coo_array, csgraph

    n, values, size = len(groupings[0]), [], 0
    for grouping in groupings:
        found, codes = np.unique(grouping, return_inverse=True)
        values.append(size + codes.reshape(n, -1))
        size += len(found)
    table = np.hstack(values)
    links = coo_array((np.ones(table.size), (np.repeat(table[:, 0], table.shape[1]), table.ravel())), (size, size))
    return np.unique(csgraph.connected_components(links, directed=False)[1][table[:, 0]], return_inverse=True)[1]


def assign_folds(groups: np.ndarray, codes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Each row's fold, with every group in one. Dealing out the shuffled groups class by class stratifies them."""
    _, first, place = np.unique(groups, return_index=True, return_inverse=True)
    return (np.argsort(np.lexsort((random.random(len(first)), codes[first]))) % count)[place]


def by_class(codes: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """The shuffled rows of each class, with the classes in random order."""
    order = random.permutation(len(codes))
    classes = [order[places] for places in ClassIndex.of(codes[order]).members()]
    return [classes[index] for index in random.permutation(len(classes))]


def class_folds(
    codes: np.ndarray,
    kinds: set[str],
    most_rows: int,
    random: np.random.Generator,
    originals: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Rows to train on, and held-out rows by kind: of whole classes that are "new", and of the "known" rest.

    No row is trained on that shares one of the `originals`, or one of the user's `groups`, with a held-out row.
    Of several copies only the original is held out, or it would be found as its own classmate.
    """
    own = np.arange(len(codes))
    originals = own if originals is None else originals
    links = originals if groups is None else joined(originals, groups)
    classes = [rows for each in by_class(codes, random) if len(rows := each[originals[each] == each]) > 1]
    fold_of = None if groups is None else assign_folds(links, codes, FOLDS, random)
    for fold in range(FOLDS):
        new = classes[fold::FOLDS] if "new" in kinds else []
        trained = ~np.isin(codes, [codes[rows[0]] for rows in new])
        rest = [rows for rows in classes if len(rows) >= 4 and trained[rows[0]] and "known" in kinds]
        if fold_of is None:
            known = [np.roll(rows, fold * len(rows) // FOLDS)[: max(2, len(rows) // 4)] for rows in rest]
        else:
            # Groups may run across classes. Holding out rows from all of them would leave nothing to train on.
            usable = (fold_of == fold) | ~np.isin(links, links[trained])
            new = [rows[usable[rows]] for rows in new]
            known = [rows[fold_of[rows] == fold] for rows in rest if (fold_of[rows] != fold).any()]
        held = {}
        for kind, parts in (("new", new), ("known", known)):
            parts = [rows for rows in parts if len(rows) > 1]
            cap = max(_HELD_PER_CLASS, _HELD_ROWS // max(len(parts), 1))
            kept = np.searchsorted(np.cumsum([min(len(rows), cap) for rows in parts]), _HELD_ROWS, "right")
            if kind == "new":  # Classes that there is no room to hold out may be trained on.
                trained |= np.isin(codes, [codes[rows[0]] for rows in parts[kept if kept > 1 else 0 :]])
            if kept > 1:
                held[kind] = random.permutation(np.concatenate([rows[:cap] for rows in parts[:kept]]))
        for rows in held.values():
            trained &= ~np.isin(links, links[rows])
        sample = np.sort(random.permutation(np.flatnonzero(trained))[:most_rows])
        yield samples.with_pairs(sample, codes, trained), held


class PairFolds(NamedTuple):
    """Splits of some pairs, in which the two sides share no row."""

    folds: list[tuple[np.ndarray, np.ndarray]]
    """The pairs to train on, and those held out in random order."""
    clusters: np.ndarray
    """For each pair, a number that it shares with those whose errors go together."""


def pair_folds(members: np.ndarray, groups: np.ndarray | None, random: np.random.Generator) -> PairFolds:
    """Hold out together the pairs that are linked by a shared row, or by one of the user's `groups`.

    `members` has a row for each pair, with numbers that identify its query and its document. Where the links join
    most of the pairs, queries are held out instead, and the pairs that are linked to them are not trained on.
    """
    given = () if groups is None else (groups,)
    clusters = joined(*given, members)
    if np.bincount(clusters).max() > len(clusters) / FOLDS:
        clusters = joined(*given, members[:, 0])
    fold_of = (random.permutation(clusters.max() + 1) % FOLDS)[clusters]
    orders = [random.permutation(np.flatnonzero(fold_of == fold)) for fold in range(FOLDS)]

    def unlinked(held: np.ndarray) -> np.ndarray:
        return np.flatnonzero(~np.isin(members, members[held]).any(axis=1) & ~np.isin(clusters, clusters[held]))

    folds = [(unlinked(held), held) for held in orders]
    if min(len(trained) for trained, _ in folds) < len(members) / (2 * FOLDS):
        # The held-out queries reach nearly every document, so the documents are split too.
        fold_of_row = random.integers(FOLDS, size=members.max() + 1)
        fold_of_row[members[:, 0]] = fold_of
        orders = [held[fold_of_row[members[held, 1]] == fold] for fold, held in enumerate(orders)]
        folds = [(unlinked(held), held) for held in orders]
    return PairFolds(folds, clusters)


def pair_members(
    first: AnyArray, second: AnyArray, left: np.ndarray | slice = slice(None), right: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """For `pair_folds`: numbers for the rows `first[left]` and `second[right]`, which copies share, on either side."""
    near = np.concatenate([copies.originals(first), len(first) + copies.originals(second)])
    numbers = joined(near, np.concatenate([copies.hashes(first), copies.hashes(second)]))
    return np.column_stack([numbers[: len(first)][left], numbers[len(first) :][right]])
