"""Keep a dynamic slice's start inside its array.

JAX moves a start that is out of range back into range. Along a split dimension, XLA drops such an
update instead, on every supported jax.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from jshard.ir.program import Program
from jshard.ir.substitution import Substitution
from jshard.passes.signature import Signature


def clamp_starts(program: Program, signature: Signature) -> Program:
    if signature.plan.axes.mesh.size == 1:
        return program
    # A read's gradient is an update, and `jshard.apply` may be differentiated later.
    substitution = Substitution({"dynamic_update_slice": _update, "dynamic_slice": _read})
    return substitution.in_program(program)


def _update(_: Mapping[str, Any], x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    return primitives.dynamic_update_slice_p.bind(x, update, *_clamped(starts, x, update.shape))


def _read(params: Mapping[str, Any], x: jax.Array, *starts: jax.Array) -> jax.Array:
    return primitives.dynamic_slice_p.bind(x, *_clamped(starts, x, params["slice_sizes"]), **params)


def _clamped(starts: Sequence[jax.Array], x: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    # A whole dimension's start stays the constant by which XLA knows that it is whole.
    return [
        jnp.clip(start, 0, min(whole - size, jnp.iinfo(start.dtype).max)) if size < whole else start
        for start, whole, size in zip(starts, x.shape, sizes, strict=True)
    ]
