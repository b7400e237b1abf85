"""Choosing the rows on which a low-rank (Nyström) kernel rests."""

from typing import Any

import jax
import numpy as np
import scipy.linalg
from jax import Array

from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns
from jaxml._runtime.blocks import pad_rows, take_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import memory_limit, require_memory
from jaxml._runtime.progress import bar
from jaxml._space.examples import Examples

# What "auto" takes as λ for a method that has none.
NOMINAL_LAM = 1e-4
_CANDIDATES = 384
_PIVOTS = 128
# The residual's RMS entry must be within both multiples: of λ, and of the kernel's own deviation.
_RESIDUAL_PER_LAM = 6.0
_RESIDUAL_PER_DEVIATION = 1e-3
# Past this share of the rows, the exact solve costs less than the low-rank one.
_EXACT_SHARE = 0.4
_COPIES = 4


def exact_bytes(n: int, dtype: Any) -> float:
    """The Gram matrix, its factor, and the copies that LAPACK and XLA make of them."""
    return _COPIES * n * n * np.dtype(dtype).itemsize


def require_room(examples: Examples, anchors: Any) -> None:
    """Check `anchors`, and refuse an exact kernel fit that is too large before any work is done."""
    if examples.kernel is None and anchors is not None:
        raise ValueError("anchors= needs kernel=: a linear fit has no Gram matrix to approximate.")
    if isinstance(anchors, str):
        settings.choice(anchors, "anchors", ("auto",))
    if examples.kernel is not None and anchors is None:
        n = len(examples.x)
        way_out = 'Pass anchors=1000, or anchors="auto", for a low-rank kernel.'
        require_memory(exact_bytes(n, examples.x.dtype), f"An exact kernel fit on {n} rows", way_out)


def choose(
    examples: Examples, anchors: Any, key: Any, lam: Any, progress: bool | None, exact_ok: bool = True
) -> KernelColumns | None:
    """The kernel's columns at the anchors, or None where the exact kernel is to be used."""
    if anchors is None or examples.kernel is None:
        return None
    n = len(examples.x)
    if isinstance(anchors, str):
        key = settings.random_key(key, 'anchors="auto"')
        settings.not_traced('anchors="auto"', examples.x, examples.kernel, examples.scaler, key, lam)
        exact_ok = exact_ok and exact_bytes(n, examples.x.dtype) < memory_limit()
        most = int(_EXACT_SHARE * n) if exact_ok else n
        index = _pivots(examples, settings.host_generator(key), float(lam), most, progress)
        if exact_ok and len(index) >= most:
            return None
        rows = take_rows(examples.x, index)
    elif not hasattr(anchors, "__len__") or getattr(anchors, "ndim", 1) == 0:
        count = min(settings.count(anchors, "anchors"), n)
        edges = np.arange(count + 1) * n // count
        rows = take_rows(examples.x, _one_from_each(settings.random_key(key, "A count of anchors"), edges))
    else:
        rows = examples.admit(anchors, "anchors")
    _require_room_for(len(rows), rows.dtype)
    return columns_at(examples.kernel, examples.scaler, rows)


def _require_room_for(count: int, dtype: Any) -> None:
    require_memory(2 * exact_bytes(count, dtype), f"A kernel on {count} anchors", "Pass a smaller count as anchors=.")


@compiled()
def columns_at(kernel: _kernel.Kernel, scaler: Any, rows: Array) -> KernelColumns:
    return KernelColumns(kernel, scaler(rows), jax.numpy.ones((), rows.dtype))


@compiled(light=True)
def _one_from_each(key: Array, edges: Array) -> Array:
    """A row from each stretch: distinct, spread over ordered data, and with no sort of all n."""
    sizes = (edges[1:] - edges[:-1]).astype("uint32")
    return edges[:-1] + (jax.random.bits(key, sizes.shape, "uint32") % sizes).astype(edges.dtype)


@compiled()
def _scaled_gram(kernel: _kernel.Kernel, scaler: Any, a: Array, b: Array) -> Array:
    return _kernel.gram(kernel, scaler(a), scaler(b))


def pivoted_cholesky(gram: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """`order` and `factor` such that `factor @ factor.T` is `gram[order][:, order]` up to `floor`."""
    (factorize,) = scipy.linalg.get_lapack_funcs(("pstrf",), (gram,))
    factor, order, rank, _ = factorize(gram.T, tol=floor, lower=True)
    return order - 1, np.tril(factor[:, :rank])


def rounding_level(gram: np.ndarray) -> float:
    return float(16 * np.finfo(gram.dtype).eps * np.diagonal(gram).max())


def _pivots(examples: Examples, random: np.random.Generator, lam: float, most: int, progress: bool | None) -> Any:
    """Grow a Cholesky factor by pivoting within fresh random rows, until what is left is small beside λ.

    Fresh rows give an unbiased estimate of the Frobenius norm of the residual kernel over n. That
    is the norm of hundreds of like eigenvalues, each then below λ, where regularisation discounts them.
    """
    assert examples.kernel is not None
    kernel, n = examples.kernel, len(examples.x)

    def gram(a: np.ndarray, b: np.ndarray, columns: int) -> np.ndarray:
        padded = _scaled_gram(kernel, examples.scaler, pad_rows(a, _CANDIDATES), pad_rows(b, columns))
        return np.asarray(padded)[: len(a), : len(b)]

    chosen, blocks = np.zeros(0, int), []  # type: ignore[var-annotated]
    factor = np.zeros((0, 0), examples.x.dtype)
    with bar("anchors", progress, unit=" anchors") as shown:
        while len(chosen) < most:
            _require_room_for(len(chosen), factor.dtype)
            index = random.choice(n, min(n, _CANDIDATES + len(chosen)), replace=False)
            index = index[~np.isin(index, chosen)][:_CANDIDATES]
            rows = np.asarray(take_rows(examples.x, pad_rows(index, _CANDIDATES)))[: len(index)]
            residual = gram(rows, rows, _CANDIDATES)
            floor, known = rounding_level(residual), np.zeros((0, len(rows)), factor.dtype)
            enough = min(_RESIDUAL_PER_LAM * lam, _RESIDUAL_PER_DEVIATION * residual.std())
            if blocks:
                cross = np.hstack([gram(rows, block, _PIVOTS) for block in blocks])
                known = scipy.linalg.solve_triangular(factor, cross.T, lower=True, check_finite=False)
                residual = residual - known.T @ known
                if np.diagonal(residual).max() <= floor or _typical_entry(residual, n) <= enough:
                    break
            order, part = pivoted_cholesky(residual, floor)
            best = order[: min(part.shape[1], _PIVOTS)]
            if not len(best):
                break
            corner = part[: len(best), : len(best)]
            factor = np.block([[factor, np.zeros((len(factor), len(best)), factor.dtype)], [known[:, best].T, corner]])
            chosen = np.concatenate([chosen, index[best]])
            blocks.append(rows[best])
            shown.update(len(best))
    return chosen if len(chosen) else np.zeros(1, int)


def _typical_entry(residual: np.ndarray, n: int) -> float:
    """The RMS entry of the n × n matrix of which `residual` is a random principal block."""
    size, squares = len(residual), residual.astype(np.float64) ** 2
    on_diagonal = np.trace(squares)
    return float(np.sqrt((squares.sum() - on_diagonal) / max(size * (size - 1), 1) + on_diagonal / (size * n)))
