"""A step in FP8, against the same step in bfloat16."""

import functools
from typing import Any

import jax
import numpy as np
import optax

import jshard
from jshard.hardware.capabilities import lacks_fp8
from jshard.scripts.check import common
from jshard.scripts.check.common import REPORT_IT, Outcome, Setup, not_tested

ADVICE = (
    "Train without --fp8. Reinstall jshard's cuda or cuda12 extra, and see that LD_LIBRARY_PATH "
    f"brings in no other cuBLAS. {REPORT_IT}"
)
FP8_CALL = "__cublas$lt$matmul$f8"
# FP8's two or three bits of mantissa give an error of about 8%. Far less means it was not used.
LEAST_ERROR, TOLERANCE = 0.01, 0.25
_WIDTH, _EXAMPLES_EACH = 256, 128
# Rounding a sum to bfloat16 costs 0.4%. One that is accumulated in fewer bits drops small terms.
SUM_TOLERANCE, _TERMS = 0.01, 2**14
_TX = optax.sgd(1.0)
_create = functools.partial(common.two_matrices, _WIDTH)


def check(setup: Setup) -> Outcome:
    if lacks_fp8(setup.device):
        return not_tested(f"the {setup.device.device_kind} has no FP8.")
    has_kernels = setup.device.platform == "gpu"
    changes = {}
    for is_fp8 in (False, True):
        plan, step, batch = compiled(setup, is_fp8)
        if is_fp8 and has_kernels and FP8_CALL not in step.as_text():
            return Outcome(False, "This GPU has FP8, but XLA gave its matmuls other kernels.")
        state = jshard.init_state(_create, _TX, plan)
        weights = common.on_host([state.params, step(state, batch)[0].params], plan.mesh)
        changes[is_fp8] = common.change(*weights)
    errors = common.relative_errors(changes[True], changes[False])
    error, figures = common.worst(errors)[1], {"has_kernels": has_kernels, "errors": errors}
    detail = f"Gradients in FP8 are {error:.1%} from those in bfloat16"
    if not LEAST_ERROR <= error <= TOLERANCE:
        expected = f"{LEAST_ERROR:.0%} to {TOLERANCE:.0%}"
        return Outcome(False, f"{detail}, where its rounding gives {expected}.", figures)
    figures["long_sum_error"] = error = _long_sum_error(setup)
    if not error <= SUM_TOLERANCE:
        return Outcome(False, f"A gradient's sum of {_TERMS:,} terms is {error:.1%} off.", figures)
    emulated = "" if has_kernels else " These devices only emulate it, so no FP8 kernel was tested."
    return Outcome(True, f"{detail}, as its rounding explains.{emulated}", figures)


def _long_sum_error(setup: Setup) -> float:
    """FP8 holds each of the terms exactly, and all are positive, so only their sum can be off."""
    weights = {"w": np.zeros((_WIDTH // 4, _WIDTH // 4), np.float32)}
    settings: Any = {"compute_dtype": "bfloat16", "reduce_dtype": "float32", "fp8": ["w"]}
    plan = jshard.make_plan(weights, setup.data_mesh, **settings)
    shape = (2, _TERMS * len(setup.devices), _WIDTH // 4)
    x, y = np.random.default_rng(0).integers(1, 8, shape).astype(np.float32)

    def loss(params: Any, batch: Any) -> jax.Array:
        return ((batch["x"] @ params["w"]) * batch["y"]).sum(dtype="float32")

    step = jshard.make_train_step(loss, _TX, plan)
    state, _ = jax.jit(step, compiler_options=jshard.compiler_options(plan))(
        jshard.init_state(weights, _TX, plan), jshard.shard_batch({"x": x, "y": y}, plan)
    )
    return float(np.abs(common.on_host(state.params, plan.mesh)["w"] / (x.T @ y) + 1).max())


def compiled(setup: Setup, is_fp8: bool) -> tuple[jshard.Plan, Any, Any]:
    """The plan, its step and a batch."""
    chosen = ["up", "down"] if is_fp8 else False
    plan = jshard.make_plan(_create, setup.data_mesh, compute_dtype="bfloat16", fp8=chosen)
    shape = (_EXAMPLES_EACH * len(setup.devices), _WIDTH)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    batch = jshard.shard_batch({"x": x}, plan)
    step = jshard.make_train_step(common.two_matrices_loss, _TX, plan)
    jitted = jax.jit(step, compiler_options=jshard.compiler_options(plan))
    return plan, jitted.lower(jshard.abstract_state(_create, _TX, plan), batch).compile(), batch
