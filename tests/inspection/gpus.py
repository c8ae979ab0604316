"""Steps compiled for H100s that are not attached."""

import math

import jax
import jax.numpy as jnp

import jshard
from jshard.scripts.flags import JobFlags
from jshard.scripts.job import make_job

GIB = 2**30


def h100s(**sizes):
    return jshard.make_mesh(
        **sizes, devices=jshard.absent_devices("h100", math.prod(sizes.values()))
    )


def job(mesh=None, **flags):
    flags = {"model": "llama2-7b", "batch": 16, "seq": 4096, **flags}
    return make_job(JobFlags(**flags), h100s(**mesh or {"data": 8}))


def report(mesh=None, **flags):
    return job(mesh, **flags).inspect()


def exposed_share(report):
    return report.exposed_ms / report.step_ms


def array(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
