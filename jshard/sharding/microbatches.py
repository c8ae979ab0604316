"""The part of a batch that one step of gradient accumulation takes."""

import jax

from jshard.utils.trees import PyTree


def microbatch(batch: PyTree, index: jax.Array | int, count: int) -> PyTree:
    """Examples `index::count`: the same on every mesh, and already on the right devices."""
    if count == 1:
        return batch

    def take(x: jax.Array) -> jax.Array:
        if x.ndim == 0:
            return x
        grouped = x.reshape(len(x) // count, count, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(grouped, index, axis=1, keepdims=False)

    return jax.tree.map(take, batch)
