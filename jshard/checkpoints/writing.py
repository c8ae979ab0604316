"""One run's folder of checkpoints: who may write to it, and how each comes and goes."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import IO, Any, Self

import jax

from jshard.checkpoints import storage
from jshard.checkpoints.arrays import slots_of
from jshard.checkpoints.checksums import checksums
from jshard.checkpoints.frozen import Fingerprint, MakeParams
from jshard.checkpoints.manifest import (
    Damaged,
    Manifest,
    list_steps,
    read_manifest,
    step_path,
    write_manifest,
)
from jshard.checkpoints.reading import Restored, restore_newest
from jshard.step.state import TrainState
from jshard.utils.current_mesh import no_mesh
from jshard.utils.defaults import KEEP, is_given
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.files import disk
from jshard.utils.runtime import compile_cache, processes

# A process that was killed a moment ago may not have let go yet.
_LOCK_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Retention:
    newest: int  # how many
    through: int = -1  # Steps up to this one stay too.

    def kept(self, steps: list[int]) -> list[int]:
        newest = set(steps[-self.newest :])
        return [x for x in steps if x <= self.through or x in newest]


def retention_of(folder: Path, steps: list[int], keep: int) -> Retention:
    if is_given(keep):
        return Retention(int(keep))
    for step in reversed(steps):
        with contextlib.suppress(Damaged):
            if stored := read_manifest(step_path(folder, step)).keep:
                return Retention(**stored)
    # An earlier release wrote them. If there are more than its default, they were asked for.
    return Retention(int(keep), steps[-1] if len(steps) > keep else -1)


class Checkpoints:
    """The newest `keep` checkpoints of a run, in a folder that no other live run may write to.

    With no `keep`, it is the number that the folder was last given.

    Use it in a `with` block, or call `close`. On many hosts, every process makes every call, and
    all of them must see the folder.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = KEEP) -> None:
        require_count("keep", keep)
        self.folder = disk.named_path("folder", folder).absolute()
        compile_cache.guard(jax.devices()[0])
        self._lock: IO[bytes] | None = None
        self._writer = storage.Writer()
        self._pending: concurrent.futures.Future[None] | None = None
        self._steps, retention = processes.on_first(lambda: self._claim(keep))
        self._retention = Retention(**retention)
        self._damaged: list[int] = []
        self._current: int | None = None  # the step that was last saved or restored
        self._is_closed = False
        if not all(processes.gather((self.folder / "lock").exists())):
            self._release()
            raise ShardingError(f"Not every host sees {self.folder}. Use a shared file system.")

    @property
    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first."""
        return list(self._steps)

    def restore(self, like: TrainState, *, frozen: MakeParams | None = None) -> Restored | None:
        """The newest whole checkpoint, laid out like a state or an `abstract_state`, if any.

        A damaged one is passed over with a warning, and is renamed at the next save. `frozen` is as
        for `load`.
        """
        self.wait()
        restored = restore_newest(self.folder, like, self._steps, frozen)
        if restored:
            self._current = restored.step
            self._damaged += [step for step in self._steps if step > restored.step]
            self._steps = [step for step in self._steps if step <= restored.step]
        return restored

    def save(
        self,
        state: TrainState,
        *,
        info: Any = None,
        rng: jax.Array | None = None,
        frozen: Fingerprint | None = None,
    ) -> None:
        """Start to write `state`, which may be donated as soon as this returns.

        `info` is anything that JSON holds, such as the data's position and the configuration.
        `rng` is the key given to `make_train_step`. `frozen` is the `fingerprint` of weights that
        can be had again elsewhere: those that still match it are left out.
        """
        if self._is_closed:
            raise ShardingError(f"{self.folder} was closed. Make a new Checkpoints to save there.")
        with no_mesh():  # The caller's may be the Explicit twin of the state's.
            self._save(state, _as_json(info), _key_as_json(rng), frozen or {})

    def check(self) -> None:
        """Raise now if the save in the background has failed. It never waits."""
        if self._pending and self._pending.done() and self._pending.exception():
            self.wait()

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
            processes.on_first(lambda: None)  # The first process is the last to finish.

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._pending:  # The other processes may not be coming to `wait`.
            concurrent.futures.wait([self._pending])
            self._pending = None
        self.close()

    def _save(
        self, state: TrainState, info: Any, rng: dict[str, Any] | None, frozen: Fingerprint
    ) -> None:
        slots = slots_of(state)
        self.wait()
        step = int(state.step)
        if step == self._current:
            return
        if self._steps and step <= self._steps[-1]:
            raise ShardingError(
                f"Cannot save step {step}: {self.folder} already has step {self._steps[-1]}. "
                "Restore that first, or use another folder."
            )
        arrays = {slot.name: slot.to_stored() for slot in slots if not slot.is_empty}
        entries = {
            name: {"shape": arrays[name].shape, "dtype": arrays[name].dtype.name, "checksum": total}
            for name, total in checksums(arrays).items()
        }
        for name, total in frozen.items():
            if name in entries and entries[name]["checksum"] == total:
                entries[name]["frozen"] = True
                del arrays[name]
        manifest = Manifest(step, entries, rng, info, dataclasses.asdict(self._retention))
        processes.on_first(self._tidy)
        self._damaged = []
        try:
            self._writer.start(self._partial(step), arrays)
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from error
        self._pending = processes.in_background(lambda: self._commit(manifest))

    def _claim(self, keep: int) -> tuple[list[int], dict[str, int]]:
        with disk.explained(f"write to {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = disk.lock(self.folder / "lock", _LOCK_SECONDS)
        if self._lock is None:
            raise ShardingError(
                f"{self.folder} is in use by a run that is still alive. Stop that run, or use "
                "another folder."
            )
        steps = list_steps(self.folder)
        return steps, dataclasses.asdict(retention_of(self.folder, steps, keep))

    def _release(self) -> None:
        self._is_closed = True
        if self._lock:
            self._lock.close()

    def _partial(self, step: int) -> Path:
        return step_path(self.folder, step).with_suffix(".partial")

    def _tidy(self) -> None:
        self._remove_partials()
        with disk.explained(f"write to {self.folder}"):
            for path in (step_path(self.folder, step) for step in self._damaged):
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                if path.exists():
                    path.rename(path.with_suffix(".damaged"))

    def _remove_partials(self) -> None:
        for path in self.folder.glob("step-*.partial*"):
            shutil.rmtree(path, ignore_errors=True)

    def _commit(self, manifest: Manifest) -> None:
        """A checkpoint is renamed after writing and before deleting, so a kill leaves no half."""
        step, partial = manifest.step, self._partial(manifest.step)
        try:
            self._writer.finish()
            if processes.is_first():
                write_manifest(partial, manifest)
                for path in [*partial.iterdir(), partial]:  # TensorStore syncs what is deeper.
                    disk.sync(path)
                partial.rename(step_path(self.folder, step))
                disk.sync(self.folder)
        except Exception as error:  # Orbax passes on whatever its writers raise.
            raise self._failure(step, error) from error
        old, self._current = [*self._steps, step], step
        self._steps = self._retention.kept(old)
        if processes.is_first():
            with disk.explained(f"remove old checkpoints from {self.folder}"):
                for expired in set(old).difference(self._steps) & set(list_steps(self.folder)):
                    step_path(self.folder, expired).rename(self._partial(expired))
            self._remove_partials()

    def _failure(self, step: int, error: Exception) -> ShardingError:
        self._remove_partials()  # Give the space back.
        last = f"is of step {self._steps[-1]}" if self._steps else "does not exist yet"
        return ShardingError(
            f"Cannot save step {step} in {self.folder}: {storage.cause(error)}. The last whole "
            f"checkpoint {last}. Mend the cause, and resume."
        )


def _as_json(info: Any) -> Any:
    try:
        return json.loads(json.dumps(info))
    except (TypeError, ValueError) as error:
        raise ShardingError(f"A checkpoint's info must be what JSON holds: {error}.") from error


def _key_as_json(key: jax.Array | None) -> dict[str, Any] | None:
    if key is None:
        return None
    return {"impl": str(jax.random.key_impl(key)), "data": jax.random.key_data(key).tolist()}
