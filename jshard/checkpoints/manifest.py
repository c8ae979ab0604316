"""A folder of checkpoints, and the file that says what each one holds."""

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any

from jshard.utils.errors import ShardingError
from jshard.utils.files.buckets import as_os_errors, is_url
from jshard.utils.files.disk import explained, replacing

# In version 3, which only a bucket gets, the arrays are in ZARR_FOLDER and not in Orbax's layout.
VERSION, ZARR_FOLDER = 3, "zarr"
FILE = "jshard.json"


class Damaged(Exception):
    """A checkpoint is not as it was written."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    arrays: dict[str, dict[str, Any]]  # by name: shape, dtype, checksum and, from 2, frozen
    rng: dict[str, Any] | None
    info: Any
    # A `Retention`, which earlier releases neither write nor need.
    keep: dict[str, Any] | None = None


def step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def list_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints were finished, oldest first."""
    with explained(f"read {folder}"):
        paths = list(folder.iterdir()) if folder.exists() else []
        named = (path for path in paths if re.fullmatch(r"step-[0-9]{8,}", path.name))
        return sorted(int(x.name[5:]) for x in named if not is_url(x) or _has_manifest(x))


def _has_manifest(path: Path) -> bool:
    """`exists` would take a failure for a no, and the checkpoint would be removed as a draft."""
    try:
        (path / FILE).stat()
    except FileNotFoundError:
        return False
    return True


def write_manifest(path: Path, manifest: Manifest) -> None:
    content = {
        "version": VERSION if is_url(path) else 2,
        "step": manifest.step,
        "arrays": manifest.arrays,
        "rng": manifest.rng,
        "info": manifest.info,
        "keep": manifest.keep,
    }
    with replacing(path / FILE) as file:
        file.write(json.dumps({**content, "crc32": _crc(content)}).encode())


def read_manifest(path: Path) -> Manifest:
    try:
        with as_os_errors():
            content = json.loads((path / FILE).read_bytes())
    except (OSError, ValueError) as error:
        if is_url(path) and not isinstance(error, ValueError | FileNotFoundError):
            raise ShardingError(f"Cannot read {path}: its server does not answer.") from None
        raise Damaged(f"its {FILE} cannot be read") from error
    if not isinstance(content, dict):
        raise Damaged(f"its {FILE} cannot be read")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise ShardingError(
            f"The checkpoint {path} has format version {content['version']}, and this jshard "
            f"reads up to {VERSION}. Upgrade jshard."
        )
    if content.pop("crc32", None) != _crc(content):
        raise Damaged(f"its {FILE} has changed since it was written")
    step, keep = content["step"], content.get("keep")
    return Manifest(step, content["arrays"], content["rng"], content["info"], keep)


def _crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
