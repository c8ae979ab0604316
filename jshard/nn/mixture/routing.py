"""The router: which experts each token goes to, and the losses that keep it in order."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError, require_count


class Routing(NamedTuple):
    """What a router did, as sums over each example's tokens.

    The methods add up every leading dimension. So to cover several layers, as transformers does,
    stack their routings: `jax.tree.map(lambda *xs: jnp.stack(xs, 1), *routings)`.
    """

    choices: jax.Array  # [batch, experts]: how many tokens chose each expert
    probabilities: jax.Array  # [batch, experts]
    log_z_squared: jax.Array  # [batch]: the square of the log-sum-exp of each token's logits
    tokens: jax.Array  # [batch]

    def balancing_loss(self) -> jax.Array:
        """The Switch Transformer's, which is `top_k` when the routing is even."""
        shares, means = (self._mean(x) for x in (self.choices, self.probabilities))
        return len(shares) * jnp.sum(shares * means)

    def z_loss(self) -> jax.Array:
        """ST-MoE's, which keeps the router's logits small."""
        return self._mean(self.log_z_squared)

    def _mean(self, x: jax.Array) -> jax.Array:
        return x.sum(tuple(range(self.tokens.ndim))) / jnp.maximum(self.tokens.sum(), 1)


@on_auto_axes
def route(
    logits: jax.Array,
    *,
    top_k: int,
    score: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    bias: jax.Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    mask: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, Routing]:
    """The `indices` and `weights` for `routed_experts`, in float32 or wider, and what was chosen.

    Args:
      logits: `[batch, seq, experts]` or `[seq, experts]`.
      top_k: how many experts a token goes to: those with the largest scores.
      score: what turns the logits into scores, which are also the weights.
      normalize: whether a token's `top_k` weights are scaled to add up to 1.
      bias: `[experts]`, added to the scores to choose by, and left out of the weights.
      groups, top_groups: the experts are in so many equal runs, and a token chooses only within the
        `top_groups` whose two best scores add up to most, as in DeepSeek-V3.
      mask: false for padding, which goes to no expert and is left out of the losses.
    """
    logits = jnp.asarray(logits)
    mask = jnp.ones(logits.shape[:-1], bool) if mask is None else jnp.asarray(mask) != 0
    _check(logits, mask, bias, score)
    wide, count = jnp.promote_types(logits.dtype, jnp.float32), logits.shape[-1]
    check_counts(count, top_k, groups, top_groups)
    logits = logits.astype(wide)
    scores = jax.nn.softmax(logits) if score == "softmax" else jax.nn.sigmoid(logits)
    ranks = logits if bias is None and groups == 1 else scores + (0 if bias is None else bias)
    chosen = _largest(_within_groups(jax.lax.stop_gradient(ranks), groups, top_groups), top_k)
    # Unlike a lookup's, this gradient is no scatter, and its layout follows the tokens'.
    is_chosen = chosen[..., None] == jnp.arange(count)
    weights = jnp.where(is_chosen, scores[..., None, :], 0).sum(-1)
    probabilities = scores if score == "softmax" else _normalized(scores)
    routing = Routing(
        choices=(is_chosen.any(-2) & mask[..., None]).sum(-2, dtype=wide),
        probabilities=jnp.where(mask[..., None], probabilities, 0).sum(-2),
        log_z_squared=jnp.where(mask, jax.nn.logsumexp(logits, -1) ** 2, 0).sum(-1),
        tokens=mask.sum(-1, dtype=wide),
    )
    weights = _normalized(weights) if normalize else weights
    return jnp.where(mask[..., None], chosen, count), weights, routing


def rebalanced(bias: jax.Array, load: jax.Array, rate: float = 1e-3) -> jax.Array:
    """A router's `bias`, moved by `rate` toward the experts that had less than the mean `load`.

    This is DeepSeek's balancing with no loss (arXiv 2408.15664). Apply it with `jshard.AfterStep`.
    """
    return bias + rate * jnp.sign(load.mean(-1, keepdims=True) - load)


def router_logits(x: jax.Array, router: jax.Array) -> jax.Array:
    wide = jnp.result_type(x, router, jnp.float32)
    return jnp.matmul(x.astype(wide), router.astype(wide), precision="highest")


def check_counts(experts: int, top_k: int, groups: int = 1, top_groups: int = 1) -> None:
    for name, count in (("top_k", top_k), ("groups", groups), ("top_groups", top_groups)):
        require_count(name, count)
    if experts % groups or top_groups > groups:
        raise ShardingError(
            f"groups={groups} must divide the {experts} experts, and be at least "
            f"top_groups={top_groups}."
        )
    if top_k > (most := experts // groups * top_groups):
        raise ShardingError(f"top_k={top_k} is more than the {most} experts to choose from.")


def _check(logits: jax.Array, mask: jax.Array, bias: jax.Array | None, score: str) -> None:
    if score not in ("softmax", "sigmoid"):
        raise ShardingError(f"score={score!r} is not one of softmax and sigmoid.")
    if logits.ndim not in (2, 3) or 0 in logits.shape:
        fix = "They must be [batch, seq, experts] or [seq, experts], and not empty."
    elif mask.shape != logits.shape[:-1]:
        fix = f"mask must have the shape {logits.shape[:-1]}, and not {mask.shape}."
    elif bias is not None and jnp.shape(bias) != logits.shape[-1:]:
        fix = f"bias must have the shape {logits.shape[-1:]}, and not {jnp.shape(bias)}."
    else:
        return
    raise ShardingError(f"The router has logits {logits.shape}. {fix}")


def _normalized(x: jax.Array) -> jax.Array:
    total = x.sum(-1, keepdims=True)
    return x / jnp.maximum(total, 1e-18)  # Sigmoids can all be zero. The gradient squares this.


def _within_groups(ranks: jax.Array, groups: int, top_groups: int) -> jax.Array:
    """`ranks`, with -inf for the experts of all but the best groups."""
    if top_groups == groups:
        return ranks
    by_group = ranks.reshape(*ranks.shape[:-1], groups, -1)
    best = _largest(jnp.sort(by_group)[..., -2:].sum(-1), top_groups)
    is_kept = (best[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(ranks.shape)


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """The first among equals, on every backend. XLA would gather the batch for `lax.top_k`."""
    numbers = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return jax.lax.sort((-logits, numbers), num_keys=1)[1][..., :count]


def within_capacity(chosen: jax.Array, count: int, limit: int) -> jax.Array:
    """`chosen`, where each expert takes only the first `limit` tokens of each example."""
    is_chosen = chosen[..., None] == jnp.arange(count)
    so_far = jnp.cumsum(is_chosen.any(-2), axis=1, dtype=jnp.int32)
    return jnp.where((is_chosen & (so_far[..., None, :] <= limit)).any(-1), chosen, count)
