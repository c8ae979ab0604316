"""A block's matmuls and its residual stream, split by the compiler or by hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard import manual
from jshard.models.layers.sequence_chunks import by_token
from jshard.nn.activations import constrain_gradient, constrain_tokens, on_gradient
from jshard.nn.embedding import embed
from jshard.nn.manual_mode import is_sequence_parallel, manual_group
from jshard.nn.self_attention import repeat_to_divide
from jshard.sharding.scope import current_scope


@functools.cache  # A module's attributes are compared whenever two trees are.
def normal(scale: float = 1.0) -> Callable[..., jax.Array]:
    return nnx.initializers.normal(0.02 * scale)


@by_token
class Adapter(nnx.Module):
    """LoRA's update of a matrix, `scale * a @ b`. A module that has one calls it `lora`."""

    def __init__(self, a: jax.Array, b: jax.Array, scale: float, *, stacked: bool) -> None:
        metadata: dict[str, Any] = {"stacked": True} if stacked else {}
        self.a, self.b = nnx.LoRAParam(a, **metadata), nnx.LoRAParam(b, **metadata)
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.times_b(self.scale * self.times_a(x))

    def times_a(self, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, self.a[...].astype(x.dtype), self.a.ndim - 1)

    def times_b(self, thin: jax.Array) -> jax.Array:
        return jnp.tensordot(thin, self.b[...].astype(thin.dtype), 1)


def weight_of(module: nnx.Embed | nnx.LinearGeneral) -> jax.Array:
    """A table or a head, for uses that are not a call of its module."""
    weight = jnp.asarray(
        (module.embedding if isinstance(module, nnx.Embed) else module.kernel)[...]
    )
    if lora := getattr(module, "lora", None):
        return weight + (lora.scale * jnp.tensordot(lora.a[...], lora.b[...], 1)).astype(
            weight.dtype
        )
    return weight


@by_token
class Dense(nnx.LinearGeneral):
    def __call__(self, x: jax.Array, out_sharding: None = None) -> jax.Array:
        y = self.product(x)
        if lora := getattr(self, "lora", None):  # Unmerged, so the weight's gradient is never made.
            y += lora(x.astype(y.dtype))
        return self.add_bias(y)

    def product(self, x: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, self.kernel[...])
        return jnp.tensordot(x.astype(dtype), self.kernel[...].astype(dtype), len(self.in_features))

    def add_bias(self, y: jax.Array) -> jax.Array:
        return _biased(y, None if self.bias is None else self.bias[...])


def dense(
    inputs: int | tuple[int, ...],
    outputs: int | tuple[int, ...],
    rngs: nnx.Rngs,
    *,
    bias: bool = False,
    scale: float = 1.0,
) -> Dense:
    axis = -1 if isinstance(inputs, int) else tuple(range(-len(inputs), 0))
    return Dense(inputs, outputs, axis=axis, use_bias=bias, kernel_init=normal(scale), rngs=rngs)


def _biased(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    # cuBLAS adds a bias inside its kernel only if that is a vector.
    return (y.reshape(*y.shape[: -bias.ndim], -1) + bias.reshape(-1)).reshape(y.shape)


def _are_plain(*layers: object) -> bool:
    """A module put in a projection's place is called on either path, as LoRA is."""
    return all(type(layer) is Dense and not hasattr(layer, "lora") for layer in layers)


def _splits_lora(layer: object) -> bool:
    """Only jshard's own adapter is taken apart. Any other is called."""
    scope, lora = current_scope(), getattr(layer, "lora", None)
    return type(layer) is Dense and type(lora) is Adapter and bool(scope and scope.axes.tensor)


def widen(x: jax.Array, *layers: Dense) -> list[jax.Array]:
    """Column-parallel projections of the residual stream. The first has the most heads."""
    given, x = x, jshard.constrain(x, "residual")
    group = manual_group(layers[0].out_features[0]) if _are_plain(*layers) else None
    if group is None:
        whole = jshard.constrain(x, "hidden")
        return [
            _widen_with_lora(given, whole, layer) if _splits_lora(layer) else layer(whole)
            for layer in layers
        ]

    # With fewer KV heads than devices, each device computes those that its queries read.
    enough = functools.partial(repeat_to_divide, shards=group.size)
    kernels = [enough(layer.kernel[...], 1) for layer in layers]
    biases = [None if layer.bias is None else enough(layer.bias[...], 0) for layer in layers]
    ys = manual.column_parallel(x, kernels, sequence_parallel=is_sequence_parallel(group, x.shape))
    return list(map(_biased, ys, biases))


def narrow(x: jax.Array, layer: Dense) -> jax.Array:
    """A row-parallel projection, back to the residual stream."""
    group = manual_group(layer.in_features[0]) if _are_plain(layer) else None
    if group is None:
        return _narrow_with_lora(x, layer) if _splits_lora(layer) else _summed(layer(x))
    is_split = is_sequence_parallel(group, (*x.shape[:2], *layer.out_features))
    return layer.add_bias(manual.row_parallel(x, layer.kernel[...], sequence_parallel=is_split))


def _summed(y: jax.Array) -> jax.Array:
    # The backward pass gathers the cotangent once, for both of the matmuls that read it.
    return jshard.constrain(constrain_gradient(y, "hidden"), "residual")


def _widen_with_lora(x: jax.Array, whole: jax.Array, layer: Dense) -> jax.Array:
    """Each device multiplies its own tokens by `a`, so only the thin result is gathered."""
    y, lora, width = layer.product(whole), layer.lora, x.shape[-1]  # type: ignore[attr-defined]
    # Under a constraint of its own, LoRA's gradient stays out of the products' partial sums.
    thin = lora.scale * lora.times_a(jshard.constrain(x, "residual").astype(y.dtype))
    thin = constrain_tokens(constrain_tokens(thin, "residual", width), "hidden", width)
    return layer.add_bias(y + lora.times_b(thin))


def _narrow_with_lora(x: jax.Array, layer: Dense) -> jax.Array:
    """The thin result is summed apart, so each device multiplies only its own tokens by `b`."""
    y, lora = _summed(layer.product(x)), layer.lora  # type: ignore[attr-defined]
    like = functools.partial(constrain_tokens, width=y.shape[-1])
    thin = on_gradient(lora.times_a(x.astype(y.dtype)), functools.partial(like, name="hidden"))
    y += lora.times_b(lora.scale * like(thin, "residual"))
    return jshard.constrain(layer.add_bias(y), "residual")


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
