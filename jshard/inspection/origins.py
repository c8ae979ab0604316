"""The parameter or the source line behind an instruction."""

import re
from pathlib import Path

import flax
import jax

from jshard.inspection.hlo import Instruction, Module
from jshard.utils.patterns import fold

_LIBRARY = Path(__file__).parents[1]
_FRAMEWORKS = [Path(package.__path__[0]) for package in (jax, flax)]


def origin(module: Module, instruction: Instruction) -> str:
    # What a compiler pass made has no record of its own, so go by what it was made from.
    while not instruction.op_name and instruction.operands:
        instruction = instruction.operands[0]
    # XLA names merged collectives `shared/(first:second)`.
    first = re.sub(r"/\((?=[^)]*:)", "/", instruction.op_name)
    if parameter := re.search(r"\b(?:gather|reduce)\[([^\]:]*)", first):
        return fold(parameter[1])
    frames = [(Path(file), line) for file, line in module.frames(instruction)]
    for path, line in frames:
        is_library = path.is_relative_to(_LIBRARY) and not path.is_relative_to(_LIBRARY / "models")
        if not is_library and not any(path.is_relative_to(x) for x in _FRAMEWORKS):
            return f"{Path(*path.parts[-2:])}:{line}"
    return instruction.op_name or instruction.name
