"""All that is known of a compiled step, in which findings are looked for."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from jshard.inspection.compiled.collectives import Transfer
from jshard.inspection.compiled.hlo import Array, Instruction, origin
from jshard.inspection.compiled.memory import Input
from jshard.inspection.replay import Replay
from jshard.sharding.plan.notes import LARGE_BYTES


@dataclasses.dataclass(frozen=True)
class Evidence:
    replay: Replay
    inputs: Sequence[Input]
    mesh: Mapping[str, int]
    storage_axes: tuple[str, ...]
    tensor_axes: tuple[str, ...]
    is_planned_in_half: bool
    planned_all_to_alls: Collection[tuple[tuple[str, ...] | None, int]]  # their axes and bytes
    compiler_log: str
    sequence_axes: tuple[str, ...] = ()

    def large(self, kind: str) -> Iterator[tuple[Instruction, Transfer, Array]]:
        for x, transfer in self.replay.transfers.items():
            if transfer.kind == kind:
                yield from ((x, transfer, a) for a in transfer.arrays if a.bytes >= LARGE_BYTES)

    def at(self, x: Instruction, what: object) -> str:
        return f"{what} at {origin(self.replay.module, x)}"

    @property
    def is_half(self) -> bool:
        dtypes = {kernel.dtype for kernel in self.replay.kernels.values()}
        return self.is_planned_in_half or bool(dtypes & {"bf16", "f16"})
