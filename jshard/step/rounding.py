"""A state that is stored in bfloat16: widened for the optimizer, and rounded stochastically.

Rounding to the nearest would drop every update below 1/512 of its weight. Rounding up with a
chance equal to the remainder keeps them on average.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jshard.sharding.plan import Plan
from jshard.utils.hashing import places, scramble
from jshard.utils.trees import PyTree, leaves_with_paths


def widened(plan: Plan, x: jax.Array) -> jax.Array:
    """A trained weight as the optimizer sees it."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if plan.state_dtype else x


def widened_state(
    plan: Plan, tx: optax.GradientTransformation, opt_state: optax.OptState, params: PyTree
) -> optax.OptState:
    """In the dtypes that `tx` gives its state for `params`."""
    if not plan.state_dtype:
        return opt_state
    own = jax.tree.leaves(jax.eval_shape(tx.init, params))
    arrays, structure = jax.tree.flatten(opt_state)
    pairs = zip(arrays, own, strict=True)
    return jax.tree.unflatten(
        structure, [x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in pairs]
    )


def rounded_like(plan: Plan, new: PyTree, old: PyTree, step: jax.Array) -> PyTree:
    """Each draw follows from the step, the array's path and the element's place, on any mesh."""
    if not plan.state_dtype:
        return new

    def rounded(path: str, x: jax.Array, like: Any) -> jax.Array:
        if (jax.typeof(x).dtype, jax.typeof(like).dtype) != (jnp.float32, plan.state_dtype):
            return x
        salt = scramble(
            scramble(step.astype(jnp.uint32) + 1) ^ jnp.uint32(zlib.crc32(path.encode()))
        )
        return _rounded(x, scramble(scramble(places(x.shape) ^ salt) + salt) >> 16)

    pairs = zip(leaves_with_paths(new), jax.tree.leaves(old), strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(new), [rounded(*pair, like) for pair, like in pairs]
    )


def _rounded(x: jax.Array, noise: jax.Array) -> jax.Array:
    """A bfloat16 is the upper half of a float32, so 16 bits of noise carry into it or do not."""
    upper = ((x.view(jnp.uint32) + noise) >> 16).astype(jnp.uint16).view(jnp.bfloat16)
    return jnp.where(jnp.isfinite(x), upper, x.astype(jnp.bfloat16))
