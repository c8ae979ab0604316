"""Distillation. The teacher, and a temperature that falls, are extra arguments of the step.

`JAX_NUM_CPU_DEVICES=8 python examples/distillation.py` runs it with no GPU.
"""

import jax
import numpy as np
import optax

import jshard
import jshard.models


def init():
    return jshard.models.create("llama-tiny", layers=1, width=64)


def loss_fn(student, batch, teacher, temperature):
    predicted, target = (
        jax.nn.log_softmax(model(batch["tokens"]) / temperature) for model in (student, teacher)
    )
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(predicted, target).mean()


mesh, tx = jshard.make_mesh(data=-1, model=2), optax.adamw(3e-3)
# For a real teacher, call jshard.models.load(name, mesh=mesh).
teacher, _ = jshard.models.shard(jshard.models.create("llama-tiny", layers=1, seed=1), mesh)
plan = jshard.make_plan(init, mesh, jshard.models.rules(init))
state = jshard.init_state(init, tx, plan)
step = jax.jit(jshard.make_train_step(loss_fn, tx, plan), donate_argnums=0)

rng, losses = np.random.default_rng(0), []
for temperature in np.linspace(2, 1, 10):  # A new value causes no new compilation.
    batch = jshard.shard_batch({"tokens": rng.integers(0, 4, (16, 8))}, plan)
    state, metrics = step(state, batch, teacher=teacher, temperature=temperature)
    losses.append(float(metrics["loss"]))
    print(f"loss {losses[-1]:.4f}")
