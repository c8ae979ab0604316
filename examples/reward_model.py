"""A reward model: one of jshard's language models inside a module of your own.

`JAX_NUM_CPU_DEVICES=8 python examples/reward_model.py` runs it with no GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jshard
import jshard.models


class RewardModel(nnx.Module):
    def __init__(self):
        self.trunk = jshard.models.create("llama-tiny", layers=1, tied=True)
        self.score = nnx.Linear(self.trunk.config.width, 1, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, tokens, lengths):
        """The score at each text's last token. Padding comes after it."""
        scores = self.score(self.trunk.hidden_states(tokens))[..., 0]
        return jnp.take_along_axis(scores, lengths[:, None] - 1, axis=1)


def loss_fn(model, batch):
    # An example is a pair, the chosen text first. Both run as one batch.
    tokens, lengths = (jax.lax.collapse(batch[name], 0, 2) for name in ("tokens", "lengths"))
    chosen, rejected = model(tokens, lengths).reshape(-1, 2).T
    loss = -jnp.mean(jax.nn.log_sigmoid(chosen - rejected))
    return jshard.Output(loss, metrics={"tokens": jshard.Sum(lengths.sum())})


def init():
    return RewardModel()


rules = jshard.models.rules(init)  # Llama's, each under "trunk/".
plan = jshard.make_plan(init, jshard.make_mesh(data=-1, model=2), rules, microbatches=2)
tx = optax.adamw(1e-3)
state = jshard.init_state(init, tx, plan)
step = jax.jit(jshard.make_train_step(loss_fn, tx, plan), donate_argnums=0)

rng, losses = np.random.default_rng(0), []
for _ in range(10):
    tokens = rng.integers(0, 8, (16, 2, 8)) + np.array([[0], [8]])  # Low tokens are preferred.
    batch = {"tokens": tokens, "lengths": rng.integers(4, 9, (16, 2))}
    state, metrics = step(state, jshard.shard_batch(batch, plan))
    losses.append(float(metrics["loss"]))
    print(f"loss {losses[-1]:.4f} on {metrics['tokens']:.0f} tokens")
