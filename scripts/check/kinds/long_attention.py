"""Attention in tiles and across the context axis, against the plain formula in float32."""

from typing import Any

import jshard
from jshard.nn.self_attention.tiles import FLASH_TILE, PLAIN_TILE
from jshard.scripts.check.common import NO_WEIGHTS, REPORT_IT, Outcome, Setup, worst
from jshard.scripts.check.kinds import attention
from jshard.sharding.context_method import METHODS

ADVICE = (
    "Train without a context axis, and without --mask-documents on long sequences. " + REPORT_IT
)
# Each is two tiles on one device, where few heads make cuDNN's tiles twice as long.
_GPU_LENGTH, _CPU_LENGTH = 2 * FLASH_TILE + 512, PLAIN_TILE + 64
CASES = {"one document": (False, None), "packed documents in a window": (True, 40)}
# cuDNN takes tiles only for documents, and sees earlier tiles with no mask only with no window.
TILE_CASES = {"packed documents": (True, None), "packed documents in a window": (True, 40)}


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
    how = f"in tiles, and by both methods over {shards} devices," if shards > 1 else "in tiles"
    return Outcome(True, f"Long attention {how} is within {error:.2%} of the formula.", figures)


def comparisons(setup: Setup) -> dict[str, Any]:
    shards, length = setup.group_size(4), _CPU_LENGTH if setup.is_cpu else _GPU_LENGTH
    alone = jshard.make_plan(NO_WEIGHTS, setup.data_mesh)
    programs = {"by tiles": attention.compare(setup, alone, length, TILE_CASES)}
    mesh = jshard.make_mesh(data=-1, context=shards, devices=setup.devices)
    for method in METHODS if shards > 1 else ():
        plan = jshard.make_plan(NO_WEIGHTS, mesh, context_method=method)
        programs[f"by {method}"] = attention.compare(setup, plan, length, CASES)
    return programs
