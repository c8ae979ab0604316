"""MaxText as a contender: its own package, in the Python that JSHARD_MAXTEXT names."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jshard import ShardingError
from jshard.hardware.compile_only import ABSENT_GPU_OPTIONS, topology_of
from jshard.hardware.memory import claim_memory_share, usable_memory
from jshard.hardware.profiles import find_hardware
from jshard.inspection.compiled import thunks
from jshard.inspection.compiled.hlo import Module
from jshard.inspection.replay import Replay
from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.flags import ClusterFlags
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.peers.common import require_known
from jshard.scripts.bench.timing import WARM_UP_STEPS, spread

VARIABLE = "JSHARD_MAXTEXT"
_AXES = {"replica": "data", "data": "fsdp", "model": "tensor"}
# From its own recipe for H100s, configs/gpu/a3/llama_2_7b/1vm.sh in MaxText 0.2.5.
_XLA_FLAGS = {
    "gpu_enable_latency_hiding_scheduler": "true",
    "gpu_enable_triton_gemm": "false",
    "gpu_enable_command_buffer": "",
    "gpu_enable_highest_priority_async_stream": "true",
    "gpu_all_reduce_combine_threshold_bytes": 2**27,
    "gpu_all_gather_combine_threshold_bytes": 2**27,
    "gpu_reduce_scatter_combine_threshold_bytes": 2**26,
    "gpu_pipeline_all_gather": "on",
    "gpu_pipeline_reduce_scatter": "on",
    "gpu_pipeline_all_reduce": "on",
    "gpu_enable_while_loop_double_buffering": "true",
    "gpu_enable_all_gather_combine_by_dim": "false",
    "gpu_enable_reduce_scatter_combine_by_dim": "false",
    "disable_hlo_passes": "rematerialization",
}
_REMAT = {"none": "none", "minimal": "minimal_with_context", "matmuls": "minimal", "full": "full"}


def find_python() -> str:
    if python := shutil.which(os.environ.get(VARIABLE, "")):
        return python
    raise ShardingError(
        f"Set {VARIABLE} to the Python of an environment that has MaxText. docs/speed.md has how."
    )


def measure(case: Case, folder: Path) -> dict[str, Any]:
    claim_memory_share()
    answer = _ask(case, folder, None, {})
    ends = answer.pop("ends")
    figures = {"peak_bytes": answer.pop("peak_bytes"), "compile_s": ends[0], "notes": answer}
    return spread(np.diff(ends)[WARM_UP_STEPS - 1 :]) | figures


def predict(case: Case, cluster: ClusterFlags) -> dict[str, Any]:
    """Its compiled program, replayed at the prices that jshard's is."""
    hardware = find_hardware(cluster.hardware or "h100")
    with tempfile.TemporaryDirectory() as scratch:
        options = ABSENT_GPU_OPTIONS | thunks.dump_options(scratch)
        answer = _ask(case, Path(scratch), topology_of(hardware, case.devices), options)
        module = Module((Path(scratch) / "maxtext.hlo").read_text())
        replay = Replay(module, _sizes(case), hardware, plan=thunks.read_dump(scratch))
    peak, sustained = (
        answer.pop("peak_bytes"),
        hardware.sustained_seconds(replay.now, replay.overlapped),
    )
    times = {"exposed_ms": 1e3 * sum(replay.waits.values()), "sustained_step_ms": 1e3 * sustained}
    return {
        "status": "ok" if peak <= usable_memory(hardware, []) else "out of memory",
        "step_ms": 1e3 * replay.now,
        "peak_bytes": peak,
        "notes": answer | times | {"unpriced": len(replay.unpriced)},
    }


def _sizes(case: Case) -> dict[str, int]:
    given = parse_mesh(case.flags["mesh"])
    return {theirs: given.get(ours, 1) for ours, theirs in _AXES.items()}


def _ask(case: Case, folder: Path, topology: Any, options: dict[str, Any]) -> dict[str, Any]:
    cpu_devices = case.flags.get("cpu_devices")
    request: dict[str, Any] = {
        "settings": _settings(case, folder, bool(topology)),
        "mesh": _sizes(case),
    }
    request |= {"topology": topology, "options": options, "cpu_devices": cpu_devices}
    (folder / "maxtext.json").write_text(json.dumps(request))
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    environment["XLA_FLAGS"] = " ".join(f"--xla_{name}={x}" for name, x in _XLA_FLAGS.items())
    if topology or cpu_devices:
        environment["JAX_PLATFORMS"] = "cpu"
    script = Path(__file__).with_name("maxtext_step.py")
    subprocess.run([find_python(), "-P", script, folder], env=environment, check=True)
    return json.loads((folder / "maxtext-answer.json").read_bytes())


def _settings(case: Case, folder: Path, is_absent: bool) -> dict[str, Any]:
    job, on_cpu = case.outline(), bool(case.flags.get("cpu_devices"))
    config: Any = job.config
    require_known(config)
    if config.model_type != "llama":
        raise ShardingError("The MaxText peer takes only Llamas. Choose another --model.")
    sizes = {f"ici_{name}_parallelism": size for name, size in _sizes(case).items()}
    # With no devices, MaxText takes their number from the name of a kind of host.
    hosts: Any = {
        "compile_topology": "a3",
        "compile_topology_num_slices": max(1, case.devices // 8),
    }
    return {
        **(hosts if is_absent else sizes),
        "run_name": "bench",
        "base_output_directory": str(folder),
        "hardware": "cpu" if on_cpu else "gpu",
        "skip_jax_distributed_system": True,
        "enable_checkpointing": False,
        "dataset_type": "synthetic",
        "packing": False,
        "decoder_block": "llama2",
        "base_emb_dim": config.width,
        "base_mlp_dim": config.mlp_width,
        "base_num_decoder_layers": config.layers,
        "base_num_query_heads": config.heads,
        "base_num_kv_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocabulary,
        "logits_via_embedding": config.tied,
        "enable_dropout": False,
        "per_device_batch_size": job.batch
        / (8 * hosts["compile_topology_num_slices"] if is_absent else case.devices),
        "max_target_length": job.seq,
        "dtype": case.flags["dtype"],
        "attention": "dot_product" if on_cpu else "cudnn_flash_jax",
        "scan_layers": case.flags.get("scan", False),
        "remat_policy": _REMAT[case.flags["remat"]],
    }
