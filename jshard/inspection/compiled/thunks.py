"""The GPU runtime's own plan, its sequence of thunks: what it launches, and on which stream.

XLA gives this only as a dump of text. Each line is a thunk, indented under the loop, CUDA graph
(command buffer) or asynchronous start that holds it. A second file names each one's instruction.
"""

import collections
import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

MAIN_STREAM = "main"
_THUNK = re.compile(r"^( *)(\d+): (k\w+)(?:.*\bstream=(\w+\[\d+\]))?", re.MULTILINE)
_NAME = re.compile(r'profile_annotation: "([^"]*)"\s+thunk_id: (\d+)')
_GRAPH, _BRANCHES = "kCommandBuffer", ("kWhile", "kConditional")
# These hold the thunks of one instruction.
_WRAPPERS = ("kAsyncStart", "kDynamicSlice", "kDynamicSliceFusion", "kGroup")
_LAUNCH_NOTHING = (_GRAPH, *_BRANCHES, *_WRAPPERS, "kAsyncDone", "kSequential")


@dataclasses.dataclass
class Dispatch:
    """What the runtime does each time that it comes to one instruction."""

    stream: str = MAIN_STREAM
    kernels: int = 0  # copies and collectives too
    launches: int = 0  # by the host. A CUDA graph takes one, which its first kernel has.
    asks_host: bool = False  # whether the host takes a loop's or a branch's decision


RuntimePlan = dict[str, Dispatch]  # by the instruction's name


class _Thunk(NamedTuple):
    depth: int
    kind: str
    instruction: str


def dump_options(folder: str) -> dict[str, Any]:
    """Options that leave the plan in `folder`, and not each kernel's code."""
    return {"xla_dump_to": folder, "xla_dump_hlo_as_text": True, "xla_dump_emitter_re": "^$"}


def read_dump(folder: str) -> RuntimePlan:
    """The plan is empty if the compiler left none, as the CPU's does."""
    # Tuning kernels compiles small modules too.
    names = Path(folder).glob("*.thunk_metadata.txt")
    if not (metadata := max(names, key=lambda path: path.stat().st_size, default=None)):
        return {}
    # The sequence is written a second time only if a pass has changed it.
    files = Path(folder).glob(metadata.name.replace("thunk_metadata", "thunk_sequence*"))
    sequence = max(files, key=lambda path: len(path.name), default=None)
    return read_plan(sequence.read_text(), metadata.read_text()) if sequence else {}


def read_plan(sequence: str, metadata: str) -> RuntimePlan:
    names = {int(number): name for name, number in _NAME.findall(metadata)}
    plan: RuntimePlan = collections.defaultdict(Dispatch)
    holders: list[_Thunk] = []
    is_graph_launched = False
    for indent, number, kind, stream in _THUNK.findall(sequence):
        holders = [x for x in holders if x.depth < len(indent)]
        wrapper = next((x for x in holders if x.kind in _WRAPPERS), None)
        name = wrapper.instruction if wrapper else names.get(int(number), "")
        is_in_graph = any(x.kind == _GRAPH for x in holders)
        if kind == _GRAPH:
            is_graph_launched = False
        elif kind in _BRANCHES:
            plan[name].asks_host = not is_in_graph
        elif stream:
            plan[name].stream = stream
        elif kind not in _LAUNCH_NOTHING:
            plan[name].kernels += 1
            plan[name].launches += not (is_in_graph and is_graph_launched)
            is_graph_launched |= is_in_graph
        holders.append(_Thunk(len(indent), kind, name))
    return dict(plan)
