"""What `inspect` finds."""

import dataclasses

from jshard.inspection.findings import Finding


@dataclasses.dataclass(frozen=True)
class Collective:
    """Collectives that are alike, such as one weight's gather in every layer."""

    kind: str
    dtype: str
    bytes: int  # of the whole arrays, in one call
    arrays: int  # more than one is a bucket, named after one of them
    axes: tuple[str, ...] | None
    origin: str  # a parameter, or a source line
    count: int  # in a step, loops included
    received_bytes: int  # by one device, in a step
    ms: float | None  # predicted, in a step
    exposed_ms: float | None


@dataclasses.dataclass(frozen=True)
class Span:
    stream: str
    kind: str
    name: str
    start_ms: float
    ms: float


@dataclasses.dataclass(frozen=True)
class Holder:
    """A part of the temporaries, at the point in the step where they are fullest."""

    kind: str
    origin: str  # a parameter, or a source line
    layer: int | None  # None outside the layers
    bytes: int


@dataclasses.dataclass(frozen=True)
class MemoryCurve:
    places: tuple[float, ...]  # from 0 to 1, in the order of the instructions
    bytes: dict[str, tuple[int, ...]]  # of the temporaries there, by kind


@dataclasses.dataclass(frozen=True, repr=False)
class ReportData:
    """All that a `Report` holds. The code that prints one needs no more than this."""

    device: str
    mesh: dict[str, int]
    jax_version: str
    memory: dict[str, int]
    device_bytes: int | None
    collectives: tuple[Collective, ...]
    step_ms: float | None
    exposed_ms: float | None
    compute_ms: dict[str, float] | None  # by kind of kernel
    findings: tuple[Finding, ...]
    not_understood: tuple[str, ...]
    notes: tuple[str, ...]
    timeline: tuple[Span, ...]
    hlo: str
    sustained_step_ms: float | None = None  # what to expect of a long run, if that is known
    bubble_ms: float | None = None  # in which the busiest stage of a pipeline idles
    host_bytes: int = 0  # of host memory, for each device
    host_copy_ms: float | None = None  # hidden or not, both ways added up
    launch_ms: float | None = None  # in which the GPU idles between kernels, or for the host
    # These are read from the runtime's plan, and are None where there is none, as for a CPU.
    kernel_launches: int | None = None
    host_synchronizations: int | None = None
    collective_streams: tuple[str, ...] | None = None
    holders: tuple[Holder, ...] = ()  # They add up to the temporaries, the largest first.
    memory_curve: MemoryCurve | None = None

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool | None:
        return None if self.device_bytes is None else self.peak_bytes <= self.device_bytes

    def received_bytes(self, kind: str) -> int:
        """What one device receives in a step through collectives of `kind`, like "all-gather"."""
        return sum(c.received_bytes for c in self.collectives if c.kind == kind)
