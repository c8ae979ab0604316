"""A small model with dropout and metrics of its own, and its run, to import or to start."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import optax

import jshard
import jshard.trainer
from tests.helpers import random

TX = optax.adam(1e-2)


def params():
    return {"w1": random(8, 16, scale=0.3), "w2": random(16, 4, scale=0.3)}


def loss(params, batch, key):
    hidden = jnp.tanh(batch["x"] @ params["w1"])
    hidden *= jax.random.bernoulli(key, 0.8, hidden.shape)
    errors = (hidden @ params["w2"] - batch["y"]) ** 2
    return jshard.Output(errors.mean(), {"each": errors.mean(0), "hidden": {"map": hidden[:2]}})


def batch_at(step):
    return {"x": random(8, 8, seed=step), "y": random(8, 4, seed=step)}


def plan_on(devices=2, weights=params, **options):
    mesh = jshard.make_mesh(data=devices, devices=jax.devices()[:devices])
    return jshard.make_plan(weights, mesh, **options)


def train(batches=batch_at, *, loss=loss, weights=params, tx=TX, plan=None, **options):
    options = {"steps": 6, "rng": jax.random.key(1), **options}
    return jshard.trainer.train(loss, weights, tx, plan or plan_on(2, weights), batches, **options)


def signalling(number, last):
    def batches(step):
        if step == last:
            os.kill(os.getpid(), number)
        return batch_at(step)

    return batches


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    out, name, last = sys.argv[1:]
    train(signalling(signal.Signals[name], int(last)), out=out, steps=12, save_every=3)
