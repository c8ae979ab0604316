"""Attention in tiles and across the context axis, against the plain formula in float32."""

from typing import Any

import jshard
from jshard.scripts.check import attention
from jshard.scripts.check.common import NO_WEIGHTS, REPORT_IT, Outcome, Setup, worst
from jshard.sharding.context_method import METHODS

ADVICE = (
    "Train without a context axis, and without --mask-documents on long sequences. " + REPORT_IT
)
# Each is longer than a tile. One device has tiles only with packed documents.
_GPU_LENGTH, _CPU_LENGTH = 4096 + 512, 512 + 64
CASES = {"one document": (False, None), "packed documents in a window": (True, 40)}


def check(setup: Setup) -> Outcome:
    errors = {
        f"{name}, {way}": float(x.addressable_data(0))
        for way, program in comparisons(setup).items()
        for name, x in program().items()
    }
    (name, error), figures = worst(errors), {"relative_errors": errors}
    if not error <= attention.TOLERANCE:
        allowed = f"where {attention.TOLERANCE:.0%} is allowed"
        return Outcome(
            False, f"Long attention is {error:.1%} off in the {name}, {allowed}.", figures
        )
    shards = setup.group_size(4)
    how = f"by both methods over {shards} devices" if shards > 1 else "in tiles on one device"
    return Outcome(True, f"Long attention {how} is within {error:.2%} of the formula.", figures)


def comparisons(setup: Setup) -> dict[str, Any]:
    shards, length = setup.group_size(4), _CPU_LENGTH if setup.is_cpu else _GPU_LENGTH
    mesh = jshard.make_mesh(data=-1, context=shards, devices=setup.devices)
    return {
        f"by {method or 'tiles'}": attention.compare(
            setup, jshard.make_plan(NO_WEIGHTS, mesh, context_method=method), length, CASES
        )
        for method in (METHODS if shards > 1 else [None])
    }
