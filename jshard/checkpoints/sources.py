"""Which stored arrays make each leaf of a state, when either side may have its layers stacked."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jshard.checkpoints.arrays import Slot
from jshard.sharding.offload import on_device
from jshard.sharding.specs import one_layer
from jshard.utils.errors import ShardingError
from jshard.utils.runtime.dispatch import paced

Stored = Mapping[str, Mapping[str, Any]]
# Adafactor keeps this shape in place of what it does not need, for a stack as for one layer.
_PLACEHOLDER = (1,)


@dataclasses.dataclass(frozen=True)
class Source:
    """Stored arrays, what to read each of them as, and the leaves that they become."""

    names: Sequence[str]
    read_as: jax.ShapeDtypeStruct
    slots: Sequence[Slot]

    def convert(self, arrays: list[jax.Array]) -> list[jax.Array]:
        wanted = self.slots[0].plain
        if self.read_as.shape == wanted.shape:  # Each leaf needs its own buffer, to be donated.
            return [arrays[0], *(paced(jnp.copy(arrays[0])) for _ in self.slots[1:])]
        change = jnp.stack if self.read_as.ndim < wanted.ndim else jnp.unstack
        arrays = [on_device(x) for x in arrays]
        changed = _jitted(change, wanted.sharding)(arrays if change is jnp.stack else arrays[0])
        layers = zip(jax.tree.leaves(paced(changed)), self.slots, strict=True)
        return [paced(jax.device_put(x, slot.plain.sharding)) for x, slot in layers]

    def as_stored(self, leaves: list[jax.Array]) -> list[jax.Array]:
        """The reverse of `convert`, from the leaves of a state."""
        pairs = zip(self.slots, leaves, strict=True)
        arrays = [dataclasses.replace(slot, leaf=x).to_stored() for slot, x in pairs]
        wanted = self.slots[0].plain
        if self.read_as.shape == wanted.shape:
            return [arrays[0]] * len(self.names)
        if self.read_as.ndim < wanted.ndim:
            return list(paced(_jitted(jnp.unstack, self.read_as.sharding)(arrays[0])))
        return [paced(_jitted(jnp.stack, self.read_as.sharding)(arrays))]


def find_sources(slots: Sequence[Slot], stored: Stored) -> list[Source]:
    """It raises unless every leaf is stored in its shape and dtype, and nothing else is."""
    slots = [slot for slot in slots if not slot.is_empty]
    by_name = {slot.name: slot for slot in slots}
    stored_layers = _stacks({x: stored[x]["shape"] for x in stored if x not in by_name})
    wanted_layers = _stacks({x: slot.kept for x, slot in by_name.items() if x not in stored})
    sources = [Source([s.name], s.plain, [s]) for s in slots if s.name in stored]
    for stack, names in stored_layers.items():
        if stack in by_name and stack not in stored:
            sources += _from_layers(names, by_name[stack], stored)
    for stack, names in wanted_layers.items():
        if stack in stored and stack not in by_name:
            sources.append(_from_stack(stack, [by_name[name] for name in names], stored))

    filled = {slot.name for source in sources for slot in source.slots}
    read = {name for source in sources for name in source.names}
    faults = [fault for source in sources for fault in _differences(source, stored)]
    faults += [f"it lacks {name}" for name in by_name if name not in filled]
    faults += [f"it also has {name}" for name in stored if name not in read]
    if faults:
        raise ShardingError("; ".join(faults[:3]))
    return sources


def _stacks(shapes: Mapping[str, Sequence[int]]) -> dict[str, list[str]]:
    """For each name that a stack of some of these arrays would have, their names in order."""
    lists: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for name in sorted(shapes):
        parts = name.split("/")
        for i, part in enumerate(parts):
            if part.isdecimal():
                lists["/".join(parts[:i]), "/".join(parts[i + 1 :])][int(part)] = name
    found, kinds = collections.defaultdict(list), _kinds_of_layers(lists, shapes)
    for (before, after), layers in lists.items():
        if max(layers) == len(layers) - 1:
            found[f"{before}/{after}".strip("/")] = [layers[i] for i in range(len(layers))]
        # The optimizer's trees end as the parameters' do.
        for own in (x for path, x in kinds.items() if before.endswith(path)):
            for i in sorted(layers.keys() & own.keys()):
                found[f"{before}/stack{own[i]}/{after}"].append(layers[i])
    return dict(found)


def _kinds_of_layers(
    lists: Mapping[tuple[str, str], Mapping[int, str]], shapes: Mapping[str, Sequence[int]]
) -> dict[str, dict[int, int]]:
    """By the path of a list whose layers' weights differ, the number of each layer's stack."""
    weights: Any = collections.defaultdict(lambda: collections.defaultdict(set))
    for (before, after), layers in lists.items():
        for i, name in layers.items() if before.startswith("params/") else ():
            weights[before.removeprefix("params")][i].add((after, *shapes[name]))
    found = {}
    for path, layers in weights.items():
        numbers: dict[frozenset[Any], int] = {}
        own = {i: numbers.setdefault(frozenset(layers[i]), len(numbers)) for i in sorted(layers)}
        if len(numbers) > 1:
            found[path] = own
    return found


def _from_layers(names: list[str], slot: Slot, stored: Stored) -> list[Source]:
    stack = slot.plain
    if tuple(stored[names[0]]["shape"]) == stack.shape == _PLACEHOLDER:
        return [Source(names, stack, [slot])]
    if stack.shape[:1] != (len(names),):
        return []
    layer = _respecified(stack, stack.shape[1:], one_layer(stack.sharding.spec))
    return [Source(names, layer, [slot])]


def _from_stack(name: str, slots: list[Slot], stored: Stored) -> Source:
    layer = slots[0].plain
    if tuple(stored[name]["shape"]) == layer.shape == _PLACEHOLDER:
        return Source([name], layer, slots)
    spec = PartitionSpec(None, *layer.sharding.spec)
    return Source([name], _respecified(layer, (len(slots), *layer.shape), spec), slots)


def _respecified(x: Any, shape: tuple[int, ...], spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding.update(spec=spec))


def _differences(source: Source, stored: Stored) -> Iterator[str]:
    slot, read_as = source.slots[0], source.read_as
    shape = slot.kept if read_as.shape == slot.plain.shape else read_as.shape
    for name in source.names:
        found = stored[name]["dtype"], tuple(stored[name]["shape"])
        if found != (read_as.dtype.name, shape):
            yield f"its {name} is {found[0]} {found[1]}, not {read_as.dtype.name} {shape}"


@functools.cache
def _jitted(change: Any, sharding: NamedSharding) -> Any:
    return jax.jit(change, out_shardings=NamedSharding(sharding.mesh, sharding.spec))
