"""Greedy decoding in PyTorch on one device: a static cache, torch.compile and CUDA graphs."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jshard.models.finetuning.job import Job
from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.peers import torch_model
from jshard.scripts.bench.peers.torch_train import device_of, peak_bytes
from jshard.scripts.bench.timing import COPY_BYTES, NEW_TOKENS, Decode, copy_rate, time_decoding

# Tuning by coordinate descent also turns a matmul of one row into a fused reduction.
_GPU_OPTIONS = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}


def measure(case: Case, folder: Path) -> dict[str, Any]:
    device = device_of(case)
    figures = time_decoding(make_decoder(case.outline(), device), np.load(folder / "tokens.npy"))
    figures["peak_bytes"] = peak_bytes(device)
    source = torch.randint(2**31, (COPY_BYTES // 4,), dtype=torch.int32, device=device)
    return {**figures, "copy_bytes_per_s": copy_rate(source.clone, lambda x: x[0].item())}


def make_decoder(job: Job, device: str, compile: Callable[..., Any] = torch.compile) -> Decode:
    config: Any = job.config
    dtype, slots = getattr(torch, job.plan.compute_dtype.name), job.seq + NEW_TOKENS - 1
    outer, layers = torch_model.convert(
        config, inputs.weights(job.plan), device=device, dtype=dtype
    )
    rope = torch_model.rope_table(config, slots, device)
    shape = (job.batch, getattr(config, "kv_heads", config.heads), slots, config.head_dim)
    caches = [[torch.zeros(shape, dtype=dtype, device=device) for _ in "kv"] for _ in layers]
    weights = [x for group in (outer, *layers) for x in group.values()]
    # A CUDA graph would otherwise copy these in on every call.
    for x in [*weights, *(x for cache in caches for x in cache)]:
        torch._dynamo.mark_static_address(x)

    def attend(cache: Any, positions: torch.Tensor, q: Any, k: Any, v: Any) -> torch.Tensor:
        cache[0][:, :, positions], cache[1][:, :, positions] = k, v
        if len(positions) > 1:
            return torch_model.causal_attention(q, k, v)
        is_seen = torch.arange(slots, device=device) <= positions[:, None]
        is_grouped = q.shape[1] != k.shape[1]
        return functional.scaled_dot_product_attention(
            q, cache[0], cache[1], is_seen, enable_gqa=is_grouped
        )

    def advance(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch_model.embed(outer, tokens, positions, dtype)
        angles = None if rope is None else rope[positions]
        for w, cache in zip(layers, caches, strict=True):
            attention = functools.partial(attend, cache, positions)
            x = torch.add(*torch_model.block(config, w, x, angles, attention))
        return torch_model.logits(config, outer, x[:, -1:]).argmax(-1), positions[-1:] + 1

    options = _GPU_OPTIONS if device == "cuda" else None
    compiled = compile(advance, fullgraph=True, dynamic=False, options=options)
    # For one row, what Inductor writes for attention beats a flash kernel, as gpt-fast found.
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    kernels = [SDPBackend.MATH] if job.batch == 1 else [*fused, SDPBackend.MATH]

    def step(*state: torch.Tensor) -> list[torch.Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            return [x.clone() for x in compiled(*state)]  # The graph reuses its outputs' memory.

    def decode(prompts: np.ndarray) -> Iterator[np.ndarray]:
        state = step(torch.from_numpy(prompts).long().to(device), torch.arange(job.seq).to(device))
        yield state[0].T.cpu().numpy()
        rest = []
        with sdpa_kernel(kernels, set_priority=True):
            for _ in range(NEW_TOKENS - 1):
                state = step(*state)
                rest.append(state[0])
        yield torch.cat(rest, 1).T.cpu().numpy()

    return decode
