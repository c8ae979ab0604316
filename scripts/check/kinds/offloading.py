"""Steps that keep their activations and optimizer state in host memory, with a save between."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jshard
from jshard.scripts.check import common
from jshard.scripts.check.common import REPORT_IT, Outcome, Setup
from jshard.scripts.check.kinds import checkpoint
from jshard.utils.trees import PyTree

ADVICE = f"Train without --offload, and see that --auto chooses none. {REPORT_IT}"
TOLERANCE = 1e-3
_LAYERS, _WIDTH, _EXAMPLES_EACH, _STEPS = 4, 256, 64, 3
_TX = optax.sgd(0.1, momentum=0.9)


def check(setup: Setup) -> Outcome:
    from jshard.checkpoints import Checkpoints, load  # Orbax is slow to import.

    plan, step = offloading_step(setup)
    x = np.random.default_rng(0).standard_normal(batch_shape(setup), np.float32)
    batch, state = jshard.shard_batch(x, plan), jshard.init_state(create, _TX, plan)
    start = common.on_host(state.params, plan.mesh)
    with checkpoint.scratch_folder(setup) as folder:
        with Checkpoints(folder) as checkpoints:
            state = step(state, batch)[0]
            checkpoints.save(state)
            state = step(state, batch)[0]  # It donates the state while that is being written.
        resumed = load(folder, jshard.abstract_state(create, _TX, plan)).state
    runs = {"after a save": state, "after a restore": step(resumed, batch)[0]}
    expected, errors = common.change(start, _plain_steps(start, x)), {}
    for name, state in runs.items():
        found = common.change(start, common.on_host(step(state, batch)[0].params, plan.mesh))
        errors[name] = common.relative_errors(found, expected)["layers"]
    name, error = common.worst(errors)
    if not error <= TOLERANCE:
        return Outcome(False, f"Offloaded steps are {error:.1%} off {name}.", errors)
    detail = f"Steps that offload all they can are within {error:.1e} of plain ones, across a save."
    return Outcome(True, detail, errors)


def create() -> dict[str, jax.Array]:
    return {"layers": jax.random.normal(jax.random.key(0), (_LAYERS, _WIDTH, _WIDTH)) / _WIDTH**0.5}


def batch_shape(setup: Setup) -> tuple[int, int]:
    return _EXAMPLES_EACH * len(setup.devices), _WIDTH


def offloading_step(setup: Setup) -> tuple[jshard.Plan, Any]:
    """It is jitted with no options, as a user's own may be."""
    offload = ("activations", "optimizer")
    plan = jshard.make_plan(create, setup.data_mesh, stacked="layers", offload=offload)
    return plan, jax.jit(jshard.make_train_step(_loss, _TX, plan), donate_argnums=0)


def layer(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.matmul(x, w, precision="highest"))


def _loss(params: PyTree, x: jax.Array) -> jax.Array:
    return jnp.square(jshard.run_layers(layer, params["layers"], x)).sum(-1).mean()


@jax.jit
def _plain_steps(params: PyTree, x: jax.Array) -> PyTree:
    def loss(params: PyTree) -> jax.Array:
        out = x
        for w in params["layers"]:
            out = layer(w, out)
        return jnp.square(out).sum(-1).mean()

    def step(_: int, state: Any) -> Any:
        updates, opt_state = _TX.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    return jax.lax.fori_loop(0, _STEPS, step, (params, _TX.init(params)))[0]
