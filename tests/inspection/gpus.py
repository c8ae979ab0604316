"""Steps compiled for H100s that are not attached."""

import math

import jax
import jax.numpy as jnp

import jshard
from jshard.hardware.memory import memory_share
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job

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


def faults(report):
    """Its findings, without the two that are held to their definitions here."""
    codes = {finding.code for finding in report.findings}
    is_long = exposed_share(report) > 0.2 and report.exposed_ms > 1
    assert ("long-wait" in codes) == is_long
    assert ("memory-share" in codes) == (
        memory_share(0.75) < report.peak_bytes / report.device_bytes <= 0.92
    )
    return codes - {"long-wait", "memory-share"}


def array(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
