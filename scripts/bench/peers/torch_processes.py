"""One PyTorch process for each device of this host, as torchrun would start them."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing


def run_on_each(function: Callable[..., Any], args: Any, count: int, device: str) -> list[Any]:
    """What `function(*args)` gives in each process, which must be JSON.

    When one process fails, the others are ended and its error is raised.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(_run, (function, args, count, device, folder), count)
        return [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(count)]


def _run(
    rank: int, function: Callable[..., Any], args: Any, count: int, device: str, folder: Path
) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    gpu = torch.device("cuda", rank) if device == "cuda" else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    dist.init_process_group(
        "gloo" if gpu is None else "nccl",
        (folder / "rendezvous").as_uri(),
        world_size=count,
        rank=rank,
        device_id=gpu,
    )
    (folder / f"{rank}.json").write_text(json.dumps(function(*args)))
    dist.barrier()  # None may close its connections while another still reads from them.
    dist.destroy_process_group()
