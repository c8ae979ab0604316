"""Models written for one example, as in Equinox, whose batch dimension only `vmap` knows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jshard.utils.trees import PyTree


def per_example(fn: Callable[[PyTree, PyTree], jax.Array], floats: PyTree, ids: PyTree) -> Any:
    """`fn(floats, ids)`, a function of a batch, on one example. Under `vmap` it gets them all.

    A `shard_map` would otherwise take the mapped dimension for one that no axis splits, and gather
    it. JAX cannot transpose a custom `vmap` rule, so the backward pass calls `fn` again.
    """

    def gradient(floats: PyTree, ids: PyTree, cotangent: jax.Array) -> PyTree:
        return jax.vjp(lambda floats: fn(floats, ids), floats)[1](cotangent)[0]

    forward = merging_vmap(fn)
    call = jax.custom_vjp(lambda floats, ids: forward(floats, ids))
    call.defvjp(
        lambda *inputs: (forward(*inputs), inputs),
        lambda inputs, cotangent: (merging_vmap(gradient)(*inputs, cotangent), None),
    )
    return call(*jax.tree.map(lambda x: x[None], (floats, ids)))[0]


def merging_vmap(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, for which a mapped dimension becomes part of the first."""
    merging = jax.custom_batching.custom_vmap(fn)

    @merging.def_vmap
    def rule(size: int, are_mapped: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        def merge(x: jax.Array, is_mapped: bool) -> jax.Array:
            return jax.lax.collapse(x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)), 0, 2)

        results = merging(*jax.tree.map(merge, args, tuple(are_mapped)))
        split = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), results)
        return split, jax.tree.map(lambda _: True, split)

    return merging
