"""Drop what no result needs. XLA would, unless a later pass had put it behind a barrier."""

from jshard.ir.program import Loop, Program
from jshard.passes.signature import Signature


def drop_dead_code(program: Program, signature: Signature) -> Program:
    program = program.part(program.inputs, program.outputs)
    for op in program.ops:
        if isinstance(op.run, Loop):
            op.run.body = drop_dead_code(op.run.body, signature)
    return program
