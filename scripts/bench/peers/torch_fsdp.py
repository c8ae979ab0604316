"""Training in PyTorch on several devices: FSDP2, alone or around tensor parallelism."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.job import Job
from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.peers import torch_model, torch_train
from jshard.scripts.bench.peers.common import loss_scale
from jshard.scripts.bench.peers.torch_model import Weights
from jshard.scripts.bench.peers.torch_processes import run_on_each
from jshard.scripts.bench.peers.torch_split import Split, is_split
from jshard.scripts.bench.timing import Step


def measure(case: Case, folder: Path) -> dict[str, Any]:
    """Every step ends in a collective, so the first process's times are those of all."""
    found = run_on_each(_measure, (case, folder), case.devices, torch_train.device_of(case))
    return {**found[0], "peak_bytes": max(figures["peak_bytes"] for figures in found)}


def _measure(case: Case, folder: Path) -> dict[str, Any]:
    device, job, sizes = torch_train.device_of(case), case.outline(), parse_mesh(case.flags["mesh"])
    data, model = sizes["data"], sizes["model"]
    step = make_step(job, device, data, model, zero=case.flags["zero"])
    kernels = torch_train.fastest_attention(job, device, data, model)
    return torch_train.time_step(step, kernels, device, folder)


def make_step(
    job: Job,
    device: str,
    data: int,
    model: int,
    *,
    zero: int,
    compile: Callable[..., Any] = torch.compile,
) -> Step:
    """This process's step, which takes the global batch. `zero` is 2 or 3."""
    if job.batch % data or job.batch // data * job.seq % model:
        raise ValueError(f"{job.batch} x {job.seq} tokens do not split over {data} x {model}.")
    mesh = init_device_mesh(device, (data, model), mesh_dim_names=("data", "model"))
    split = Split(mesh.get_group("model"), model, mesh.get_local_rank("model"), job.seq)
    arrays = ((path, split.weight(path, x)) for path, x in inputs.weights(job.plan))
    root = _sharded_model(
        job,
        torch_train.make_stages(job, device, compile, split),
        *torch_model.convert(job.config, arrays, device=device),
        mesh["data"],
        zero,
    )
    named, scale = list(root.named_parameters()), loss_scale(job.plan.compute_dtype.name)
    update = torch_train.make_update(named, scale)

    def step(batch: np.ndarray) -> Callable[[], float]:
        own = np.split(batch, data)[mesh.get_local_rank("data")]
        loss = root(torch_train.to_device(own, device))
        loss.backward()
        sums = torch.stack([_squared_norm(named, split), loss.detach() / (scale * data * model)])
        dist.all_reduce(sums)
        update(sums[0].sqrt())
        return torch_train.reader(sums[1])

    return step


class _Unit(torch.nn.Module):
    """Weights that FSDP gathers together, and the function that uses them.

    Only the function is compiled, so FSDP's hooks break no graph.
    """

    def __init__(self, weights: Weights, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        for name in list(weights):  # The caller's reference would keep the unsharded weight.
            self.register_parameter(name, torch.nn.Parameter(weights.pop(name)))

    def forward(self, *args: torch.Tensor) -> Any:
        return self.function(dict(self.named_parameters(recurse=False)), *args)


def _sharded_model(
    job: Job,
    stages: torch_train.Stages,
    outer: Weights,
    layers: list[Weights],
    mesh: DeviceMesh,
    zero: int,
) -> torch.nn.Module:
    """A tied table serves both ends of the model, so it stays in the root, gathered throughout."""
    dtype = getattr(torch, job.plan.compute_dtype.name)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype)  # as jshard's defaults
    units: list[Any] = [_Unit(layer, stages.block) for layer in layers]
    blocks = list(units)
    if not job.config.tied:
        tables = {name: outer.pop(name) for name in list(outer) if name.endswith("embedding")}
        units = [_Unit(tables, stages.embed), *blocks, _Unit(outer, stages.loss)]

    def run(w: Weights, tokens: torch.Tensor) -> torch.Tensor:
        embed, loss = units[0], units[-1]
        if job.config.tied:
            embed, loss = functools.partial(stages.embed, w), functools.partial(stages.loss, w)
        terms = (embed(tokens),)
        for block in blocks:
            terms = block(*terms)
        return loss(tokens, *terms)

    root = _Unit(outer, run)
    root.units = torch.nn.ModuleList(units)
    for unit in [*units, root]:
        # The backward pass begins with the last of them, which would be gathered again at once.
        is_kept = zero < 3 or unit in (blocks[-1], units[-1], root)
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=not is_kept)
    for unit, following in itertools.pairwise(units):
        unit.set_modules_to_forward_prefetch([following])
    return root


@torch.no_grad()
def _squared_norm(named: Sequence[tuple[str, Any]], split: Split) -> torch.Tensor:
    """This process's share of the gradient's, once it has made that gradient whole.

    A weight that is not split has seen only this process's tokens, so its gradient is summed over
    the tensor-parallel group, and then counted once.
    """
    shards = [x.grad.to_local() for name, x in named if split.size == 1 or is_split(name)]
    total = torch.nn.utils.get_total_norm(shards).square()
    if split.size == 1:
        return total
    copies = [x.grad.to_local() for name, x in named if not is_split(name)]
    summed = torch.cat([x.flatten() for x in copies])
    dist.all_reduce(summed, group=split.group)
    pieces = summed.split([x.numel() for x in copies])
    torch._foreach_copy_([x.view(-1) for x in copies], pieces)
    return total + summed.square().sum() / split.size
