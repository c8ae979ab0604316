"""The passes, in the order in which they run. See docs/architecture.md."""

from collections.abc import Callable

from jshard.ir.program import Program
from jshard.passes.collectives import add_zero_collectives
from jshard.passes.constraints import add_constraints
from jshard.passes.convolutions import guard_convolutions
from jshard.passes.dead_code import drop_dead_code
from jshard.passes.fp8 import quantize_matmuls
from jshard.passes.scheduling.scheduler import schedule
from jshard.passes.sequences import split_sequences
from jshard.passes.signature import Signature
from jshard.passes.tensor_collectives import expose_tensor_collectives, split_tensor_sums
from jshard.passes.views import follow_weights

PASSES: tuple[Callable[[Program, Signature], Program], ...] = (
    drop_dead_code,
    add_constraints,
    split_sequences,
    follow_weights,
    expose_tensor_collectives,
    quantize_matmuls,
    split_tensor_sums,
    add_zero_collectives,
    schedule,  # It needs to see every matmul as it will run.
    guard_convolutions,  # It changes only what is inside an operation.
)


def run_passes(program: Program, signature: Signature) -> Program:
    """From a one-device program to one that takes its weights as they are stored."""
    for rewrite in PASSES:
        program = rewrite(program, signature)
    return program
