"""Llama and GPT-2 in PyTorch, with fused projections, as functions of dicts of weights."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from jshard.models.families.llama.model import LlamaConfig, rope_frequencies
from jshard.scripts.bench.peers.common import require_known
from jshard.scripts.bench.peers.torch_split import ALONE, Split

Weights = dict[str, torch.Tensor]
_FUSED = {"attn/qkv": ("attn/q", "attn/k", "attn/v"), "mlp/up": ("mlp/gate", "mlp/up")}


def convert(
    config: Any, arrays: Iterable[tuple[str, np.ndarray]], **placement: Any
) -> tuple[Weights, list[Weights]]:
    """The weights outside the layers, and each layer's, with matrices as `[outputs, inputs]`."""
    require_known(config)
    outer: Weights = {}
    layers: list[Weights] = [{} for _ in range(config.layers)]
    for path, array in arrays:
        x = torch.from_numpy(array).to(**placement)
        if path.endswith("kernel"):
            x = (x.flatten(0, -2) if path.endswith("o/kernel") else x.flatten(1)).T.contiguous()
        if path.startswith("layers/"):
            _, index, name = path.split("/", 2)
            layers[int(index)][name] = x.flatten() if name.endswith("bias") else x
        else:
            outer[path] = x
    for layer in layers:
        for fused, parts in _FUSED.items():
            for kind in ("kernel", "bias"):
                if found := [layer.pop(f"{p}/{kind}") for p in parts if f"{p}/{kind}" in layer]:
                    layer[f"{fused}/{kind}"] = torch.cat(found)
    return outer, layers


def rope_table(config: Any, length: int, device: Any) -> torch.Tensor | None:
    """`[length, 2, head_dim / 2]`: cosines and sines."""
    if not isinstance(config, LlamaConfig):
        return None
    angles = torch.arange(length)[:, None] * torch.from_numpy(rope_frequencies(config))
    return torch.stack([angles.cos(), angles.sin()], 1).to(device)


def embed(
    w: Weights, tokens: torch.Tensor, positions: torch.Tensor, dtype: Any, split: Split = ALONE
) -> torch.Tensor:
    table = w["embed/embedding"]
    if split.size == 1:
        x = functional.embedding(tokens, table)
    else:
        ids = tokens - split.rank * len(table)
        is_held = (ids >= 0) & (ids < len(table))
        # Tokens held elsewhere are spread over the rows, or their gradients would queue for one.
        x = split.scatter(functional.embedding(ids % len(table), table) * is_held[..., None])
    if "positions/embedding" in w:
        x = x + split.own(
            functional.embedding(positions, w["positions/embedding"]).expand(*tokens.shape, -1)
        )
    return x.to(dtype)


def block(
    config: Any,
    w: Weights,
    x: torch.Tensor,
    rope: torch.Tensor | None,
    attend: Callable[..., torch.Tensor],
    split: Split = ALONE,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The residual stream and its last update, left apart so that the sum fuses with a norm."""
    qkv = _linear(w, "attn/qkv", split.gather(norm(config, w, "attn_norm", x)))
    heads = qkv.unflatten(-1, (-1, config.head_dim))
    q_heads = config.heads // split.size
    kv_heads = (heads.shape[2] - q_heads) // 2
    q, k, v = heads.split([q_heads, kv_heads, kv_heads], 2)
    if rope is not None:
        q, k = _rotate(q, rope), _rotate(k, rope)
    attended = attend(*(y.transpose(1, 2) for y in (q, k, v)))
    x = x + _row_linear(w, "attn/o", attended.transpose(1, 2).flatten(2), split)
    h = _linear(w, "mlp/up", split.gather(norm(config, w, "mlp_norm", x)))
    if rope is None:
        return x, _row_linear(w, "mlp/down", functional.gelu(h, approximate="tanh"), split)
    gate, up = h.chunk(2, -1)
    return x, _row_linear(w, "mlp/down", functional.silu(gate) * up, split)


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)


def head(config: Any, w: Weights) -> torch.Tensor:
    return w["embed/embedding" if config.tied else "lm_head/kernel"]


def logits(config: Any, w: Weights, x: torch.Tensor) -> torch.Tensor:
    """In float32, over the padded vocabulary, with the padding at minus infinity."""
    padded = functional.linear(norm(config, w, "norm", x), head(config, w).to(x.dtype)).float()
    return padded.masked_fill(
        torch.arange(padded.shape[-1], device=x.device) >= config.vocabulary, -torch.inf
    )


def _linear(w: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    bias = w[f"{name}/bias"].to(x.dtype) if f"{name}/bias" in w else None
    return functional.linear(x, w[f"{name}/kernel"].to(x.dtype), bias)


def _row_linear(w: Weights, name: str, x: torch.Tensor, split: Split) -> torch.Tensor:
    """A projection whose inputs are split. Its bias is added once, after the sum."""
    if split.size == 1:
        return _linear(w, name, x)
    y = split.scatter(functional.linear(x, w[f"{name}/kernel"].to(x.dtype)))
    return y + w[f"{name}/bias"].to(x.dtype) if f"{name}/bias" in w else y


def norm(config: Any, w: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    shape, scale, eps = [config.width], w[f"{name}/scale"].to(x.dtype), config.norm_eps
    if f"{name}/bias" in w:
        return functional.layer_norm(x, shape, scale, w[f"{name}/bias"].to(x.dtype), eps)
    return functional.rms_norm(x, shape, scale, eps)


def _rotate(x: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    (a, b), (cos, sin) = x.float().chunk(2, -1), rope[:, None].unbind(2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
