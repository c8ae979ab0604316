"""An exponential moving average (EMA) of the weights, kept in the optimizer's state.

There it is sharded as the weights are, saved in checkpoints, and left alone by a skipped step.
`JAX_NUM_CPU_DEVICES=8 python examples/ema.py` runs it with no GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jshard

DECAY = 0.8


def init():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(16, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 8, rngs=rngs))


def loss_fn(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def average_weights(decay):
    """Last in a chain, it sees the final updates. Its state is the average of the weights."""

    def update(updates, average, params):
        return updates, optax.incremental_update(
            optax.apply_updates(params, updates), average, 1 - decay
        )

    return optax.GradientTransformation(lambda params: params, update)


def examples(rng):
    x = rng.normal(size=(64, 16)).astype("float32")
    return {"x": x, "y": np.sin(x[:, :8])}


plan = jshard.make_plan(init, jshard.make_mesh(data=-1))
tx = optax.chain(optax.adam(1e-2), average_weights(DECAY))
state = jshard.init_state(init, tx, plan)
step = jax.jit(jshard.make_train_step(loss_fn, tx, plan), donate_argnums=0)

rng, losses = np.random.default_rng(0), []
for _ in range(30):
    state, metrics = step(state, jshard.shard_batch(examples(rng), plan))
    losses.append(float(metrics["loss"]))

evaluate = jax.jit(jshard.apply(loss_fn, plan))
held_out, average = jshard.shard_batch(examples(rng), plan), state.opt_state[-1]
print(f"last {evaluate(state.params, held_out):.4f}, averaged {evaluate(average, held_out):.4f}")
