"""A block's matmuls and its residual stream, split by the compiler or by hand."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jshard
from jshard import manual
from jshard.models.layers.joined_lora import can_join, narrow_joined, widen_joined
from jshard.models.layers.linear import Adapter, Dense, base_weight, is_open, lora_of
from jshard.nn.activations import constrain_gradient, constrain_tokens, on_gradient
from jshard.nn.embedding import embed
from jshard.nn.manual_mode import is_sequence_parallel, manual_group
from jshard.nn.self_attention import repeat_to_divide
from jshard.sharding.scope import current_scope


def widen(x: jax.Array, *layers: Dense) -> list[jax.Array]:
    """Column-parallel projections of the residual stream. The first has the most heads."""
    given, x = x, jshard.constrain(x, "residual")
    group = manual_group(layers[0].out_features[0]) if all(map(is_open, layers)) else None
    if group is None and can_join(x.shape, layers):
        return widen_joined(given, layers)
    if group is None:
        whole = jshard.constrain(x, "hidden")
        return [
            layer.add_bias(_with_widened_lora(layer.product(whole), given, lora))
            if (lora := _split_lora(layer))
            else layer(whole)
            for layer in layers
        ]

    # With fewer KV heads than devices, each device computes those that its queries read.
    enough = functools.partial(repeat_to_divide, shards=group.size)
    kernels = [enough(base_weight(layer), 1) for layer in layers]
    ys = manual.column_parallel(x, kernels, sequence_parallel=is_sequence_parallel(group, x.shape))
    found = []
    for y, layer in zip(ys, layers, strict=True):
        if lora := lora_of(layer):
            y = _with_widened_lora(y, given, lora, lambda update: enough(update, 2))
        found.append(y if layer.bias is None else layer.add_bias(y, enough(layer.bias[...], 0)))
    return found


def narrow(x: jax.Array, layer: Dense) -> jax.Array:
    """A row-parallel projection, back to the residual stream."""
    group, lora = manual_group(layer.in_features[0]) if is_open(layer) else None, _split_lora(layer)
    if group:
        is_split = is_sequence_parallel(group, (*x.shape[:2], *layer.out_features))
        y = manual.row_parallel(x, base_weight(layer), sequence_parallel=is_split)
        lora = lora_of(layer)
    elif lora and lora.key is None and can_join((*x.shape[:2], *layer.out_features), [layer]):
        return narrow_joined(x, layer)
    elif lora:
        y = _summed(layer.product(x))
    else:
        return _summed(layer(x))
    if lora is None:
        return layer.add_bias(y)
    # The thin result is summed apart, so each device multiplies only its own tokens by `b`.
    like = functools.partial(constrain_tokens, width=y.shape[-1])
    thin = on_gradient(lora.times_a(x.astype(y.dtype)), functools.partial(like, name="hidden"))
    y += lora.times_b(lora.scale * like(thin, "residual"))
    return jshard.constrain(layer.add_bias(y), "residual")


def _split_lora(layer: Dense) -> Adapter | None:
    """Its adapter, if tensor parallelism has that run apart from its product."""
    scope = current_scope()
    return lora_of(layer) if is_open(layer) and scope and scope.axes.tensor else None


def _summed(y: jax.Array) -> jax.Array:
    # The backward pass gathers the cotangent once, for both of the matmuls that read it.
    return jshard.constrain(constrain_gradient(y, "hidden"), "residual")


def _with_widened_lora(
    y: jax.Array, x: jax.Array, lora: Adapter, repeat: Callable[..., jax.Array] = jnp.asarray
) -> jax.Array:
    """Each device multiplies its own tokens by `a`, so only the thin result is gathered."""
    # Under a constraint of its own, LoRA's gradient stays out of the products' partial sums.
    thin = lora.scale * lora.times_a(jshard.constrain(x, "residual").astype(y.dtype))
    thin = constrain_tokens(constrain_tokens(thin, "residual", x.shape[-1]), "hidden", x.shape[-1])
    return y + repeat(lora.times_b(thin))


def add(x: jax.Array, update: jax.Array) -> jax.Array:
    return jshard.constrain(x + update.astype(x.dtype), "residual")


def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The start of the residual stream."""
    if group := manual_group(len(table)):
        is_split = is_sequence_parallel(group, (*tokens.shape, table.shape[1]))
        return manual.vocab_parallel_embed(table, tokens, sequence_parallel=is_split)
    return jshard.constrain(jshard.constrain(embed(table, tokens), "hidden"), "residual")


def project_to_logits(x: jax.Array, head: jax.Array) -> jax.Array:
    """`head` is `[width, padded vocabulary]`."""
    if group := manual_group(head.shape[1]):
        is_split = is_sequence_parallel(group, x.shape)
        return manual.column_parallel(x, head, sequence_parallel=is_split)
    return jshard.constrain(jshard.constrain(x, "hidden") @ head, "logits")
