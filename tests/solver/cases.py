"""Meshes, hardware and small models that the solver's tests share."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jshard
from jshard.utils.partition_specs import dims_of

# On this, even a tiny model's arithmetic outweighs its collectives, so it is worth splitting.
SLOW_CHIP = dataclasses.replace(
    jshard.HARDWARE["h100"], matmul_flops=1e11, memory_bandwidth=1e12, collective_latency=0
)
KEEP_ROLES = {":rows": P("data")}


def mesh(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def split_dims(plan, axis="model"):
    """For each parameter, the dimension that `axis` splits where it is used."""
    return {
        p.path: next((i for i, dim in enumerate(dims_of(p.used)) if axis in dim), None)
        for p in plan.placements
    }


def sent(plan, axis="model"):
    """The kind, bytes and count of each predicted collective over `axis` alone."""
    found = (c for c in plan.prediction.collectives if c.axes == (axis,))
    return sorted((c.kind, c.bytes, c.count) for c in found)


def mlp_shapes(width=1024, hidden=8192):
    return {"up": shape(width, hidden), "down": shape(hidden, width)}


def mlp_loss(params, x):
    return jnp.mean(jnp.square(jax.nn.relu(x @ params["up"]) @ params["down"]))


def block_shapes(width=6144, hidden=24576):
    square = {name: shape(width, width) for name in "qkvo"}
    return {**square, "w1": shape(width, hidden), "w2": shape(hidden, width)}


def block_loss(params, x, heads=48):
    """The block of AutoParallel's tests: attention and a ReLU MLP, with no bias and no norm."""
    q, k, v = ((x @ params[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    x = x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ params["o"]
    return jnp.mean(jnp.square(x + jax.nn.relu(x @ params["w1"]) @ params["w2"]))
