"""A few sharded steps, against the same steps on one device with no plan."""

from typing import Any

import jax
import numpy as np
import optax

import jshard
import jshard.models
from jshard.hardware.topology import devices_per_host
from jshard.scripts.check import common
from jshard.scripts.check.common import REPORT_IT, Outcome, Setup
from jshard.scripts.check.kinds.llama import Llama
from jshard.sharding.mesh import describe_sizes
from jshard.utils.runtime import processes
from jshard.utils.trees import PyTree, leaves_with_paths

ADVICE = (
    "Do not train here yet. Mend any check above that failed, and try again with XLA_FLAGS unset. "
    + REPORT_IT
)
# Of the loss, and of the change in each weight. The one device computes in float32.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (1e-2, 0.1), "float16": (1e-2, 0.1)}
LENGTH = 64
SIZES = {"layers": 2, "width": 256, "heads": 4, "head_dim": 64, "mlp_width": 512}
# Adam would hide a wrongly scaled gradient.
_RATE, _STEPS = 0.1, 2
# Float16 skips steps until its loss scale has come down.
_MOST_STEPS = 20


def check(setup: Setup) -> Outcome:
    return compare(sharded_llama(setup, scan=True), setup)


def compare(llama: Llama, setup: Setup) -> Outcome:
    plan, state = llama.plan, llama.initial_state()
    start = common.on_host(state.params, plan.mesh)
    batches: list[Any] = []
    losses = []
    while len(batches) < _STEPS and int(state.step.addressable_data(0)) < _MOST_STEPS:
        batch = llama.batch(2, LENGTH, seed=len(batches))
        state, metrics = llama.step(state, jshard.shard_batch(batch, plan))
        if not metrics["skipped"].addressable_data(0):
            batches.append(batch)
            losses.append(float(metrics["loss"].addressable_data(0)))
    if len(batches) < _STEPS:
        return Outcome(False, "The sharded step's loss or gradients are not finite.")
    if paths := [path for path in processes.gather(drifted(state)) if path]:
        return Outcome(False, f"The devices' copies of {paths[0]} have come to differ.")
    found = common.change(start, common.on_host(state.params, plan.mesh))
    plain_losses, end = _plain_steps(start, batches, setup.own_devices[0])

    path, error = common.worst(common.relative_errors(found, common.change(start, end)))
    loss_error = common.worst(common.relative_errors(losses, plain_losses))[1]
    figures = {"losses": losses, "one_device_losses": plain_losses, "worst_error": error}
    loss_limit, limit = TOLERANCES[str(plan.compute_dtype)]
    described = (
        f"{_STEPS} steps in {plan.compute_dtype} on {describe_sizes(dict(plan.mesh.shape))} differ "
        f"from float32 on one device by {loss_error:.1e} of the loss and {error:.1e} of"
    )
    if not (loss_error <= loss_limit and error <= limit):
        detail = f"{described} the change in {path}, where {loss_limit} and {limit} are allowed."
        return Outcome(False, detail, figures)
    alone = " With one device, nothing was sharded." if plan.mesh.size == 1 else ""
    return Outcome(True, f"{described} a weight's change at most.{alone}", figures)


def drifted(state: jshard.TrainState) -> str | None:
    """An array of which two of this process's devices hold the same part with different bits."""
    for path, x in leaves_with_paths(state):
        parts = {(str(s.index), np.asarray(s.data).tobytes()) for s in x.addressable_shards}
        if len(parts) > len({index for index, _ in parts}):
            return path
    return None


def sharded_llama(setup: Setup, scan: bool = False, **settings: Any) -> Llama:
    """ZeRO 3, and tensor parallelism too where there are devices for both."""
    has_pairs = len(setup.devices) > 2 and devices_per_host(setup.devices) % 2 == 0
    mesh = jshard.make_mesh(data=-1, model=2 if has_pairs else 1, devices=setup.devices)
    return Llama(mesh, optax.sgd(_RATE), {**SIZES, "scan": scan}, **settings)


def _plain_step(params: PyTree, batch: PyTree) -> tuple[PyTree, jax.Array]:
    def loss(params: PyTree) -> jax.Array:
        return jshard.models.loss(params, batch).value

    value, gradients = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda x, gradient: x - _RATE * gradient, params, gradients), value


def _plain_steps(params: PyTree, batches: list[Any], device: Any) -> tuple[list[float], PyTree]:
    # Tuning kernels would take longer than all the rest.
    options = {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else None
    step, losses = jax.jit(_plain_step, compiler_options=options), []
    with jax.default_matmul_precision("highest"):
        for batch in batches:
            params, loss = step(*jax.device_put((params, batch), device))
            losses.append(float(loss))
    return losses, jax.device_get(params)
