"""Losses that compare each row with one learned vector for each class, its proxy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.numerics import nonzero, safe_sqrt
from jaxml._runtime.sharding import reduces_rows
from jaxml._runtime.tracing import broadcasting
from jaxml.losses._batch import cosines, embeddings, log_sum_exp, mean
from jaxml.typing import Label, Labels


def _to_proxies(z: Array, y: Labels, proxies: Array, unlabeled: Label | None) -> tuple[Array, Array]:
    """Each row's cosine with each proxy, and which are its own. A traced label that has no proxy gives NaN."""
    rows, proxies = embeddings(z), embeddings(proxies, "proxies")
    arrays.same_width(rows, "z", proxies, "proxies")
    if labels.are_flags(y, len(rows)):
        if (flags := labels.flag_table(y, "y")).shape != (len(rows), len(proxies)):
            raise ValueError(
                f"As flags, y must have a row for each of z and a column for each proxy; got {flags.shape}."
            )
        own, valid = flags > 0, jnp.isfinite(flags).all()
    else:
        known = None if unlabeled is None or not len(rows) else labels.comparable_known([y], unlabeled)[1]
        if known is not None:
            y = jnp.where(known, jnp.asarray(y), 0) if isinstance(known, Array) else np.where(known, np.asarray(y), 0)
        codes = labels.numbered(y, rows, "z")
        message = f"y must hold the row number of each class's proxy, from 0 to {len(proxies) - 1}."
        settings.require(codes.dtype.kind in "biuf", message)
        numbered = codes[:, None] == np.arange(len(proxies))
        valid = jnp.asarray(settings.require(numbered.any(axis=1).all(), message))
        own = jnp.asarray(numbered if known is None else numbered & known[:, None])
    return cosines(jnp.where(own.any(axis=1, keepdims=True), rows, 1), proxies) * jnp.where(
        valid, 1, jnp.nan
    ), own | ~valid


@reduces_rows
@broadcasting()
def proxy_anchor_loss(
    z: Float[Array, "n r"], y: Labels, proxies: Float[Array, "c r"], *, margin: ArrayLike = 0.1,
    alpha: ArrayLike = 32.0, unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """Each proxy pulls its class's rows above the cosine `margin`, and pushes all other rows below -`margin`.

    It equals pytorch-metric-learning's `ProxyAnchorLoss`.

    Args:
        z: The embeddings.
        y: Their classes, as row numbers of `proxies`, or as a matrix of flags with a column for each proxy.
        proxies: One vector for each class. Learn them along with the encoder.
        margin: How far from 0 the cosines should be.
        alpha: A larger value attends more to the worst rows.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        The mean pull over the classes in the batch, plus the mean push over all classes.

    Examples:
        >>> round(proxy_anchor_loss(jnp.eye(2), [0, 1], jnp.eye(2)).item(), 2)
        3.24

    References:
        Kim, Kim, Cho and Kwak, Proxy Anchor Loss for Deep Metric Learning, CVPR 2020.
    """
    (similar, own), alpha = _to_proxies(z, y, proxies, unlabeled), settings.positive(alpha, "alpha")
    pull = log_sum_exp((margin - similar) * alpha, own, 0)
    push = log_sum_exp((similar + margin) * alpha, ~own & own.any(axis=1, keepdims=True), 0)
    return mean(jax.nn.softplus(pull), own.any(axis=0)) + jax.nn.softplus(push).mean()


@reduces_rows
@broadcasting()
def angular_margin_loss(
    z: Float[Array, "n r"], y: Labels, proxies: Float[Array, "c r"], *, margin: ArrayLike = 28.6,
    cosine_margin: ArrayLike = 0.0, scale: ArrayLike = 64.0, unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """A softmax over the cosines with the proxies, in which a row's own class is handicapped by a margin.

    By default it is ArcFace, and with `margin=0, cosine_margin=0.35` it is CosFace. It equals pytorch-metric-learning's
    `ArcFaceLoss` and `CosFaceLoss`, except that its gradient stays finite where a row lies exactly on its proxy.

    Args:
        z: The embeddings.
        y: Their classes, as row numbers of `proxies`, or as a matrix of flags with a column for each proxy.
        proxies: One vector for each class. Learn them along with the encoder.
        margin: This many degrees are added to the angle between a row and its own proxy.
        cosine_margin: This is then taken from that angle's cosine.
        scale: The cosines are multiplied by this.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        The mean cross-entropy. With several labels, a row's is the mean of each against the classes that it lacks.

    Examples:
        >>> round(angular_margin_loss(jnp.eye(2), [0, 1], jnp.eye(2), margin=90.0).item(), 3)
        0.693

    References:
        Deng, Guo, Xue and Zafeiriou, ArcFace, CVPR 2019.
        Wang and others, CosFace, CVPR 2018.
    """
    (similar, own), scale = _to_proxies(z, y, proxies, unlabeled), settings.positive(scale, "scale")
    angle = jnp.deg2rad(jnp.asarray(margin, similar.dtype))
    turned = similar * jnp.cos(angle) - safe_sqrt(1 - similar**2) * jnp.sin(angle)
    # Past 180 degrees the cosine would rise again, and reward a worse row.
    handicapped = jnp.where(similar >= -jnp.cos(angle), turned, similar - angle * jnp.sin(angle)) - cosine_margin
    costs = jax.nn.softplus(log_sum_exp(similar * scale, ~own)[:, None] - handicapped * scale)
    return mean((costs * own).sum(axis=1) / nonzero(own.sum(axis=1)), own.any(axis=1))
