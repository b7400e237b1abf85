"""Which documents go with each query, in any of the forms that search data comes in."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxml._inputs import arrays
from jaxml._runtime.types import AnyArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def wrong_shape(name: str, found: tuple[int, ...], shape: tuple[int, int]) -> ValueError:
    return ValueError(
        f"{name} must hold a document's number or a list of them for each of {shape[0]} queries, or grades in a "
        f"matrix of shape {shape} or a dictionary {{query: {{document: grade}}}}; got shape {found}."
    )


def lists_documents(table: AnyArray, shape: tuple[int, int]) -> bool:
    """Whether an array holds the numbers of each query's documents, as a search returns them, and not grades."""
    return table.dtype.kind in "iu" and table.ndim <= 2 and len(table) == shape[0] and table.shape != shape


def _row_numbers(values: list[object], limit: int, name: str, what: str) -> np.ndarray:
    for value in values:
        if isinstance(value, bool | np.bool_) or not isinstance(value, int | np.integer) or not 0 <= value < limit:
            raise ValueError(f"{name} must name each {what} by its row number, from 0 to {limit - 1}; got {value!r}.")
    return np.array(values, int)


def _require_plain_order(given: object, name: str, shape: tuple[int, int]) -> None:
    """Rows go by position. A pandas index that holds the same row numbers in another order may be meant instead."""
    for labels, size in zip(getattr(given, "axes", ()), shape, strict=False):
        if labels.nlevels > 1:
            raise ValueError(f"{name} has a pandas MultiIndex. Pass a dictionary {{query: {{document: grade}}}}.")
        numbers = np.asarray(labels)
        if numbers.dtype.kind not in "iu" or np.array_equal(numbers, np.arange(len(numbers))):
            continue
        if numbers.min() >= 0 and numbers.max() < size:
            raise ValueError(
                f"{name} goes by position, but its pandas index holds row numbers in another order. If those number "
                "the queries, pass a dictionary, such as a Series's to_dict(). Otherwise pass to_numpy()."
            )


def _is_listed(given: object, documents: int) -> bool:
    """Lists that all have an entry for every document are the rows of a matrix."""
    is_column = getattr(given, "dtype", None) == np.dtype(object) and len(arrays.shape(given)) == 1
    if not (isinstance(given, Iterable) and (isinstance(given, list | tuple) or is_column)):
        return False
    rows = [None if isinstance(row, Mapping | set | frozenset) else arrays.shape(row) for row in given]
    return set(rows) not in ({()}, {(documents,)})


def _graded(row: object, name: str) -> Mapping[object, object]:
    """One query's documents, each with its grade."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, set | frozenset):
        return dict.fromkeys(row, 1)
    listed = np.asarray(row)
    if math.prod(listed.shape[1:]) > 1 or getattr(getattr(row, "index", None), "name", None) is not None:
        raise ValueError(
            f"{name} gives a query pairs of numbers, where a list of documents is expected. "
            "If they are documents with their grades, pass dict(pairs) for each query."
        )
    return dict.fromkeys(listed.ravel().tolist(), 1)


def _of_lists(by_query: Mapping[object, object], name: str, shape: tuple[int, int]) -> "csr_array":
    from scipy import sparse

    graded = [_graded(row, name) for row in by_query.values()]
    queries = np.repeat(_row_numbers(list(by_query), shape[0], name, "query"), list(map(len, graded)))
    documents = _row_numbers([number for row in graded for number in row], shape[1], name, "document")
    values = np.array([grade for row in graded for grade in row.values()], float)
    return sparse.csr_array((values, (queries, documents)), shape)


def _of_rows(rows: list[object], name: str, shape: tuple[int, int]) -> "csr_array":
    """From a list of documents for each query."""
    arrays.same_length(range(shape[0]), "the queries", rows, name)
    table = _of_lists(dict(enumerate(rows)), name, shape)
    widths = {len(row) if isinstance(row, list | tuple | np.ndarray) and np.ndim(row) else 0 for row in rows}
    # Rows of one length that only repeat a few small numbers are grades, for another number of documents.
    if len(widths) == 1 and table.nnz and (width := widths.pop()) > 2 * (table.indices.max() + 1):
        raise wrong_shape(name, (len(rows), width), shape)
    return table


def grades(given: object, name: str, shape: tuple[int, int]) -> "csr_array":
    """A sparse matrix of positive grades, queries by documents. A document that is only listed has grade 1."""
    from scipy import sparse

    _require_plain_order(given, name, shape)
    if isinstance(given, Mapping) and not sparse.issparse(given):
        table = _of_lists(given, name, shape)
    elif _is_listed(given, shape[1]):
        table = _of_rows(list(given), name, shape)  # type: ignore[call-overload]
    else:
        matrix = sparse.csr_array(given) if sparse.issparse(given) else np.asarray(arrays.numbers(given, name))
        if isinstance(matrix, np.ndarray) and lists_documents(matrix, shape):
            return _of_rows(matrix.tolist(), name, shape)
        if matrix.shape != shape:
            raise wrong_shape(name, matrix.shape, shape)
        table = sparse.csr_array(matrix.astype(float))
    table.sum_duplicates()
    if (bad := ~((table.data >= 0) & (table.data < np.inf))).any():
        raise ValueError(f"{name} has a grade that is negative or not finite, {table.data[bad][0]}. Use 0 for none.")
    table.eliminate_zeros()
    return table
