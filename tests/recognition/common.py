"""Hold a function under a plan to the same function as it is written."""

import jax
import numpy as np

import jshard
from jshard.recognition.notes import read_recognized
from tests.helpers import assert_close, random


def compared(fn, params, batch, atol=2e-5, **mesh):
    """What was said of `fn(params, batch)`, once its value and gradient have proved the same."""
    devices = jax.devices()[: np.prod(list(mesh.values()), dtype=int)]
    plan = jshard.make_plan(params, jshard.make_mesh(**mesh, devices=devices), zero=0)

    def with_gradient(fn, params, batch):
        out, pull_back = jax.vjp(lambda params: fn(params, batch), params)
        return out, pull_back(jax.tree.map(lambda x: random(*x.shape).astype(x.dtype), out))

    lowered = jax.jit(lambda *x: with_gradient(jshard.apply(fn, plan), *x)).lower(params, batch)
    expected = jax.jit(lambda *x: with_gradient(fn, *x))(params, batch)
    assert_close(lowered.compile()(params, batch), expected, atol)
    return " ".join(read_recognized(lowered))


def said(fn, params, batch, **options):
    """The same, without running it."""
    plan = jshard.make_plan(params, jshard.make_mesh(devices=jax.devices()[:1]), **options)
    return " ".join(read_recognized(jax.jit(jshard.apply(fn, plan)).lower(params, batch)))
