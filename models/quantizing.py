"""Frozen weights as small integers, with a scale for each group of a matrix's inputs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jshard import ShardingError
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import Dense, Frozen, Matrix, is_quantized
from jshard.models.lora import freeze, has_lora, matrices_of, owner_of
from jshard.utils.current_mesh import no_mesh
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import Leaf

KINDS = {"int8": jnp.int8, "int4": jnp.int4}
GROUP = 64
# Each group tries these shares of its largest weight as the end of its range. Clipping that one
# leaves the others a finer grid.
_RANGES = {"int8": (1.0,), "int4": (1.0, 0.94, 0.88, 0.82, 0.76)}


@no_mesh()
def quantize(model: Decoder, kind: str, *, dtype: Any = None) -> Decoder:
    """A frozen copy whose layers' matrices are in "int8" or "int4". The rest are in `dtype`.

    `jshard.models.load(quantize=)` does this while it reads, and never holds the wide model.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(f"quantize takes one of jshard's models, not a {type(model).__name__}.")
    if has_lora(model) or is_quantized(model):
        raise ShardingError("Quantize a model once, and before it has LoRA.")
    model = freeze(model, dtype, ())
    for leaf, dim in quantized_matrices(model, kind):
        owner = owner_of(model, leaf.path)
        set_quantized(owner, *paced(quantized(owner.kernel[...], kind, dim + leaf.stacked, dtype)))
    return model


def quantized_matrices(model: Decoder, kind: str) -> list[tuple[Leaf, int]]:
    """Each with the dimension of one layer's that its groups run along. Routers stay wide."""
    if kind not in KINDS:
        raise ShardingError(f"quantize={kind!r} is not one of {', '.join(KINDS)}.")
    found = []
    for leaf in matrices_of(model):
        owner = owner_of(model, leaf.path) if leaf.path.startswith("layers/") else None
        if isinstance(owner, Dense):
            found.append((leaf, len(owner.in_features) - 1))
        elif isinstance(owner, Matrix) and "/experts/" in leaf.path:
            found.append((leaf, 1))
    return found


def set_quantized(owner: Any, integers: Any, scales: Any) -> None:
    metadata = owner.kernel.get_metadata()
    owner.kernel, owner.scales = Frozen(integers, **metadata), Frozen(scales, **metadata)


def quantized(x: jax.Array, kind: str, dim: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The integers, laid out as `x` is, and their scales. They are the same on any devices."""
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    return _quantizer(kind, dim, jnp.dtype(dtype or x.dtype), sharding)(x)


@functools.cache
def _quantizer(kind: str, dim: int, dtype: Any, sharding: NamedSharding | None) -> Any:
    def run(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = math.gcd(x.shape[dim], GROUP)
        groups = x.astype(jnp.float32).reshape(*x.shape[:dim], -1, size, *x.shape[dim + 1 :])
        scales = _best_scales(groups, kind, dim + 1, dtype)
        integers = _nearest(groups, scales, kind).astype(jnp.int8).astype(KINDS[kind])
        return integers.reshape(x.shape), scales.squeeze(dim + 1).astype(dtype)

    return jax.jit(run, out_shardings=(sharding, None))


def _best_scales(groups: jax.Array, kind: str, axis: int, dtype: Any) -> jax.Array:
    """A resumed run checks its frozen weights' bits, so each choice here is exact arithmetic."""
    high, low = groups.max(axis, keepdims=True), groups.min(axis, keepdims=True)
    # The largest weight takes the negative end, which is the longer.
    unit = jnp.where(high > -low, high, low) * (1 / int(jnp.iinfo(KINDS[kind]).min))
    precision = jnp.ldexp(jnp.float32(1), 10 - jnp.frexp(unit)[1])
    best, least = unit, jnp.int32(jnp.iinfo(jnp.int32).max)
    for share in _RANGES[kind]:
        scale = jax.lax.reduce_precision(unit * share, jnp.finfo(dtype).nexp, 7)
        errors = ((groups - _nearest(groups, scale, kind) * scale) * precision).astype(jnp.int32)
        total = (errors * errors).sum(axis, keepdims=True)
        best, least = jnp.where(total < least, scale, best), jnp.minimum(total, least)
    return jnp.where(jnp.isfinite(high - low), best, jnp.nan)


def _nearest(x: jax.Array, scale: jax.Array, kind: str) -> jax.Array:
    """A GPU's division is not exact, so the remainder settles what is close to a half."""
    x, scale = jnp.where(scale < 0, -x, x), jnp.where(scale == 0, 1, jnp.abs(scale))
    guess = jnp.round(x / scale)
    twice = 2 * (x - guess * scale)
    limits = jnp.iinfo(KINDS[kind])
    return jnp.clip(guess + (twice > scale) - (twice <= -scale), int(limits.min), int(limits.max))
