"""How a checkpoint comes and goes so that a kill leaves no half, on a disk or in a bucket."""

import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jshard.checkpoints import storage, zarr_storage
from jshard.checkpoints.manifest import FILE, Manifest, list_steps, step_path, write_manifest
from jshard.utils.files import disk
from jshard.utils.files.buckets import as_os_errors, is_url
from jshard.utils.files.lease import Lease

# A process that was killed a moment ago may not have let go yet.
_LOCK_SECONDS = 3


class OnDisk:
    """A checkpoint is renamed after it is written, and before it is deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writer: Any = storage.Writer()
        self._lock: Any = None

    def claim(self) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = disk.lock(self.folder / "lock", _LOCK_SECONDS)
        return self._lock is not None

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def draft(self, step: int) -> Path:
        return step_path(self.folder, step).with_suffix(".partial")

    def publish(self, manifest: Manifest) -> None:
        draft = self.draft(manifest.step)
        write_manifest(draft, manifest)
        for path in [*draft.iterdir(), draft]:  # TensorStore syncs what is deeper.
            disk.sync(path)
        draft.rename(step_path(self.folder, manifest.step))
        disk.sync(self.folder)

    def withdraw(self, step: int) -> None:
        step_path(self.folder, step).rename(self.draft(step))

    def set_aside(self, damaged: Collection[int]) -> None:
        for path in (step_path(self.folder, step) for step in damaged):
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            if path.exists():
                path.rename(path.with_suffix(".damaged"))

    def remove_drafts(self) -> None:
        for path in self.folder.glob("step-*.partial*"):
            shutil.rmtree(path, ignore_errors=True)

    def require_claim(self) -> None:
        """A lock on a disk lasts as long as its process."""


class InBucket(OnDisk):
    """Nothing can be renamed, so a checkpoint's manifest is written last and deleted first."""

    folder: Any

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.writer = zarr_storage.Writer()

    def claim(self) -> bool:
        self._lock = Lease.take(self.folder)
        return self._lock is not None

    def draft(self, step: int) -> Path:
        return step_path(self.folder, step)

    def publish(self, manifest: Manifest) -> None:
        self.require_claim()
        write_manifest(self.draft(manifest.step), manifest)

    def withdraw(self, step: int) -> None:
        (self.draft(step) / FILE).unlink()

    def set_aside(self, damaged: Collection[int]) -> None:
        for path in (self.folder / self.draft(step).name for step in damaged):
            # The manifest goes first, so that no part of it is left to count.
            names = sorted(self.folder.fs.find(path.path), key=lambda x: not x.endswith(FILE))
            for name in names:
                self.folder.fs.mv(name, name.replace(path.path, f"{path.path}.damaged", 1))

    def remove_drafts(self) -> None:
        with contextlib.suppress(OSError), as_os_errors():
            self.require_claim()
            whole = set(map(self.draft, list_steps(self.folder)))
            for path in {x for x in self.folder.glob("step-*") if not x.suffix} - whole:
                self.folder.fs.rm(path.path, recursive=True)

    def require_claim(self) -> None:
        if not (self._lock and self._lock.is_held):
            raise OSError("another run took the folder over while this one was cut off from it")


def shelf_at(folder: Path) -> OnDisk:
    return InBucket(folder) if is_url(folder) else OnDisk(folder)
