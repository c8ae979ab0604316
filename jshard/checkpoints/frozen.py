"""Frozen weights, such as LoRA's base, of which a checkpoint holds only the checksums."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jshard.checkpoints.arrays import Slot, slots_of
from jshard.checkpoints.checksums import checksums
from jshard.checkpoints.sources import Source, Stored
from jshard.step.state import TrainState
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import PyTree, leaves_with_paths

Fingerprint = dict[str, int]
MakeParams = Callable[[], PyTree]


def fingerprint(state: TrainState, paths: Collection[str]) -> Fingerprint:
    """The checksums of the parameters at `paths`, for `Checkpoints.save(frozen=)`."""
    names = {f"params/{path}" for path in paths}
    slots = [slot for slot in slots_of(state) if slot.name in names and not slot.is_empty]
    with no_mesh():
        return checksums({slot.name: slot.to_stored() for slot in slots})


def held_by(like: TrainState) -> MakeParams | None:
    """Copies of a state's own parameters, unless it is only shapes or has been donated."""
    if all(isinstance(x, jax.Array) and not x.is_deleted() for x in jax.tree.leaves(like.arrays)):
        return lambda: jax.tree.map(lambda x: paced(x.copy()), like.arrays)
    return None


def take_frozen(
    sources: Sequence[Source], stored: Stored, params: PyTree
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """What was left out of `sources`, taken from `params` and checked against its checksums.

    It gives whole leaves, and then the unchanged layers of any stack whose other layers are stored.
    """
    given = {f"params/{path}": x for path, x in leaves_with_paths(params)}
    leaves: dict[str, jax.Array] = {}
    layers: dict[str, jax.Array] = {}
    for source in sources:
        found = {slot.name: _placed(given.get(slot.name), slot) for slot in source.slots}
        arrays = zip(source.names, source.as_stored(list(found.values())), strict=True)
        left_out = {name: x for name, x in arrays if stored[name].get("frozen")}
        for name, total in checksums(left_out).items():
            if total != stored[name]["checksum"]:
                raise ShardingError(f"{name} has other values")
        if len(left_out) == len(source.names):
            leaves |= found
        else:
            layers |= left_out
    return leaves, layers


def _placed(x: Any, slot: Slot) -> jax.Array:
    shape, dtype = slot.leaf.shape, slot.leaf.dtype
    if x is None or (np.shape(x), jax.typeof(x).dtype) != (shape, dtype):
        raise ShardingError(f"{slot.name} should be {dtype} {shape}")
    return paced(jax.device_put(x, slot.leaf.sharding))
