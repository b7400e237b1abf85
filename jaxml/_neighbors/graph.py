"""Spreading labels over a sparse graph of nearest neighbours, after Zhou and others (NIPS 2004)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxml._neighbors.search import nearest
from jaxml._runtime.numerics import nonzero, safe_sqrt
from jaxml._runtime.tracing import varying_like

# The series stops once its last term is below this power of the float type's precision, in every row.
_DIGITS = 0.6
_MOST_TERMS = 10_000


def _links(x: Array, counted: Array, neighbors: int) -> tuple[Array, Array]:
    """Each row's neighbours and the weights of its links to them, both as (neighbors, rows)."""
    found, index = (each.T for each in nearest(x, x, neighbors, jnp.arange(len(x), dtype=jnp.int32), counted))
    exist = jnp.isfinite(found) & counted
    # The search's own distances carry no derivative.
    squares = lax.map(lambda others: jnp.sum((x - x[others]) ** 2, axis=1), index) * exist
    reach = safe_sqrt(squares.max(axis=0))
    links = jnp.exp(-4 * squares / nonzero(reach * reach[index])) * exist
    roots = nonzero(safe_sqrt(links.sum(axis=0).at[index].add(links)))
    return index, links / roots / roots[index]


def spread_labels(x: Array, counted: Array, seeds: Array, neighbors: int, spread: Array) -> Array:
    """F = (I - spread A)⁻¹ seeds, where A is the graph made symmetric and scaled by its degrees' inverse roots."""
    index, links = _links(x, counted, neighbors)

    def hop(f: Array) -> Array:
        def add(total: Array, edges: tuple[Array, Array]) -> tuple[Array, None]:
            others, weights = edges[0], spread * edges[1][:, None]
            return (total + weights * f[others]).at[others].add(weights * f), None

        return lax.scan(add, varying_like(jnp.zeros_like(f), links, spread), (index, links))[0]

    def series(system: Callable[[Array], Array], right: Array) -> Array:
        """Unlike conjugate gradients, a sum of hops keeps the digits of the tiny values far from any label."""

        def is_growing(state: tuple[Array, Array, Array]) -> Array:
            count, term, total = state
            slack = jnp.finfo(right.dtype).eps ** _DIGITS * abs(total).sum(axis=1)
            return (count < _MOST_TERMS) & (abs(term).sum(axis=1) > slack).any()

        def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, term, total = state
            return count + 1, (term := hop(term)), total + term

        return lax.while_loop(is_growing, add_term, varying_like((jnp.int32(0), right, right), right))[2]

    return lax.custom_linear_solve(lambda f: f - hop(f), varying_like(seeds, links, spread), series, symmetric=True)
