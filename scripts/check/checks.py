"""Every check, in an order in which the first to fail is nearest to the cause.

To add one, write a module like these, give it a line here, and give it a fault in
tests/scripts/check/test_checks.py. `pytest -m gpu` then runs it too.
"""

from jshard.scripts.check.common import Check
from jshard.scripts.check.kinds import (
    attention,
    checkpoint,
    collectives,
    devices,
    experts,
    fp8,
    long_attention,
    mixers,
    nccl_memory,
    offloading,
    prediction,
    step,
    versions,
)

CHECKS = {
    "versions": Check(versions.check, versions.ADVICE),
    "devices": Check(devices.check, devices.ADVICE),
    "collectives": Check(collectives.check, collectives.ADVICE),
    "nccl-memory": Check(nccl_memory.check, nccl_memory.ADVICE),
    "attention": Check(attention.check, attention.ADVICE),
    "long-attention": Check(long_attention.check, long_attention.ADVICE),
    "mixers": Check(mixers.check, mixers.ADVICE),
    "experts": Check(experts.check, experts.ADVICE),
    "fp8": Check(fp8.check, fp8.ADVICE),
    "step": Check(step.check, step.ADVICE),
    "checkpoint": Check(checkpoint.check, checkpoint.ADVICE),
    "offloading": Check(offloading.check, offloading.ADVICE),
    # A peak shows only if it is a new record, so no check above may take more memory than this.
    "memory": Check(prediction.check_memory, prediction.MEMORY_ADVICE),
    "time": Check(prediction.check_time, prediction.TIME_ADVICE),
}
