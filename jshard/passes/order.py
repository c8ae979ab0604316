"""The passes, in the order in which they run. See docs/architecture.md."""

from collections.abc import Callable, Sequence

from jshard.ir.program import Program
from jshard.passes.constraints import add_constraints
from jshard.passes.dead_code import drop_dead_code
from jshard.passes.fp8 import quantize_matmuls
from jshard.passes.guards.convolutions import guard_convolutions
from jshard.passes.guards.dynamic_slices import clamp_starts
from jshard.passes.guards.host_slices import guard_host_slices
from jshard.passes.guards.layouts import hold_gathered_weights, mend_constraints
from jshard.passes.layer_ranges import name_layer_ranges
from jshard.passes.magnitudes import share_magnitudes
from jshard.passes.scheduling.scheduler import schedule
from jshard.passes.sequences import split_sequences
from jshard.passes.signature import Signature
from jshard.passes.tensor.collectives import expose_tensor_collectives, split_tensor_sums
from jshard.passes.views import follow_weights
from jshard.passes.zero.collectives import gather_weights, sum_gradients

Pass = Callable[[Program, Signature], Program]
PASSES: tuple[Pass, ...] = (
    drop_dead_code,
    name_layer_ranges,
    add_constraints,
    mend_constraints,
    clamp_starts,
    split_sequences,
    follow_weights,
    expose_tensor_collectives,
    quantize_matmuls,
    share_magnitudes,
    split_tensor_sums,
    sum_gradients,
    gather_weights,
    schedule,  # It needs to see every matmul as it will run.
    hold_gathered_weights,
    guard_convolutions,  # It changes only what is inside an operation.
    guard_host_slices,
)


# A pipeline cuts a gradient's program in two here, and runs the later passes on each direction.
_CUT = PASSES.index(gather_weights)
JOINT_PASSES, SEPARATE_PASSES = PASSES[:_CUT], PASSES[_CUT:]


def run_passes(program: Program, signature: Signature, passes: Sequence[Pass] = PASSES) -> Program:
    """From a one-device program to one that takes its weights as they are stored."""
    for rewrite in passes:
        program = rewrite(program, signature)
    return program
