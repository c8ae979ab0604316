"""MaxText's own train step, compiled or timed: `python maxtext_step.py FOLDER`.

It runs in MaxText's environment, so it imports nothing of jshard's. It reads maxtext.json in the
folder, and writes maxtext-answer.json there.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then asks nothing of Google Cloud.

import jax
import numpy as np
from flax import linen
from jax.experimental import topologies
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding, train_utils


def _config(request: dict[str, Any]) -> Any:
    settings = request["settings"]
    has_engine = importlib.util.find_spec("transformer_engine") and not request["topology"]
    if settings["attention"] == "cudnn_flash_jax" and has_engine:
        settings["attention"] = "cudnn_flash_te"  # Its quicker attention, which needs a GPU.
    base = Path(pyconfig.__file__).with_name("base.yml")
    return pyconfig.initialize(["", str(base), *(f"{k}={v}" for k, v in settings.items())])


def _lowered(config: Any, mesh: jax.sharding.Mesh) -> Any:
    arguments, _, state_layout, _, model = train_compile.get_shaped_inputs(mesh, config)
    weights, state_layout = sharding.maybe_update_params_sharding_with_opt(config, state_layout)
    step, inputs, outputs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step,
        sharding.get_input_data_sharding(config, mesh),
        state_layout,
        model,
        config,
        weights,
    )
    options = {"static_argnums": static, "donate_argnums": donated}
    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        jitted = jax.jit(step, in_shardings=inputs, out_shardings=outputs, **options)
        return jitted.lower(*arguments)


def _compile(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    devices = topologies.get_topology_desc(platform="cuda", **request["topology"]).devices
    config = _config(request)
    sizes = [request["mesh"].get(name, 1) for name in config.mesh_axes]
    mesh = jax.sharding.Mesh(np.reshape(devices, sizes), config.mesh_axes)
    with contextlib.ExitStack() as stack:
        # JAX asks these of the attached GPU, and there is none.
        checks = "jax._src.cudnn.fused_attention_stablehlo"
        stack.enter_context(mock.patch(f"{checks}.check_cudnn_version", return_value=92600))
        stack.enter_context(mock.patch(f"{checks}.check_compute_capability", return_value=True))
        stack.enter_context(
            mock.patch(f"{checks}.is_cuda_compute_capability_equal", return_value=False)
        )
        compiled = _lowered(config, mesh).compile(request["options"])
    (folder / "maxtext.hlo").write_text(compiled.as_text())
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"peak_bytes": held + sizes.temp_size_in_bytes, "attention": str(config.attention)}


def _measure(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = _config(request)
    started = time.perf_counter()
    found = train_utils.setup_train_loop(config, None)
    mesh = next(x for x in found if isinstance(x, jax.sharding.Mesh))
    state, step = _state_of(found[-1]), _lowered(config, mesh).compile(request["options"])
    layout, ends, waiting = sharding.get_input_data_sharding(config, mesh), [], None
    for tokens in np.load(folder / "tokens.npy").astype(np.int32):
        state, metrics = step(state, jax.device_put(_batch(tokens), layout))
        jax.block_until_ready(waiting)  # The next step is queued first, as for every contender.
        waiting = metrics
        ends.append(time.perf_counter() - started)
    peaks = [(x.memory_stats() or {}).get("peak_bytes_in_use") for x in jax.local_devices()]
    return {
        "ends": ends[1:],
        "loss": float(metrics["scalar"]["learning/loss"]),
        "peak_bytes": max(filter(None, peaks), default=None),
        "attention": str(config.attention),
    }


def _state_of(trained: Any) -> Any:
    from flax import nnx

    return trained if isinstance(trained, nnx.State) else nnx.state(trained)


def _batch(tokens: np.ndarray) -> dict[str, np.ndarray]:
    ones = np.ones_like(tokens)
    batch = {"inputs": tokens, "targets": np.roll(tokens, -1, 1)}
    batch |= {f"{name}_position": ones.cumsum(1, dtype=np.int32) - 1 for name in [*batch]}
    return batch | {"inputs_segmentation": ones, "targets_segmentation": ones}


if __name__ == "__main__":
    _folder = Path(sys.argv[1])
    _request = json.loads((_folder / "maxtext.json").read_bytes())
    if _request["cpu_devices"]:
        jax.config.update("jax_num_cpu_devices", _request["cpu_devices"])
    _answer = (_compile if _request["topology"] else _measure)(_request, _folder)
    _answer |= {name: importlib.metadata.version(name) for name in ("maxtext", "jax")}
    (_folder / "maxtext-answer.json").write_text(json.dumps(_answer))
