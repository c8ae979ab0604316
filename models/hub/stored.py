"""The tensors in a checkpoint's safetensors files, mapped rather than read."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jshard import ShardingError
from jshard.models.creation import find_family
from jshard.models.family import Family, Tensor
from jshard.models.layers.decoder import Config
from jshard.utils.files import hub as files

DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F64": jnp.float64}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Stored:
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def map(self) -> np.ndarray:
        """Only the pages that are touched are read, and they are let go with the array."""
        return np.memmap(self.path, DTYPES[self.dtype], "r", self.start, self.shape)


def find_tensors(source: files.Source, family: Family) -> dict[str, Stored]:
    """Each weight in the checkpoint, by its full name."""
    found: dict[str, Stored] = {}
    for stored in (each for path in files.weight_files(source) for each in read_header(path)):
        is_full = stored.name.startswith((family.prefix, "lm_head."))
        name = stored.name if is_full else family.prefix + stored.name
        if name in found:
            raise ShardingError(f"{name} is in both {found[name].path} and {stored.path}.")
        if not name.endswith(family.ignored):
            found[name] = stored
    return found


def narrowest_dtype(source: files.Source, config: Config) -> Any:
    """That which holds every tensor exactly."""
    found = find_tensors(source, find_family(config)).values()
    dtypes: list[Any] = [DTYPES[x.dtype] for x in found if x.dtype in DTYPES] or [jnp.float32]
    return functools.reduce(jnp.promote_types, dtypes)


def read_header(path: Path) -> list[Stored]:
    """safetensors checks the file, but neither gives offsets nor names what a short file lacks."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(_MAX_HEADER_BYTES, path.stat().st_size - 8):
                raise ValueError("it is cut short, or is not safetensors (a Git LFS pointer?)")
            header = json.loads(file.read(length))
        tensors = [
            Stored(
                path,
                name,
                x["dtype"],
                tuple(x["shape"]),
                *(8 + length + i for i in x["data_offsets"]),
            )
            for name, x in header.items()
            if name != "__metadata__"
        ]
        size = path.stat().st_size
        if cut := [x.name for x in sorted(tensors, key=lambda x: x.start) if x.end > size]:
            raise ValueError(f"it ends too soon, and so truncates {listed(cut, ', ')}")
        with safetensors.safe_open(path, framework="numpy"):
            return tensors
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise ShardingError(f"Cannot read {path}: {error}. Fetch the file again.") from error


def check_tensors(
    source: files.Source, found: Mapping[str, Stored], wanted: Iterable[Tensor]
) -> None:
    shapes = {tensor.name: tensor.shape for tensor in wanted}
    faults = [f"{name} is missing" for name in shapes if name not in found]
    for name, stored in found.items():
        if name not in shapes:
            faults.append(f"{name} is not a weight of this model")
        elif stored.shape != shapes[name]:
            faults.append(f"{name} has shape {stored.shape}, not {shapes[name]}")
        elif stored.dtype not in DTYPES:
            faults.append(f"{name} is {stored.dtype}, not one of {', '.join(DTYPES)}")
    if faults:
        raise ShardingError(
            f"The weights of {source} do not fit its config.json: {listed(faults, '; ')}."
        )


def are_equal(one: Stored, other: Stored) -> bool:
    """Compared a few rows at a time, so that neither is ever whole in memory."""
    if one.shape != other.shape or not DTYPES.keys() >= {one.dtype, other.dtype}:
        return False
    step = max(1, 2**22 // math.prod(one.shape[1:]))
    rows = (slice(start, start + step) for start in range(0, one.shape[0], step))
    return all(np.array_equal(one.map()[each], other.map()[each]) for each in rows)


def listed(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] * (len(items) > _MOST_NAMED)
    return separator.join([*items[:_MOST_NAMED], *more])
