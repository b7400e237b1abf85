"""Checks that warn if a user's function gives a row an output that depends on the rest of its batch.

Rows are embedded in blocks, and blocks are padded. That is harmless only if each row is mapped on its own.
"""

import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import warn_unless
from jaxml._runtime.types import AnyArray

# The difference allowed, relative to the largest output. It is well above half precision's rounding error.
_TOLERANCE = 0.03
_TRIAL_QUERIES = 8

_checked: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()


def _unchecked_encoders(feature_map: object) -> list[Function]:
    parts = jax.tree.leaves(feature_map, is_leaf=lambda part: isinstance(part, Function))
    return [
        part for part in parts if isinstance(part, Function) and part.role == "features" and id(part) not in _checked
    ]


def warn_if_batch_matters(
    feature_map: object, embed: Callable[[AnyArray], AnyArray], x: AnyArray, z: AnyArray, block: int
) -> None:
    """Warn if a row's embedding depends on the rest of its batch. Each encoder is checked once.

    One row of `x` is embedded again in a trial batch, and the result is compared with its embedding in `z`.
    Unless `x` is a single row, the trial batch has `block` rows, so that it reuses the program compiled for `x`.
    """
    encoders = _unchecked_encoders(feature_map)
    if not encoders:
        return
    _checked.update({id(encoder): encoder for encoder in encoders})
    row, expected = map(np.asarray, take_rows((x, z), np.array([len(x) // 2])))
    # A single row was already padded with copies of itself, so its trial batch needs a different row.
    trial = np.concatenate([row, np.flip(row)]) if len(x) == 1 else np.repeat(row, block, axis=0)
    found = np.asarray(embed(trial))[: len(x)].astype(float)
    sample = np.asarray(take_rows(z, np.arange(min(len(z), 32)))).astype(float)
    if not np.isfinite(sample).all() and not np.isfinite(found).all():
        return  # The output is not finite in either batch, so batching is not the cause.
    with np.errstate(invalid="ignore"):
        alike = np.abs(found - expected).max() <= _TOLERANCE * max(np.abs(sample).max(), np.abs(expected).max())
    if not alike:
        warn(
            f"The output of {encoders[0].name} for one row depends on the other rows of its batch, so distances "
            "will depend on how rows are batched and padded. Put the model in evaluation mode, with batch "
            "normalisation frozen and dropout off, or use fixed statistics in place of the batch's."
        )


@jit()
def _same_first_row(dissimilarity: Function, batches: list[jax.Array], gallery: jax.Array) -> jax.Array:
    mixed, alone = (jnp.atleast_1d(dissimilarity(queries, gallery))[0].astype(float) for queries in batches)
    scale = jnp.abs(mixed).max(where=jnp.isfinite(mixed), initial=0)
    return jnp.allclose(alone, mixed, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


def warn_if_queries_matter(dissimilarity: Function, queries: AnyArray, gallery: AnyArray) -> None:
    """Warn if a query's dissimilarities differ between a batch of other queries and a batch of its own copies."""
    spread = np.linspace(0, len(queries) - 1, _TRIAL_QUERIES).astype(np.int32)
    batches = [take_rows(queries, rows) for rows in (spread, 0 * spread)]
    warn_unless(
        not dissimilarity.user_supplied or _same_first_row(dissimilarity, batches, gallery),
        f"The values of {dissimilarity.name} for one query depend on the other queries, which reach it in padded "
        "blocks. Compute whatever it needs of all the queries beforehand, and let it close over that.",
    )
