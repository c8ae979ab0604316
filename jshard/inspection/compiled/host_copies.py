"""Copies between a GPU and its host's memory, as offloading makes."""

from typing import NamedTuple

from jshard.inspection.compiled.hlo import Instruction, Module

_COPIES = ("copy", "slice", "dynamic-slice", "dynamic-update-slice")
_WRAPPERS = ("async", "fusion")


class HostCopy(NamedTuple):
    direction: str  # "to host" or "from host"
    bytes: int


def read_host_copy(module: Module, x: Instruction) -> HostCopy | None:
    """`x` may start such a copy, or wrap one."""
    opcode = x.opcode.removesuffix("-start")
    read = [array for operand in x.operands for array in operand.arrays]
    if opcode not in (*_COPIES, *_WRAPPERS) or not any(a.is_on_host for a in (*read, *x.arrays)):
        return None
    if opcode == "copy":
        return HostCopy("from host" if read[0].is_on_host else "to host", read[0].bytes)
    if opcode == "dynamic-update-slice":
        return HostCopy("to host", read[1].bytes)
    if opcode in _COPIES:  # A start's result repeats its operands, and then has the slice.
        return HostCopy("from host", x.arrays[len(read) * (opcode != x.opcode)].bytes)
    inside = (y for called in module.called(x) for y in called.instructions)
    return next(filter(None, (read_host_copy(module, y) for y in inside)), None)
