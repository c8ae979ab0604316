"""The process that runs one case: `python -m jshard.scripts.bench.worker FOLDER`."""

import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import jax

from jshard.hardware.profiles import hardware_of
from jshard.models.finetuning.devices import attached_mesh, simulate_by_default
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.jobs import default_dtype
from jshard.scripts.launching import HostFlags, joined
from jshard.trainer.ranks import Rank

# By name, so that a process imports only its own framework.
CONTENDERS = {
    "jshard": "training:measure_jshard",
    "jax": "training:measure_jax",
    "torch": "peers.torch_train:measure",
    "torch-fsdp": "peers.torch_fsdp:measure",
    "maxtext": "peers.maxtext:measure",
    "start": "training:measure_start",
    "forward": "decoding:measure_forward",
    "decode": "decoding:measure_decode",
    "torch-decode": "peers.torch_decode:measure",
}
PREDICTORS = {
    "jshard": "training:predict_jshard",
    "jax": "training:predict_jax",
    "maxtext": "peers.maxtext:predict",
    "forward": "decoding:predict_forward",
    "decode": "decoding:predict_decode",
}


def _attached(cpu_devices: int | None) -> dict[str, Any]:
    mesh = attached_mesh(JobFlags(cpu_devices=cpu_devices))
    device = mesh.devices.flat[0]
    profile = hardware_of(device)
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": mesh.size,
        "processes": jax.process_count(),
        "peak_flops": profile and profile.peak_flops,
        "dtype": default_dtype(mesh),
        "runtime": " ".join(device.client.platform_version.split()),
    }


def _answer(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    jax.config.update("jax_enable_compilation_cache", False)
    if "case" not in request:
        return _attached(request["cpu_devices"])
    case, cluster = Case(**request["case"]), request["cluster"]
    name = (PREDICTORS if cluster else CONTENDERS)[case.contender]
    function = pkgutil.resolve_name(f"{__package__}.{name}")
    return function(case, ClusterFlags(**cluster) if cluster else folder)


if __name__ == "__main__":
    simulate_by_default()
    _folder = Path(sys.argv[1])
    _request = json.loads((_folder / "request.json").read_bytes())
    with joined(_request["rank"] and Rank(**_request["rank"]), HostFlags.peer_timeout):
        _result = _answer(_request, _folder)
    (_folder / "answer.json").write_text(json.dumps(_result))
