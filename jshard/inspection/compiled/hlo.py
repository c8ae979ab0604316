"""A reader of scheduled HLO text."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from jshard.utils.patterns import fold
from jshard.utils.source_lines import users_line

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,<=]*)\](\{[^}]*\})?")
_HOST_SPACE = "S(5)"
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    is_on_host: bool = False
    layout: str = dataclasses.field(default="", compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        digits = re.search(r"\d+", self.dtype)
        return int(digits[0]) if digits else {"pred": 8}.get(self.dtype, 0)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    arrays: list[Array]  # its result, with tuples flattened
    arguments: str
    attributes: str
    operands: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)
    users: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    @functools.cached_property
    def op_name(self) -> str:
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"') or ""

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"') or ""

    @property
    def trip_count(self) -> int | None:
        count = self.find(r'"known_trip_count":\s*\{"n":\s*"(\d+)"')
        return None if count is None else int(count)


@dataclasses.dataclass(eq=False)
class Computation:
    instructions: list[Instruction]  # in the order that they run
    root: Instruction

    def parameter(self, number: int) -> Instruction:
        return next(
            x for x in self.instructions if x.opcode == "parameter" and x.arguments == str(number)
        )


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.unread: list[str] = []  # lines that are not instructions as this reader knows them
        self._tables: dict[str, dict[int, str]] = collections.defaultdict(dict)
        lines, table = iter(text.splitlines()), ""
        for line in lines:
            if header := _HEADER.match(line):
                self.computations[header[2]] = self._read_computation(lines)
                if header[1]:
                    self.entry = self.computations[header[2]]
            elif line in _TABLES:
                table = line
            elif table and (row := re.match(r"(\d+) (.*)", line)):
                self._tables[table][int(row[1])] = row[2]

    def _read_computation(self, lines: Iterator[str]) -> Computation:
        by_name: dict[str, Instruction] = {}
        root = Instruction("", "tuple", [], "", "")
        for line in lines:
            if line.startswith("}"):
                break
            match = _INSTRUCTION.match(line)
            if not match:
                self.unread.append(line.strip()[:120])
                continue
            is_root, name, result, opcode, arguments, attributes = match.groups()
            arrays = [
                Array(dtype, tuple(map(int, re.findall(r"\d+", dims))), _HOST_SPACE in order, order)
                for dtype, dims, order in _ARRAY.findall(result)
            ]
            instruction = by_name[name] = Instruction(name, opcode, arrays, arguments, attributes)
            for operand in filter(None, map(by_name.get, re.findall(r"%([\w.-]+)", arguments))):
                instruction.operands.append(operand)
                operand.users.append(instruction)
            root = instruction if is_root else root
        return Computation(list(by_name.values()), root)

    def called(self, instruction: Instruction) -> list[Computation]:
        """A fusion's or call's computation, a loop's body, or a conditional's branches."""
        keys = "calls|body|branch_computations|true_computation|false_computation"
        if instruction.opcode == "call":
            keys = "to_apply"
        lists = re.findall(rf"\b(?:{keys})=(\{{[^}}]*|%[\w.-]+)", instruction.attributes)
        return [self.computations[name] for name in re.findall(r"%([\w.-]+)", " ".join(lists))]

    def condition(self, loop: Instruction) -> Computation | None:
        return self.computations.get(loop.find(r"\bcondition=%([\w.-]+)") or "")

    def frames(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """The file and line of each Python frame that led to `instruction`, innermost first."""
        frames, locations = self._tables["StackFrames"], self._tables["FileLocations"]
        frame = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while frame in frames:
            location, parent = map(int, re.findall(r"\d+", frames[frame]))
            file, _, line, *_ = map(int, re.findall(r"\d+", locations[location]))
            yield self._tables["FileNames"][file].strip('"'), line
            # The first frame has no parent, so what it shows is the offset of the numbering.
            frame = min(frame - 1, parent - int(re.findall(r"\d+", frames[1])[1]))


def origin(module: Module, instruction: Instruction) -> str:
    # What a compiler pass made has no record of its own, so go by what it was made from.
    while not instruction.op_name and instruction.operands:
        instruction = instruction.operands[0]
    # XLA names merged collectives `shared/(first:second)`.
    first = re.sub(r"/\((?=[^)]*:)", "/", instruction.op_name)
    if parameter := re.search(r"\b(?:gather|reduce)\[([^\]:]*)", first):
        return fold(parameter[1])
    return users_line(module.frames(instruction)) or instruction.op_name or instruction.name
