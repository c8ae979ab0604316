"""The parameter or the source line behind an instruction."""

import re

from jshard.inspection.compiled.hlo import Instruction, Module
from jshard.utils.patterns import fold
from jshard.utils.source_lines import users_line


def origin(module: Module, instruction: Instruction) -> str:
    # What a compiler pass made has no record of its own, so go by what it was made from.
    while not instruction.op_name and instruction.operands:
        instruction = instruction.operands[0]
    # XLA names merged collectives `shared/(first:second)`.
    first = re.sub(r"/\((?=[^)]*:)", "/", instruction.op_name)
    if parameter := re.search(r"\b(?:gather|reduce)\[([^\]:]*)", first):
        return fold(parameter[1])
    return users_line(module.frames(instruction)) or instruction.op_name or instruction.name
