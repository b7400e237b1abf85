"""Losses that compare each row with one learned vector for each class, its proxy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.numerics import safe_sqrt
from jaxml._runtime.sharding import reduces_rows
from jaxml._runtime.tracing import broadcasting
from jaxml.losses._batch import cosines, embeddings, log_sum_exp, mean
from jaxml.typing import Labels


def _to_proxies(z: Array, y: Labels, proxies: Array) -> tuple[Array, Array]:
    """Each row's cosine with each proxy, and which is its own. A traced label that has no proxy gives NaN."""
    rows, proxies = embeddings(z), embeddings(proxies, "proxies")
    arrays.same_width(rows, "z", proxies, "proxies")
    codes = labels.numbered(y, rows, "z")
    message = f"y must hold the row number of each class's proxy, from 0 to {len(proxies) - 1}."
    settings.require(codes.dtype.kind in "biuf", message)
    own = codes[:, None] == np.arange(len(proxies))
    valid = settings.require(own.any(axis=1).all(), message)
    return cosines(rows, proxies) * jnp.where(valid, 1, jnp.nan), jnp.asarray(own)


@reduces_rows
@broadcasting()
def proxy_anchor_loss(
    z: Float[Array, "n r"], y: Labels, proxies: Float[Array, "c r"], *, margin: ArrayLike = 0.1, alpha: ArrayLike = 32.0
) -> Float[Array, ""]:
    """Each proxy pulls its class's rows above the cosine `margin`, and pushes all other rows below -`margin`.

    It equals pytorch-metric-learning's `ProxyAnchorLoss`.

    Args:
        z: The embeddings.
        y: Their classes, as row numbers of `proxies`.
        proxies: One vector for each class. Learn them along with the encoder.
        margin: How far from 0 the cosines should be.
        alpha: A larger value attends more to the worst rows.

    Returns:
        The mean pull over the classes in the batch, plus the mean push over all classes.

    Examples:
        >>> round(proxy_anchor_loss(jnp.eye(2), [0, 1], jnp.eye(2)).item(), 2)
        3.24

    References:
        Kim, Kim, Cho and Kwak, Proxy Anchor Loss for Deep Metric Learning, CVPR 2020.
    """
    (similar, own), alpha = _to_proxies(z, y, proxies), settings.positive(alpha, "alpha")
    pull, push = log_sum_exp((margin - similar) * alpha, own, 0), log_sum_exp((similar + margin) * alpha, ~own, 0)
    return mean(jax.nn.softplus(pull), own.any(axis=0)) + jax.nn.softplus(push).mean()


@reduces_rows
@broadcasting()
def angular_margin_loss(
    z: Float[Array, "n r"], y: Labels, proxies: Float[Array, "c r"], *, margin: ArrayLike = 28.6,
    cosine_margin: ArrayLike = 0.0, scale: ArrayLike = 64.0,
) -> Float[Array, ""]:  # fmt: skip
    """A softmax over the cosines with the proxies, in which a row's own class is handicapped by a margin.

    By default it is ArcFace, and with `margin=0, cosine_margin=0.35` it is CosFace. It equals pytorch-metric-learning's
    `ArcFaceLoss` and `CosFaceLoss`, except that its gradient stays finite where a row lies exactly on its proxy.

    Args:
        z: The embeddings.
        y: Their classes, as row numbers of `proxies`.
        proxies: One vector for each class. Learn them along with the encoder.
        margin: This many degrees are added to the angle between a row and its own proxy.
        cosine_margin: This is then taken from that angle's cosine.
        scale: The cosines are multiplied by this.

    Returns:
        The mean cross-entropy.

    Examples:
        >>> round(angular_margin_loss(jnp.eye(2), [0, 1], jnp.eye(2), margin=90.0).item(), 3)
        0.693

    References:
        Deng, Guo, Xue and Zafeiriou, ArcFace, CVPR 2019.
        Wang and others, CosFace, CVPR 2018.
    """
    (similar, own), scale = _to_proxies(z, y, proxies), settings.positive(scale, "scale")
    cosine, angle = (similar * own).sum(axis=1), jnp.deg2rad(jnp.asarray(margin, similar.dtype))
    turned = cosine * jnp.cos(angle) - safe_sqrt(1 - cosine**2) * jnp.sin(angle)
    # Past 180 degrees the cosine would rise again, and reward a worse row.
    handicapped = jnp.where(cosine >= -jnp.cos(angle), turned, cosine - angle * jnp.sin(angle)) - cosine_margin
    costs = jax.nn.logsumexp(jnp.where(own, handicapped[:, None], similar) * scale, axis=1) - handicapped * scale
    return costs.sum() / max(len(costs), 1)
