"""A vision transformer in Linen, with FSDP, tensor parallelism and jshard's attention.

`JAX_NUM_CPU_DEVICES=8 python examples/vision_transformer.py` runs it with no GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import jshard

WIDTH, HEADS, LAYERS, PATCH, CLASSES = 32, 4, 2, 4, 3
RULES = {
    "**/qkv/kernel": P(None, None, "model", None),  # width, 3, heads, head_dim
    "**/out/kernel": P("model", None, None),  # heads, head_dim, width
    "**/up/kernel": P(None, "model"),
    "**/down/kernel": P("model", None),
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        qkv = nn.DenseGeneral((3, HEADS, WIDTH // HEADS), name="qkv")(nn.LayerNorm()(x))
        heads = jshard.nn.attention(*jnp.unstack(qkv, axis=2))
        x += nn.DenseGeneral(WIDTH, axis=(-2, -1), name="out")(heads)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH, name="down")(hidden)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (PATCH, PATCH), strides=PATCH)(images).reshape(len(images), -1, WIDTH)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x).mean(axis=1))


def init():
    return VisionTransformer().init(jax.random.key(0), jnp.zeros((1, 8, 8, 3)))


def loss_fn(variables, batch):
    logits = VisionTransformer().apply(variables, batch["images"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


plan = jshard.make_plan(init, jshard.make_mesh(data=-1, model=2), RULES, compute_dtype="bfloat16")
tx = optax.adamw(3e-3)
state = jshard.init_state(init, tx, plan)
step = jax.jit(jshard.make_train_step(loss_fn, tx, plan), donate_argnums=0)

rng, losses = np.random.default_rng(0), []
for _ in range(10):
    labels = rng.integers(0, CLASSES, 32)  # An image's label is its brightest colour.
    images = rng.normal(size=(32, 8, 8, 3)) + np.eye(CLASSES)[labels, None, None]
    batch = {"images": images.astype("float32"), "labels": labels}
    state, metrics = step(state, jshard.shard_batch(batch, plan))
    losses.append(float(metrics["loss"]))
    print(f"loss {losses[-1]:.4f}")
