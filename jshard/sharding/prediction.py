"""What the solver expects of a plan. Every figure here is predicted, not compiled or measured."""

import dataclasses
from typing import Any

from jshard.utils.text import format_bytes, format_table, printable

_SHOWN_OPERATIONS = 16
# Most published runs are within this share of their prediction. See docs/results.md.
SPREAD = 0.25
# What a saved plan calls each record's fields, in their order. Renaming a field changes no file.
_OPERATION_KEYS = "name layout compute_ms communication_ms"
_COLLECTIVE_KEYS = "kind axes bytes count ms operation"
_KEYS = """hardware step_ms sustained_step_ms compute_ms peak_bytes memory memory_limit gap
    operations collectives without_rule"""


@dataclasses.dataclass(frozen=True)
class OperationCost:
    """Like operations in all layers, with the collectives that bring them their operands."""

    name: str
    layout: str  # of the result
    compute_ms: float
    communication_ms: float  # hidden or not

    @property
    def ms(self) -> float:
        return self.compute_ms + self.communication_ms


@dataclasses.dataclass(frozen=True)
class CollectiveCost:
    kind: str
    axes: tuple[str, ...]
    bytes: int  # of the whole array, in one call
    count: int  # in a step
    ms: float
    operation: str


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction:
    hardware: str
    step_ms: float  # at the profile's rates, as `jshard inspect` would time it
    sustained_step_ms: float  # what a long run on a real cluster should expect
    compute_ms: float
    peak_bytes: int
    memory: tuple[tuple[str, int], ...]  # by kind, at the peak
    memory_limit: int
    gap: float | None  # how much quicker the optimum could be, as a share; None if not known
    operations: tuple[OperationCost, ...]
    collectives: tuple[CollectiveCost, ...]
    without_rule: tuple[str, ...]  # operations that were priced as replicated

    @property
    def exposed_ms(self) -> float:
        return self.step_ms - self.compute_ms

    def to_dict(self) -> dict[str, Any]:
        saved = _keyed(_KEYS, self)
        saved["memory"] = dict(self.memory)
        saved["operations"] = tuple(_keyed(_OPERATION_KEYS, x) for x in self.operations)
        saved["collectives"] = tuple(_keyed(_COLLECTIVE_KEYS, x) for x in self.collectives)
        return {"basis": "predicted", **saved, "exposed_ms": self.exposed_ms}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Prediction":
        nested = {
            "memory": tuple(dict(saved["memory"]).items()),
            "operations": [
                OperationCost(*_values(_OPERATION_KEYS, x)) for x in saved["operations"]
            ],
            "collectives": [
                CollectiveCost(*_values(_COLLECTIVE_KEYS, x)) for x in saved["collectives"]
            ],
        }
        return cls(*_values(_KEYS, saved | nested))

    def __repr__(self) -> str:
        shown, rest = self.operations[:_SHOWN_OPERATIONS], self.operations[_SHOWN_OPERATIONS:]
        if rest:
            totals = sum(x.compute_ms for x in rest), sum(x.communication_ms for x in rest)
            shown += (OperationCost(f"{len(rest)} others", "", *totals),)
        rows = [
            [x.name, x.layout, f"{x.compute_ms:.2f}", f"{x.communication_ms:.2f}"] for x in shown
        ]
        heading = ["operation", "result", "compute ms", "collectives ms"]
        return f"{self._summary()}\n\n{format_table([heading, *rows], right={2, 3})}"

    def _summary(self) -> str:
        kinds = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(n)}" for kind, n in self.memory)
        lines = [
            f"Predicted on {self.hardware}: {self.step_ms:.1f} ms a step, of which compute waits "
            f"{self.exposed_ms:.1f} ms.",
            f"Expect {describe_range(self.sustained_step_ms)} in a long run.",
            f"Peak memory {format_bytes(self.peak_bytes)} of {format_bytes(self.memory_limit)}: "
            f"{kinds}.",
        ]
        if self.gap is None:
            lines.append("No change on any one axis is quicker. A change on several might be.")
        elif self.gap:
            lines.append(
                f"Stopped at the time limit. The optimum is at most {self.gap:.1%} quicker."
            )
        if self.without_rule:
            lines.append(f"With no rule, so priced as replicated: {', '.join(self.without_rule)}.")
        return "\n".join(map(printable, lines))


def describe_range(ms: float) -> str:
    return f"{ms:.1f} ms ({ms * (1 - SPREAD):.1f} to {ms * (1 + SPREAD):.1f})"


def _keyed(keys: str, record: Any) -> dict[str, Any]:
    return dict(zip(keys.split(), vars(record).values(), strict=True))


def _values(keys: str, saved: dict[str, Any]) -> list[Any]:
    return [tuple(x) if isinstance(x, list) else x for x in (saved[key] for key in keys.split())]
