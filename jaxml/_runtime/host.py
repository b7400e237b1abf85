"""Arithmetic in NumPy, for the learners and checks that work on the host."""

import numpy as np
import scipy.linalg


def nonzero(x: np.ndarray) -> np.ndarray:
    """`x` as a divisor: 1 where it is 0."""
    return np.where(x == 0, 1, x)


def typical_row(x: np.ndarray) -> np.ndarray:
    """The median of three rows: among the data like a mean, and not moved by a wild value."""
    return np.sort(x[[len(x) * sixth // 6 for sixth in (1, 3, 5)]], axis=0)[1]


def unit_rows(x: np.ndarray) -> np.ndarray:
    """Rows of Euclidean norm 1. A blank row stays blank."""
    x = x / nonzero(np.abs(x).max(axis=1, keepdims=True))  # Keeps the squares in range.
    return x / nonzero(np.linalg.norm(x, axis=1, keepdims=True))


def segment_sum(values: np.ndarray, segments: np.ndarray, count: int) -> np.ndarray:
    """The sum of the rows in each of `count` segments."""
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, segments, values)
    return sums


def principal_axes(rows: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenvalues and vectors of `rows.T @ rows`, by the smaller Gram matrix. There may be fewer."""
    wide = rows.shape[1] > len(rows)
    gram = rows @ rows.T if wide else rows.T @ rows
    few = 0 < rank < len(gram) // 16  # Finding only those then takes less time than finding all.
    found = scipy.linalg.eigh(gram, subset_by_index=(len(gram) - rank, len(gram) - 1)) if few else np.linalg.eigh(gram)
    values, vectors = (each[..., ::-1][..., :rank] for each in found)
    vectors = vectors * np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(axis=0)[None], axis=0))
    if wide:
        vectors = rows.T @ (vectors / np.sqrt(np.maximum(values, 1e-5 * nonzero(values[0]))))
    return np.maximum(values, 0), vectors


def narrowed(operator: np.ndarray) -> np.ndarray:
    """An operator that gives the same distances, with no more columns than rows."""
    return np.transpose(np.linalg.qr(operator.T, "r")) if operator.shape[1] > len(operator) else operator
