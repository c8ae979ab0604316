"""Training in PyTorch on one device: torch.compile, its fastest attention and fused AdamW."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jshard.models.finetuning.job import Job
from jshard.models.finetuning.optimizers import DECAYED
from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.peers import torch_model
from jshard.scripts.bench.peers.common import loss_scale
from jshard.scripts.bench.peers.torch_loss import make_head_loss
from jshard.scripts.bench.peers.torch_model import Weights
from jshard.scripts.bench.peers.torch_split import ALONE, Split
from jshard.scripts.bench.timing import Step, process_bytes, time_training

_GPU_ATTENTION = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
_FALLBACK_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Stages(NamedTuple):
    """The model as compiled functions, each of a dict of weights and then of activations."""

    embed: Callable[..., torch.Tensor]
    block: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    loss: Callable[..., torch.Tensor]


def measure(case: Case, folder: Path) -> dict[str, Any]:
    device, job = device_of(case), case.outline()
    kernels = fastest_attention(job, device)
    return time_step(make_step(job, device), kernels, device, folder)


def time_step(step: Step, kernels: list[SDPBackend], device: str, folder: Path) -> dict[str, Any]:
    if device == "cuda":  # Setting up is no part of a step.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with sdpa_kernel(kernels):
        figures = time_training(step, np.load(folder / "tokens.npy"))
    attention = " or ".join(kernel.name for kernel in kernels)
    return {**figures, "peak_bytes": peak_bytes(device), "notes": {"attention": attention}}


def device_of(case: Case) -> str:
    jax.config.update("jax_platforms", "cpu")  # JAX gives only shapes here, and takes no memory.
    return "cpu" if case.flags.get("cpu_devices") else "cuda"


def peak_bytes(device: str) -> int:
    return torch.cuda.max_memory_allocated() if device == "cuda" else process_bytes()


def make_step(job: Job, device: str, compile: Callable[..., Any] = torch.compile) -> Step:
    outer, layers = torch_model.convert(job.config, inputs.weights(job.plan), device=device)
    named = [(name, x.requires_grad_()) for group in (outer, *layers) for name, x in group.items()]
    scale = loss_scale(job.plan.compute_dtype.name)
    stages, update = make_stages(job, device, compile), make_update(named, scale)

    def step(batch: np.ndarray) -> Callable[[], float]:
        tokens = to_device(batch, device)
        terms: tuple[torch.Tensor, ...] = (stages.embed(outer, tokens),)
        for layer in layers:
            terms = stages.block(layer, *terms)
        loss = stages.loss(outer, tokens, *terms)
        loss.backward()
        update(torch.nn.utils.get_total_norm([x.grad for _, x in named if x.grad is not None]))
        return reader(loss.detach() / scale)

    return step


def make_stages(job: Job, device: str, compile: Callable[..., Any], split: Split = ALONE) -> Stages:
    config, dtype = job.config, getattr(torch, job.plan.compute_dtype.name)
    rope = torch_model.rope_table(config, job.seq, device)
    positions = torch.arange(job.seq, device=device)
    compiled = functools.partial(compile, fullgraph=True, dynamic=False)
    scale = loss_scale(job.plan.compute_dtype.name)
    head_loss = make_head_loss(config.vocabulary, scale, split, compiled)

    @compiled
    def embed(w: Weights, tokens: torch.Tensor) -> torch.Tensor:
        return torch_model.embed(w, tokens, positions, dtype, split)

    @compiled  # once, for every layer
    def block(w: Weights, *terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = functools.reduce(torch.add, terms)
        return torch_model.block(config, w, x, rope, torch_model.causal_attention, split)

    @compiled
    def features(w: Weights, x: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        return split.gather(torch_model.norm(config, w, "norm", x + update))

    def loss(w: Weights, tokens: torch.Tensor, *terms: torch.Tensor) -> torch.Tensor:
        return head_loss(features(w, *terms), torch_model.head(config, w), tokens)

    return Stages(embed, block, loss)


def make_update(
    named: Sequence[tuple[str, torch.Tensor]], scale: float
) -> Callable[[torch.Tensor], None]:
    """AdamW's step, given the global norm of gradients that are `scale` times too large."""
    groups = [
        {
            "params": [x for name, x in named if name.endswith(DECAYED) == is_decayed],
            "weight_decay": inputs.WEIGHT_DECAY * is_decayed,
        }
        for is_decayed in (True, False)
    ]
    optimizer: Any = torch.optim.AdamW(
        groups, inputs.LEARNING_RATE, inputs.BETAS, inputs.EPSILON, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / inputs.WARM_UP_STEPS)
    )

    def update(norm: torch.Tensor) -> None:
        # The fused kernel divides by grad_scale, so clipping needs no pass of its own.
        optimizer.grad_scale = (norm / inputs.CLIP_NORM).clamp(min=scale)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return update


def to_device(batch: np.ndarray, device: str) -> torch.Tensor:
    tokens = torch.from_numpy(batch).long()
    return tokens.pin_memory().to(device, non_blocking=True) if device == "cuda" else tokens


def reader(loss: torch.Tensor) -> Callable[[], float]:
    """A function that waits for `loss`, and not for what is queued after it."""
    if not loss.is_cuda:
        return loss.item
    copy, done = loss.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def read() -> float:
        done.synchronize()
        return copy.item()

    return read


def fastest_attention(job: Job, device: str, data: int = 1, model: int = 1) -> list[SDPBackend]:
    """For one device of a mesh of these sizes."""
    if device != "cuda":
        return [SDPBackend.FLASH_ATTENTION]
    config: Any = job.config
    dtype = getattr(torch, job.plan.compute_dtype.name)
    kv_heads, batch = getattr(config, "kv_heads", config.heads), job.batch // data
    q, k, v = (
        torch.randn(batch, job.seq, heads // model, config.head_dim, dtype=dtype, device=device)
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
    return [min(seconds, key=seconds.__getitem__)] if seconds else _FALLBACK_ATTENTION
