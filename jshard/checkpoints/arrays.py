"""A state's leaves as a checkpoint holds them: by name, keys as integers, and with no padding."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jshard.sharding.offload import kept_like, on_device
from jshard.step.state import TrainState
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import leaves_with_paths

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One leaf of a state."""

    name: str
    leaf: Any  # an array, or a shape with a sharding
    plain: jax.ShapeDtypeStruct  # the same, but that a key is its integers
    kept: Shape  # the part that is not padding

    @property
    def is_empty(self) -> bool:
        """Orbax does not store an array of no elements."""
        return self.plain.size == 0

    def to_stored(self) -> jax.Array:
        x = jax.random.key_data(self.leaf) if _is_key(self.leaf) else self.leaf
        if self.kept == x.shape:
            return paced(x)
        return kept_like(paced(_trimmer(self.kept, x.sharding)(on_device(x))), x.sharding)

    def from_stored(self, x: jax.Array) -> jax.Array:
        if not _is_key(self.leaf):
            return x
        keys = jax.random.wrap_key_data(x, dtype=self.leaf.dtype)
        return paced(jax.device_put(keys, self.leaf.sharding))


def slots_of(state: TrainState) -> list[Slot]:
    if not isinstance(state, TrainState):
        raise ShardingError(
            f"A checkpoint holds a TrainState, not a {type(state).__name__}. Make one with "
            "jshard.init_state, or its shapes with jshard.abstract_state."
        )
    params = dict(leaves_with_paths(state.params))
    unpadded = getattr(state.params, "unpadded_shapes", {})
    padding = {path: (params[path].shape, tuple(shape)) for path, shape in unpadded.items()}
    slots = []
    for name, leaf in leaves_with_paths(state):
        if not isinstance(getattr(leaf, "sharding", None), NamedSharding):
            raise ShardingError(
                f"The state's {name} is not on a mesh. Put it there with jax.device_put."
            )
        plain = jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf
        plain = jax.ShapeDtypeStruct(plain.shape, plain.dtype, sharding=leaf.sharding)
        slots.append(Slot(name, leaf, plain, _kept(name, plain.shape, padding)))
    return slots


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _kept(name: str, shape: Shape, padding: Mapping[str, tuple[Shape, Shape]]) -> Shape:
    for path, (padded, true) in padding.items():
        if not name.endswith(f"/{path}"):
            continue
        if shape == padded:
            return true
        # Factored state has lost a dimension. Its size tells which is left, unless two are alike.
        sizes = {full: n for full, n in zip(padded, true, strict=True) if padded.count(full) == 1}
        return tuple(sizes.get(size, size) for size in shape)
    return shape


@functools.cache
def _trimmer(shape: Shape, sharding: NamedSharding) -> Any:
    """What is left of a dimension may not divide, so its axes go to any dimension that does."""
    wanted = dims_of(sharding.spec, len(shape))
    dims: list[list[str]] = [[] for _ in shape]
    left = list(shape)
    for home, axes in enumerate(wanted):
        for axis in axes:
            size = sharding.mesh.shape[axis]
            if fits := [i for i in (home, *range(len(shape))) if left[i] % size == 0]:
                dims[fits[0]].append(axis)
                left[fits[0]] //= size
    trimmed = NamedSharding(sharding.mesh, spec_of(dims))
    return jax.jit(lambda x: x[tuple(map(slice, shape))], out_shardings=trimmed)
