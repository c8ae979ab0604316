"""Tensors stored in FP8 with a scale for each block, or in MXFP4, widened as they are read."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jshard.models.family import Settings, require
from jshard.models.hub.safetensors_files import Stored
from jshard.utils.errors import ShardingError

_FP8 = ("F8_E4M3", "F8_E5M2")
_MXFP4_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class _Scaled(Stored):
    """Its own fields say what it stands for."""

    values: Stored
    scales: Stored
    is_quantized = True


@dataclasses.dataclass(frozen=True)
class _Fp8(_Scaled):
    block: tuple[int, int]

    def map(self, first: slice = slice(None)) -> np.ndarray:
        if len(self.shape) == 2 and first != slice(None):
            return self.map()[first]
        scales = self.scales.map().reshape(*self.shape[:-2], *_grid(self.shape, self.block))[first]
        if scales.dtype == np.uint8:  # Exponents alone.
            scales = scales.view(jnp.float8_e8m0fnu)
        rows, columns = (
            np.arange(n) // size for n, size in zip(self.shape[-2:], self.block, strict=True)
        )
        wide = self.values.map(first).astype(np.float32)
        wide *= scales.astype(np.float32)[..., rows, :][..., columns]
        return wide


@dataclasses.dataclass(frozen=True)
class _Mxfp4(_Scaled):
    """Stored as `[experts, outputs, blocks of inputs, 16]`, with a byte's low half first."""

    def map(self, first: slice = slice(None)) -> np.ndarray:
        numbers = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
        pairs = np.stack([np.tile(numbers, 16), np.repeat(numbers, 16)], -1)
        packed, exponents = self.values.map(first), self.scales.map(first)
        wide = np.empty(
            (*packed.shape[:2], self.shape[1]), jnp.bfloat16
        )  # which holds them exactly
        for out, own, exponent in zip(wide, packed, exponents, strict=True):
            scaled = np.ldexp(pairs[own], exponent.astype(np.int32)[..., None, None] - 127)
            out[...] = scaled.reshape(out.shape)
        return wide.swapaxes(1, 2)


def read_quantization(settings: Settings) -> Settings:
    """Its quantization_config, which is empty if it has none."""
    stated = settings.get("quantization_config") or {}
    if stated and stated.get("quant_method") not in ("fp8", "mxfp4"):
        raise ShardingError(
            f"quantization_config has the quant_method {stated.get('quant_method')!r}, and jshard "
            "reads only 'fp8' and 'mxfp4'. Use the model's unquantized checkpoint"
        )
    require(stated, "activation_scheme", "dynamic", "static", None)
    block = stated.get("weight_block_size") or (1, 1)
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        raise ShardingError(f"weight_block_size is {block!r}, and must be two sizes")
    return stated


def widened(found: dict[str, Stored], quantization: Settings) -> dict[str, Stored]:
    """By name, with one tensor in place of each quantized one and its scales."""
    tensors = dict(found)
    for name, stored in found.items() if quantization else ():
        if stored.dtype in _FP8 and f"{name}_scale_inv" in found:
            scales = tensors.pop(f"{name}_scale_inv")
            tensors[name] = _fp8(stored, scales, quantization.get("weight_block_size"))
        elif (
            name.endswith("_blocks") and (own := name.removesuffix("_blocks")) + "_scales" in found
        ):
            tensors[own] = _mxfp4(own, tensors.pop(name), tensors.pop(f"{own}_scales"))
        elif name.endswith("activation_scale"):  # Activations are not quantized here.
            del tensors[name]
    return tensors


def _fp8(values: Stored, scales: Stored, block: Any) -> Stored:
    shape, grid = values.shape, math.prod(scales.shape)
    is_whole = not block or grid == math.prod(shape[:-2])  # One scale for each matrix.
    block = shape[-2:] if is_whole else tuple(block)
    if len(shape) < 2 or grid != math.prod((*shape[:-2], *_grid(shape, block))):
        raise ShardingError(
            f"{scales.name} has shape {scales.shape}, which is not one scale for each block of "
            f"{block} in {shape}. Check weight_block_size in config.json."
        )
    return _Fp8(values.path, values.name, "BF16", shape, 0, 0, values, scales, block)


def _grid(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-n // size) for n, size in zip(shape[-2:], block, strict=True))


def _mxfp4(name: str, values: Stored, scales: Stored) -> Stored:
    is_packed = values.shape == (*scales.shape, _MXFP4_BLOCK // 2) and len(scales.shape) == 3
    if not is_packed or (values.dtype, scales.dtype) != ("U8", "U8"):
        raise ShardingError(
            f"{values.name} is {values.dtype} {values.shape} and {scales.name} is {scales.dtype} "
            f"{scales.shape}. MXFP4 has 16 bytes and one exponent for each block of a stack."
        )
    experts, outputs, blocks = scales.shape
    shape = experts, blocks * _MXFP4_BLOCK, outputs
    return _Mxfp4(values.path, name, "BF16", shape, 0, 0, values, scales)
