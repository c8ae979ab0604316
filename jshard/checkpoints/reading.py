"""Restore the newest whole checkpoint, in the layout that is asked for."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jshard.checkpoints import storage
from jshard.checkpoints.arrays import slots_of
from jshard.checkpoints.checksums import checksums
from jshard.checkpoints.frozen import MakeParams, held_by, take_frozen
from jshard.checkpoints.manifest import Damaged, Manifest, list_steps, read_manifest, step_path
from jshard.checkpoints.sources import Source, Stored, find_sources
from jshard.step.state import TrainState
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError, ShardingWarning
from jshard.utils.files import disk
from jshard.utils.runtime import processes
from jshard.utils.runtime.dispatch import paced


@dataclasses.dataclass(frozen=True)
class Restored:
    """What was given to `Checkpoints.save`."""

    step: int
    state: TrainState
    info: Any
    rng: jax.Array | None


def load(
    folder: str | os.PathLike[str],
    like: TrainState,
    *,
    step: int | None = None,
    frozen: MakeParams | None = None,
) -> Restored:
    """The newest whole checkpoint in `folder`, or that of `step`. It changes nothing there.

    `like` is a state or an `abstract_state`, on any mesh and ZeRO stage, scanned or not. With
    `like.replace(opt_state=None)` the optimizer's state is not read. If the checkpoint left its
    frozen weights out, `frozen()` is called for parameters that hold them, and they are checked.
    With no `frozen`, they are taken from `like`, if that holds arrays.
    """
    folder = disk.named_path("folder", folder).absolute()
    steps = processes.on_first(lambda: list_steps(folder))
    restored = restore_newest(folder, like, [s for s in steps if step in (None, s)], frozen)
    if restored is None:
        others = f" of step {step}. It has steps {', '.join(map(str, steps))}" if steps else ""
        raise ShardingError(f"{folder} has no checkpoint{others}.")
    return restored


def restore_newest(
    folder: Path, like: TrainState, steps: list[int], frozen: MakeParams | None
) -> Restored | None:
    for step in reversed(steps):
        path = step_path(folder, step)
        try:
            with no_mesh():  # The caller's may be the Explicit twin of the state's.
                return _restore(path, like, frozen or held_by(like))
        except Damaged as damage:
            message = f"The checkpoint {path} is damaged: {damage}."
        if step == steps[0]:
            raise ShardingError(
                f"{message} No whole one is left. Bring one back from a copy, or move {folder} "
                "away to start again."
            )
        warnings.warn(f"{message} Trying the one before it.", ShardingWarning, stacklevel=3)
    return None


def _restore(path: Path, like: TrainState, frozen: MakeParams | None) -> Restored:
    slots = slots_of(like)
    manifest = _agreed(lambda: read_manifest(path))
    stored = {
        name: entry
        for name, entry in manifest.arrays.items()
        if like.opt_state is not None or not name.startswith("opt_state")
    }
    try:
        sources = find_sources(slots, stored)
    except ShardingError as error:
        raise ShardingError(
            f"The checkpoint {path} is of a different model or optimizer: {error}. Restore it "
            "with those that it was saved with, or use another folder."
        ) from None
    left_out = {name for name, entry in stored.items() if entry.get("frozen")}
    leaves, unchanged = _frozen(path, [x for x in sources if left_out & {*x.names}], stored, frozen)
    sources = [source for source in sources if source.slots[0].name not in leaves]
    wanted = {name: x.read_as for x in sources for name in x.names if name not in left_out}
    arrays = _agreed(lambda: storage.read(path, wanted))
    for name, found in checksums(arrays).items():
        if found != stored[name]["checksum"]:
            raise Damaged(f"{name} has changed since it was written")
    arrays |= unchanged

    empty = (slot for slot in slots if slot.is_empty)
    leaves |= {s.name: s.from_stored(_zeros(s.plain)) for s in empty}
    for source in sources:  # Popped, so that no more than one stack is ever held twice.
        converted = source.convert([arrays.pop(name) for name in source.names])
        for slot, x in zip(source.slots, converted, strict=True):
            leaves[slot.name] = slot.from_stored(x)
    state = jax.tree.unflatten(jax.tree.structure(like), (leaves[slot.name] for slot in slots))
    return Restored(manifest.step, state, manifest.info, _rng(manifest))


def _frozen(
    path: Path, sources: Sequence[Source], stored: Stored, frozen: MakeParams | None
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    if not sources:
        return {}, {}
    if frozen is None:
        raise ShardingError(
            f"The checkpoint {path} holds only what was trained. To read it, pass frozen=, a "
            "function that returns the parameters that the run began with."
        )
    params = frozen()
    try:
        return take_frozen(sources, stored, params)
    except ShardingError as error:
        raise ShardingError(
            f"The checkpoint {path} was trained on a different base model: {error}. Give the "
            "base that the run began with."
        ) from None


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return paced(jnp.zeros_like(like, device=like.sharding))


def _agreed(read: Any) -> Any:
    """`read()`. Damage that only one process meets must turn them all back."""
    results = []

    def attempt() -> str | None:
        try:
            results.append(read())
        except Damaged as damage:
            return str(damage)
        return None

    for damage in filter(None, processes.on_each(attempt)):
        raise Damaged(damage)
    return results.pop()


def _rng(manifest: Manifest) -> jax.Array | None:
    if manifest.rng is None:
        return None
    data, impl = jnp.array(manifest.rng["data"], jnp.uint32), manifest.rng["impl"]
    return jax.random.wrap_key_data(data, impl=impl)
