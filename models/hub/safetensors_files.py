"""The tensors in a safetensors file, mapped rather than read."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import safetensors

from jshard import ShardingError
from jshard.utils.files import disk
from jshard.utils.files.buckets import is_url

# Those that a weight can have.
DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F64": jnp.float64}
_EVERY_DTYPE: dict[str, Any] = {
    **DTYPES,
    **{f"{kind}{bits}": f"{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": bool,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_NAMED = 5
_BLOCK_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Stored:
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    is_quantized: ClassVar[bool] = False

    def map(self, first: slice = slice(None)) -> np.ndarray:
        """Only the pages that are touched are read, and they are let go with the array.

        `first` is a part of the first dimension.
        """
        if (dtype := _EVERY_DTYPE.get(self.dtype)) is None:
            raise ShardingError(
                f"{self.name} in {self.path} is {self.dtype}, which jshard cannot read."
            )
        if self.start == self.end:
            return np.zeros(self.shape, dtype)
        if is_url(self.path):
            return self.view(lambda whole: whole[first] if self.shape else whole)
        whole = np.memmap(self.path, dtype, "r", self.start, self.shape)
        return whole[first] if self.shape else whole

    def view(self, cut: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`cut` of the tensor. Of a bucket, only the bytes between its ends are fetched."""
        if not is_url(self.path) or self.start == self.end:
            return cut(self.map())
        content, missing = _blank(self)
        whole = content.view(_EVERY_DTYPE[self.dtype]).reshape(self.shape)
        low, high = 0, len(content)
        if np.may_share_memory(part := cut(whole), content):
            low, high = (x - content.ctypes.data for x in np.lib.array_utils.byte_bounds(part))
        file = disk.Ranges(self.path)
        for start in sorted(x for x in missing if low - _BLOCK_BYTES < x < high):
            stop = min(start + _BLOCK_BYTES, len(content))
            content[start:stop] = np.frombuffer(
                file.read(self.start + start, self.start + stop), "u1"
            )
            missing.remove(start)
        return cut(whole)


@functools.lru_cache(2)  # A host's devices each ask for their part of one tensor.
def _blank(stored: Stored) -> tuple[np.ndarray, set[int]]:
    """Room for it, which takes no memory until it is written, and the blocks that it lacks."""
    size = stored.end - stored.start
    return np.zeros(size, np.uint8), set(range(0, size, _BLOCK_BYTES))


def read_header(path: Path) -> list[Stored]:
    """safetensors checks the file, but neither gives offsets nor names what a short file lacks."""
    try:
        with disk.open_small(path) as file:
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
        if is_url(path):  # safetensors checks only a local file.
            known = (x for x in tensors if x.dtype in _EVERY_DTYPE)
            if any(x.start < 8 + length or x.end - x.start != _bytes_of(x) for x in known):
                raise ValueError("its offsets do not fit its shapes")
            return tensors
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


def _bytes_of(stored: Stored) -> int:
    return math.prod(stored.shape) * np.dtype(_EVERY_DTYPE[stored.dtype]).itemsize


def listed(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] * (len(items) > _MOST_NAMED)
    return separator.join([*items[:_MOST_NAMED], *more])
