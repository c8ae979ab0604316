"""Linear maps: a projection, a table or a stack of experts, with or without LoRA.

Other code reads a weight through `base_weight`, `lora_of` and `weight_of`, and never by its name.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.sequence_chunks import by_token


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
        self.tokens: tuple[int, ...] = ()  # if one factor only picks their rows

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.times_b(self.scale * self.times_a(x))

    def times_a(self, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, self.a[...].astype(x.dtype), self.a.ndim - 1)

    def times_b(self, thin: jax.Array) -> jax.Array:
        return jnp.tensordot(thin, self.b[...].astype(thin.dtype), 1)

    def as_weight(self) -> jax.Array:
        return self.scale * jnp.tensordot(self.a[...], self.b[...], 1)


class Matrix(nnx.Module):
    """A weight that an operation takes whole, as a router's or a stack of experts' is."""

    def __init__(self, shape: tuple[int, ...], rngs: nnx.Rngs, scale: float = 1.0) -> None:
        self.kernel = nnx.Param(normal(scale)(rngs.params(), shape, jnp.float32))


@by_token
class Dense(nnx.LinearGeneral):
    def __call__(self, x: jax.Array, out_sharding: None = None) -> jax.Array:
        y = self.product(x)
        if lora := lora_of(self):  # Unmerged, so the weight's gradient is never made.
            y += lora(x.astype(y.dtype))
        return self.add_bias(y)

    def product(self, x: jax.Array) -> jax.Array:
        weight = base_weight(self)
        dtype = jnp.result_type(x, weight)
        return jnp.tensordot(x.astype(dtype), weight.astype(dtype), len(self.in_features))

    def add_bias(self, y: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """`bias` stands for its own, where that has been repeated."""
        if self.bias is None:
            return y
        bias = self.bias[...] if bias is None else bias
        # cuBLAS adds a bias inside its kernel only if that is a vector.
        return (y.reshape(*y.shape[: -bias.ndim], -1) + bias.reshape(-1)).reshape(y.shape)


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


def base_weight(module: Any) -> jax.Array:
    """Without LoRA. Its variable may store it in any form, so long as indexing gives the array."""
    return jnp.asarray((module.embedding if isinstance(module, nnx.Embed) else module.kernel)[...])


def lora_of(module: Any) -> Adapter | None:
    return getattr(module, "lora", None)


def weight_of(module: Any) -> jax.Array:
    """With LoRA added, for uses that are not a call of its module."""
    weight, lora = base_weight(module), lora_of(module)
    return weight + lora.as_weight().astype(weight.dtype) if lora else weight


def is_open(module: Any) -> bool:
    """Whether a projection may be taken apart. One that a user has put in its place is called."""
    return type(module) is Dense and type(lora_of(module)) in (Adapter, type(None))
