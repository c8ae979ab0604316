"""One run's folder of checkpoints: who may write to it, and how each comes and goes."""

import concurrent.futures
import dataclasses
import json
import os
from typing import Any, Self

import jax

from jshard.checkpoints import storage
from jshard.checkpoints.arrays import slots_of
from jshard.checkpoints.checksums import checksums
from jshard.checkpoints.frozen import Fingerprint, MakeParams
from jshard.checkpoints.manifest import (
    Manifest,
    list_steps,
)
from jshard.checkpoints.reading import Restored, restore_newest
from jshard.checkpoints.retention import Retention, retention_of
from jshard.checkpoints.shelves import shelf_at
from jshard.step.state import TrainState
from jshard.utils.current_mesh import no_mesh
from jshard.utils.defaults import KEEP
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.files import disk
from jshard.utils.runtime import compile_cache, processes


class Checkpoints:
    """The newest `keep` checkpoints of a run, in a folder that no other live run may write to.

    Those of the steps that `keep_every` divides stay too, and so do the `keep_best` with the lowest
    `losses`, a dict by step for the caller to fill. Each that is not given is as the folder was
    last told. The folder may be a URL of `s3://` or `gs://`.

    Use it in a `with` block, or call `close`. On many hosts, every process makes every call, and
    all of them must see the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int = KEEP,
        keep_every: int | None = None,
        keep_best: int | None = None,
    ) -> None:
        require_count("keep", keep)
        for name, number in (("keep_every", keep_every), ("keep_best", keep_best)):
            if number not in (None, 0):
                require_count(name, number)
        self.folder = disk.named_path("folder", folder).absolute()
        self.losses: dict[int, float] = {}
        compile_cache.guard(jax.devices()[0])
        self._shelf = shelf_at(self.folder)
        self._pending: concurrent.futures.Future[None] | None = None
        self._steps, retention = processes.on_first(
            lambda: self._claim(keep, keep_every, keep_best)
        )
        self._retention = Retention(**retention)
        self._damaged: list[int] = []
        self._current: int | None = None  # the step that was last saved or restored
        self._is_closed = False
        if not all(processes.gather(any(self.folder.glob("lock*")))):
            self._release()
            raise ShardingError(f"Not every host sees {self.folder}. Use a shared file system.")

    @property
    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first."""
        return list(self._steps)

    def wants(self, step: int) -> bool:
        """Whether a checkpoint of this step would be a milestone, or among the best."""
        if self._retention.best and step in self.losses:
            self.wait()  # so that every process counts the same steps
        best = self._retention.best_of([*self._steps, step], self.losses)
        return step in best or self._retention.is_milestone(step)

    def require_claim(self) -> None:
        """On process 0, raise an OSError if another run has taken a bucket's folder over."""
        self._shelf.require_claim()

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
        if pending and pending.done():
            pending.result()  # The others may not be coming to hear of a failure.
        if pending:
            processes.on_each(pending.result)

    def prune(self) -> None:
        """Remove those that the newest of `losses` has pushed out. The next save would too."""
        self.wait()
        old, self._steps = self._steps, self._retention.kept(self._steps, self.losses)
        processes.on_first(lambda: self._remove(set(old) - set(self._steps)))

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
            self._shelf.writer.start(self._shelf.draft(step), arrays)
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from error
        losses = dict(self.losses)
        self._pending = processes.in_background(lambda: self._commit(manifest, losses))

    def _claim(self, keep: int, every: int | None, best: int | None) -> tuple[list[int], Any]:
        with disk.explained(f"write to {self.folder}"):
            is_claimed = self._shelf.claim()
        if not is_claimed:
            raise ShardingError(
                f"{self.folder} is in use by a run that is still alive. Stop that run, or use "
                "another folder."
            )
        steps = list_steps(self.folder)
        return steps, dataclasses.asdict(retention_of(self.folder, steps, keep, every, best))

    def _release(self) -> None:
        self._is_closed = True
        self._shelf.release()

    def _tidy(self) -> None:
        with disk.explained(f"write to {self.folder}"):
            self._shelf.require_claim()
            self._shelf.remove_drafts()
            self._shelf.set_aside(self._damaged)

    def _commit(self, manifest: Manifest, losses: dict[int, float]) -> None:
        step = manifest.step
        try:
            self._shelf.writer.finish()
            if processes.is_first():
                self._shelf.publish(manifest)
        except Exception as error:  # Orbax passes on whatever its writers raise.
            raise self._failure(step, error) from error
        old, self._current = [*self._steps, step], step
        self._steps = self._retention.kept(old, losses)
        if processes.is_first():
            self._remove(set(old) - set(self._steps))

    def _remove(self, expired: set[int]) -> None:
        with disk.explained(f"remove old checkpoints from {self.folder}"):
            for step in expired & set(list_steps(self.folder)):
                self._shelf.withdraw(step)
        self._shelf.remove_drafts()

    def _failure(self, step: int, error: Exception) -> ShardingError:
        self._shelf.remove_drafts()  # Give the space back.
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
