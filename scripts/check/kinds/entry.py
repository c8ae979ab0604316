"""One step of a user's own model in a given layout, against the plainest layout that fits."""

from typing import Any

import jax
import numpy as np
import optax

import jshard
from jshard.scripts.check import common
from jshard.scripts.check.common import REPORT_IT, Outcome, Setup
from jshard.scripts.check.kinds.step import TOLERANCES
from jshard.scripts.commands.entry import EntryJob
from jshard.sharding.mesh import describe_sizes
from jshard.utils.trees import leaves_with_paths

ADVICE = f"Do not train in this layout yet. Try --dtype float32, to rule out rounding. {REPORT_IT}"
_TX = optax.trace(0)  # Its state is the gradient.
# A gradient that should be zero, as a key's bias has, is rounding at the size of the others.
_LEAST_SHARE = 1e-2
_MOST_STEPS = 20  # Float16 skips steps until its loss scale has come down.


def check(job: EntryJob, setup: Setup) -> Outcome:
    plain = _plainest(job, setup)
    if plain is None:
        return common.not_tested("as it is written, the model does not fit. Give a smaller batch.")
    results = [_step(own) for own in (job, plain)]
    if None in results:
        which = "as it is written" if results[0] else "in this layout"
        return Outcome(False, f"The loss or its gradients are not finite {which}.")
    (loss, found), (plain_loss, expected) = results
    norms = {path: np.linalg.norm(x) for path, x in expected.items()}
    least = _LEAST_SHARE * max(norms.values()) or 1
    errors = {
        x: float(np.linalg.norm(found[x] - expected[x]) / max(norms[x], least)) for x in norms
    }
    path, error = common.worst(errors)
    loss_error = abs(loss - plain_loss) / (abs(plain_loss) or 1)
    loss_limit, limit = TOLERANCES["float16" if job.flags.fp8 else str(job.plan.compute_dtype)]
    ours, theirs = (describe_sizes(dict(x.plan.mesh.shape)) for x in (job, plain))
    detail = (
        f"A step in {job.plan.compute_dtype} on {ours} differs from the model as written on "
        f"{theirs} by {loss_error:.1e} of the loss and {error:.1e} of the gradient of {path}, "
        f"where {loss_limit} and {limit} are allowed."
    )
    figures = {"loss": loss, "plain_loss": plain_loss, "worst_error": error}
    return Outcome(loss_error <= loss_limit and error <= limit, detail, figures)


def _plainest(job: EntryJob, setup: Setup) -> EntryJob | None:
    """On one device, or else with ZeRO 3 over them all."""
    rows = job.batch // job.plan.microbatches
    for devices in [setup.devices[:1]] * (jax.process_count() == 1) + [setup.devices]:
        if rows % len(devices) == 0:
            plain = job.as_written(jshard.make_mesh(data=-1, devices=devices))
            if setup.is_cpu or all(
                x.code != "out-of-memory" for x in plain.inspect(tx=_TX).findings
            ):
                return plain
    return None


def _step(job: EntryJob) -> Any:
    """The loss and the gradient by path, or None if they are not finite."""
    batch, step = job.placed_batch(), job.jitted_step(_TX)
    state = jshard.init_state(job.model.init, _TX, job.plan)
    for _ in range(_MOST_STEPS):
        with jax.default_matmul_precision(
            "highest" if job.plan.compute_dtype == "float32" else None
        ):
            state, metrics = step(state, batch)
        if not metrics["skipped"].addressable_data(0):
            leaves = leaves_with_paths(state.opt_state.trace)
            gradients = {path: common.on_host(x, job.plan.mesh) for path, x in leaves}
            return float(metrics["loss"].addressable_data(0)), gradients
    return None
