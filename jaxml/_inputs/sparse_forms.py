"""Other libraries' sparse matrices, as SciPy's or as JAX's BCOO."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_sparse(x: Any) -> bool:
    """For SciPy and JAX, a torch matrix, or a pandas frame all of whose columns leave out zeros."""
    if hasattr(type(x), "sparse") and x.ndim == 2:
        return len(x.columns) > 0 and all(getattr(kind, "fill_value", 1) == 0 for kind in set(x.dtypes))
    if hasattr(x, "detach"):
        return str(getattr(x, "layout", "")).startswith("torch.sparse") and x.ndim == x.sparse_dim() == 2
    return hasattr(type(x), "tocsr") or hasattr(type(x), "nse")


def standard(x: Any) -> Any:
    """What `is_sparse`, as a SciPy array or a BCOO of a type in which both libraries can add."""
    import scipy.sparse

    if hasattr(type(x), "sparse"):
        kinds = set(x.dtypes)
        return (x if len(kinds) == 1 else x.astype(type(kinds.pop())(float, 0))).sparse.to_coo()
    if hasattr(x, "detach"):
        entries = x.detach().cpu().to_sparse_coo().coalesce()
        values = entries.values().float() if entries.element_size() < 4 else entries.values()
        return scipy.sparse.coo_array((values.numpy(), tuple(entries.indices().numpy())), tuple(x.shape))
    if hasattr(type(x), "tocsr"):
        return x
    x = _as_bcoo(x)
    return type(x)((x.data.astype(np.float32), x.indices), shape=x.shape) if x.dtype.itemsize < 4 else x


def _as_bcoo(x: Any) -> Any:
    from jax.experimental import sparse

    if isinstance(x, sparse.CSC):
        return _as_bcoo(x.T).T
    if isinstance(x, sparse.CSR):
        x = sparse.BCSR((x.data, x.indices, x.indptr), shape=x.shape)
    if isinstance(x, sparse.COO):
        x = sparse.BCOO((x.data, jnp.column_stack([x.row, x.col])), shape=x.shape)
    return x.to_bcoo() if isinstance(x, sparse.BCSR) else x
