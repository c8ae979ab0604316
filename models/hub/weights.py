"""A model's weights as the tensors of a checkpoint, one at a time, on the host."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.models.family import Tensor
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import lora_product, widened
from jshard.models.lora import adapter_of, owner_of
from jshard.models.places import tensors_of
from jshard.models.sharding import to_host
from jshard.utils.errors import ShardingError
from jshard.utils.trees import Leaf, leaves_with_paths


def whole_tensors(
    model: Decoder, leaves: list[Leaf], *, merge: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Those that `leaves` make up, by name: unpadded, fused, and with LoRA added if `merge`."""
    arrays = dict(leaves_with_paths(model))
    wanted = tensors_of(leaves, model.config, model.origin.tensors)
    parts: dict[str, list[tuple[Tensor, Leaf, int]]] = collections.defaultdict(list)
    for leaf in leaves:
        for layer, tensor in enumerate(wanted[leaf.path]):
            parts[tensor.name].append((tensor, leaf, layer))

    def value(leaf: Leaf, layer: int) -> np.ndarray:
        def fetch(x: jax.Array) -> np.ndarray:
            return to_host(x[layer] if leaf.stacked else x)

        weight = fetch(arrays[leaf.path])
        if leaf.path.endswith("/kernel") and jnp.issubdtype(leaf.dtype, jnp.integer):
            weight = widened(weight, fetch(owner_of(model, leaf.path).scales[...]), np)
        if merge and (adapter := adapter_of(model, leaf)):
            a, b = (fetch(x[...]).astype(np.float32) for x in (adapter.a, adapter.b))
            update = lora_product(owner_of(model, leaf.path), a, b, np)
            return weight.astype(np.float32) + adapter.scale * update
        return weight

    for name, pieces in parts.items():
        values = [(tensor, value(leaf, layer)) for tensor, leaf, layer in pieces]
        if not (first := values[0][0]).parts:
            yield name, _fused(values)
        for i, piece in enumerate(first.pieces() if first.parts else ()):
            yield piece.name, _fused([(tensor, whole[i]) for tensor, whole in values])


def narrowed(name: str, whole: np.ndarray, dtype: Any, loaded_from: Any = None) -> np.ndarray:
    """In `dtype`. With none, in the dtype that it was loaded from if that rounds nothing."""
    with np.errstate(over="ignore"):
        narrow = whole.astype(dtype or loaded_from or whole.dtype, copy=False)
    if dtype is None:
        is_exact = narrow is whole or narrow.astype(whole.dtype).tobytes() == whole.tobytes()
        return narrow if is_exact else whole
    if np.isinf(narrow).sum() > np.isinf(whole).sum():
        raise ShardingError(f"{name} has values too large for {dtype}. Choose a wider dtype.")
    return narrow


def _fused(pieces: list[tuple[Tensor, np.ndarray]]) -> np.ndarray:
    """The stored tensor that these parameters are parts of."""
    whole = np.zeros(
        pieces[0][0].shape, functools.reduce(jnp.promote_types, (x.dtype for _, x in pieces))
    )
    for tensor, value in pieces:
        view = tensor.inward(whole)
        is_padded = view.size != math.prod(value.shape)
        value = value[tuple(map(slice, view.shape))] if is_padded else value.reshape(view.shape)
        if tensor.outward:
            whole[...] = tensor.outward(value)
        elif np.may_share_memory(view, whole):
            view[...] = value
        else:
            raise ShardingError(
                f"The Tensor {tensor.name} is not read by a view, so needs outward=."
            )
    return whole
