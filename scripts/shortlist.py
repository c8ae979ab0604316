"""The layouts that `--auto` priced, and the compiler's verdict on its best few."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jshard
from jshard import ShardingError
from jshard.hardware.topology import devices_of
from jshard.scripts.flags import JobFlags
from jshard.sharding.mesh import describe_sizes
from jshard.solver.estimate import needs_estimate, price
from jshard.solver.request import Priced, Request
from jshard.utils.log import log
from jshard.utils.text import format_bytes

CompileStep = Callable[[jshard.Plan], jshard.Report]
# A layout that the model puts this far behind the best is not worth compiling.
_WITHIN_ERROR = 1.15


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One whole layout, with its predicted time and memory."""

    mesh: str
    rows: str  # the axes that split the batch
    zero: int
    remat: str | None
    microbatches: int
    step_ms: float
    peak_bytes: int
    fits: bool
    virtual_stages: int = 1
    offload: tuple[str, ...] = ()
    replayed_ms: float | None = None  # These two are of the step with its layers scanned.
    compiled_bytes: int | None = None

    @classmethod
    def of(cls, priced: Priced, report: jshard.Report | None = None) -> "Candidate":
        plan = priced.outline
        mesh = describe_sizes({name: n for name, n in plan.mesh.shape.items() if n > 1})
        return cls(
            mesh or "data=1",
            "+".join(plan.axes.wide(plan.axes.batch)),
            *(plan.zero, plan.remat, plan.microbatches),
            *(priced.seconds * 1e3, priced.peak, priced.fits),
            *(plan.virtual_stages, plan.offload),
            *((report.step_ms, report.peak_bytes) if report else ()),
        )

    @property
    def flags(self) -> str:
        """Those that give this layout."""
        settings: dict[str, Any] = {"mesh": self.mesh, "zero": self.zero, "remat": self.remat}
        settings["microbatches"] = self.microbatches
        settings["virtual-stages"] = self.virtual_stages if "stage" in self.mesh else None
        pairs = [*settings.items(), *(("offload", name) for name in self.offload)]
        return " ".join(f"--{name} {value}" for name, value in pairs if value is not None)


def rank_by_replay(
    flags: JobFlags,
    ranked: Sequence[Priced],
    devices: Sequence[Any],
    usable: int,
    compile_step: CompileStep,
    deadline: Callable[[], float],
) -> tuple[list[Priced], dict[int, jshard.Report]]:
    """`ranked` with its best few in the order of their replays, and their reports by `id`."""
    best = ranked[0]
    close = [x for x in ranked if x.fits and x.seconds <= best.seconds * _WITHIN_ERROR]
    # The integer program's memory has been checked against the compiler's far more widely.
    is_doubtful = needs_estimate(best.outline) or ":" in (best.outline.remat or "")
    if not devices or len(close) < 2 - is_doubtful:
        return [*ranked], {}
    log(f"The cost model prefers {Candidate.of(best).flags}.")
    reports, scores, fitting = {}, {}, 0
    for x in close[: 2 * flags.shortlist]:
        log(f"Compiling {Candidate.of(x).flags} ...")
        own = jshard.make_mesh(**x.request.mesh.shape, devices=devices)
        scanned = dataclasses.replace(x.request, mesh=own, unroll=False)
        twin = price(scanned.with_memory(2**62) if x.request.unroll else scanned, deadline)
        report = reports[id(x)] = compile_step(twin.plan())
        # What the scan itself adds is taken from the cost model. A pipeline is a scan either way.
        other = x if x.outline.axes.stages else twin
        seconds = (report.step_ms or 0) / 1e3 + x.seconds - other.seconds
        peak = report.peak_bytes + x.peak - other.peak
        if peak > usable:
            log(f"It needs {format_bytes(peak)}, and does not fit.")
        scores[id(x)] = (2, 0.0) if peak > usable else (0, seconds)
        if (fitting := fitting + (peak <= usable)) == flags.shortlist:
            break
    return sorted(ranked, key=lambda x: scores.get(id(x), (1 + 2 * (not x.fits), 0))), reports


def devices_to_compile_for(request: Request) -> list[Any]:
    devices = devices_of(request.mesh)
    if devices and devices[0].platform == "cpu":
        return []
    if jax.process_count() > 1:
        log("Several hosts must agree, so the layout is chosen by the cost model alone.")
        return []
    try:
        return devices or jshard.absent_devices(request.hardware, request.mesh.size)
    except ShardingError as error:
        log(f"The layout is chosen by the cost model alone. {error}")
        return []
