"""Training in PyTorch on one device: torch.compile, its fastest attention and fused AdamW."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.peers import torch_model
from jshard.scripts.bench.timing import Step, process_bytes, time_training
from jshard.scripts.job import Job
from jshard.scripts.optimizers import DECAYED

_GPU_ATTENTION = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)


def measure(case: Case, folder: Path) -> dict[str, Any]:
    device, job = device_of(case), case.outline()
    backend = _fastest_attention(job) if device == "cuda" else SDPBackend.FLASH_ATTENTION
    step = make_step(job, device)
    with sdpa_kernel(backend):
        figures = time_training(step, np.load(folder / "tokens.npy"))
    return {**figures, "peak_bytes": peak_bytes(device), "notes": {"attention": backend.name}}


def device_of(case: Case) -> str:
    jax.config.update("jax_platforms", "cpu")  # JAX gives only shapes here, and takes no memory.
    return "cpu" if case.flags.get("cpu_devices") else "cuda"


def peak_bytes(device: str) -> int:
    return torch.cuda.max_memory_allocated() if device == "cuda" else process_bytes()


def make_step(job: Job, device: str, compile: Callable[..., Any] = torch.compile) -> Step:
    config, dtype = job.config, getattr(torch, job.plan.compute_dtype.name)
    outer, layers = torch_model.convert(config, inputs.weights(job.plan), device=device)
    named = [(name, x.requires_grad_()) for group in (outer, *layers) for name, x in group.items()]
    groups = [
        {
            "params": [x for name, x in named if name.endswith(DECAYED) == is_decayed],
            "weight_decay": inputs.WEIGHT_DECAY * is_decayed,
        }
        for is_decayed in (True, False)
    ]
    optimizer: Any = torch.optim.AdamW(groups, inputs.LEARNING_RATE, inputs.BETAS, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / inputs.WARM_UP_STEPS)
    )
    rope = torch_model.rope_table(config, job.seq, device)
    positions = torch.arange(job.seq, device=device)

    # One compiled block serves every layer.
    compiled = functools.partial(compile, fullgraph=True, dynamic=False)
    embed = compiled(lambda tokens: torch_model.embed(outer, tokens, positions, dtype))

    @compiled
    def block(w: torch_model.Weights, *terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = functools.reduce(torch.add, terms)
        return torch_model.block(config, w, x, rope, torch_model.causal_attention)

    @compiled
    def head_loss(tokens: torch.Tensor, x: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        targets = functional.pad(tokens[:, 1:], (0, 1), value=-100)  # which is ignored
        logits = torch_model.logits(config, outer, x + update)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def step(batch: np.ndarray) -> Callable[[], float]:
        tokens = torch.from_numpy(batch).long()
        tokens = tokens.pin_memory().to(device, non_blocking=True) if device == "cuda" else tokens
        terms = (embed(tokens),)
        for layer in layers:
            terms = block(layer, *terms)
        loss = head_loss(tokens, *terms)
        loss.backward()
        # The fused kernel divides by grad_scale, so clipping needs no pass of its own.
        norm = torch.nn.utils.get_total_norm([x.grad for _, x in named if x.grad is not None])
        optimizer.grad_scale = (norm / inputs.CLIP_NORM).clamp(min=1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return _reader(loss.detach())

    return step


def _reader(loss: torch.Tensor) -> Callable[[], float]:
    """A function that waits for `loss`, and not for what is queued after it."""
    if not loss.is_cuda:
        return loss.item
    copy, done = loss.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def read() -> float:
        done.synchronize()
        return copy.item()

    return read


def _fastest_attention(job: Job) -> SDPBackend:
    config: Any = job.config
    dtype = getattr(torch, job.plan.compute_dtype.name)
    kv_heads = getattr(config, "kv_heads", config.heads)
    q, k, v = (
        torch.randn(job.batch, job.seq, heads, config.head_dim, dtype=dtype, device="cuda")
        .requires_grad_()
        .transpose(1, 2)
        for heads in (config.heads, kv_heads, kv_heads)
    )
    seconds = {}
    for backend in _GPU_ATTENTION:
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):  # It may not fit the shapes.
            for repeats in (3, 20):
                started = time.perf_counter()
                for _ in range(repeats):
                    out = torch_model.causal_attention(q, k, v)
                    torch.autograd.grad(out, (q, k, v), out)
                torch.cuda.synchronize()
            seconds[backend] = time.perf_counter() - started
    return min(seconds, key=seconds.__getitem__, default=SDPBackend.EFFICIENT_ATTENTION)
