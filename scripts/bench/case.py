"""One contender on one piece of work, and the row of figures that comes of it."""

import dataclasses
import math
from typing import Any

from jax.sharding import AbstractMesh

from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.sharding.axes import AXIS_NAMES


@dataclasses.dataclass(frozen=True)
class Case:
    part: str  # Cases of one part do the same work, and are compared.
    name: str
    contender: str  # a key of worker.CONTENDERS
    flags: dict[str, Any]  # of JobFlags
    steps: int = 20
    is_baseline: bool = False
    tp: str = "compiler"

    @property
    def devices(self) -> int:
        return math.prod(abs(size) for size in parse_mesh(self.flags["mesh"]).values())

    @staticmethod
    def one_device() -> AbstractMesh:
        return AbstractMesh((1,) * len(AXIS_NAMES), AXIS_NAMES)

    def outline(self) -> Job:
        """The same work on one device that is not there, for its config and its shapes."""
        same = ("model", "layers", "batch", "seq", "dtype")
        flags = JobFlags(**{name: x for name, x in self.flags.items() if name in same})
        return make_job(flags, self.one_device())


@dataclasses.dataclass(frozen=True)
class Row:
    """A figure is None where it does not apply."""

    case: Case
    status: str = "ok"  # or "failed", "out of memory" or "timed out"
    error: str | None = None
    step_ms: float | None = None  # the median
    step_ms_p10: float | None = None
    step_ms_p90: float | None = None
    tokens_per_s: float | None = None  # over all devices
    mfu: float | None = None
    prefill_ms: float | None = None
    read_bytes_per_s: float | None = None  # of weights and cache, by one device while decoding
    weight_bytes_per_s: float | None = None  # of weights alone
    copy_bytes_per_s: float | None = None  # what a plain copy reads and writes, in this process
    copy_share: float | None = None  # the weights' rate over the best such copy of its part
    peak_bytes: int | None = None  # on the fullest device; on a CPU, of the process
    compile_s: float | None = None  # tracing, compiling and one step, with empty caches
    start_s: float | None = None  # a whole command that takes one step
    losses: list[float | None] | None = None
    speedup: float | None = None  # over the fastest of its part's baselines
    loss_gap: float | None = None  # the most that its loss curve strays from that baseline's
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
