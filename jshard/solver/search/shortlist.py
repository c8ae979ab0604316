"""The layouts that were priced, and the compiler's verdict on its best few."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from jshard.hardware.compile_only import absent_devices
from jshard.hardware.topology import devices_of
from jshard.inspection.inspector import inspect
from jshard.inspection.report import Report
from jshard.sharding.mesh import describe_sizes, make_mesh
from jshard.solver.search.estimate import needs_estimate, price
from jshard.solver.search.request import Priced, Request
from jshard.step.batch import shard_batch
from jshard.step.state import abstract_state
from jshard.step.train_step import make_train_step
from jshard.step.xla_options import jit_step
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.text import format_bytes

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
    def of(cls, priced: Priced, report: Report | None = None) -> "Candidate":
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
    ranked: Sequence[Priced],
    count: int,
    devices: Sequence[Any],
    usable: int,
    deadline: Callable[[], float],
) -> tuple[list[Priced], dict[int, Report]]:
    """`ranked` with its best `count` in the order of their replays, and their reports by `id`."""
    best = ranked[0]
    close = [x for x in ranked if x.fits and x.seconds <= best.seconds * _WITHIN_ERROR]
    # The integer program's memory has been checked against the compiler's far more widely.
    is_doubtful = needs_estimate(best.outline) or ":" in (best.outline.remat or "")
    has_rivals = len(close) > 1
    if not (devices and close and (has_rivals or is_doubtful)):
        return [*ranked], {}
    log(f"The cost model prefers {Candidate.of(best).flags}.")
    reports, fitting, too_large = {}, [], []
    for x in close[: 2 * count]:
        log(f"Compiling {Candidate.of(x).flags} ...")
        own = make_mesh(**x.request.mesh.shape, devices=devices)
        scanned = dataclasses.replace(x.request, mesh=own, unroll=False)
        twin = price(scanned.with_memory(2**62) if x.request.unroll else scanned, deadline)
        report = reports[id(x)] = _compile(twin)
        # What the scan itself adds is taken from the cost model. A pipeline is a scan either way.
        other = x if x.outline.axes.stages else twin
        seconds = (report.step_ms or 0) / 1e3 + x.seconds - other.seconds
        peak = report.peak_bytes + x.peak - other.peak
        if peak > usable:
            log(f"It needs {format_bytes(peak)}, and does not fit.")
            too_large.append(x)
        else:
            fitting.append((seconds, x))
        if len(fitting) == count:
            break
    fitting.sort(key=lambda pair: pair[0])
    rest = [x for x in ranked if id(x) not in reports]
    order = [*(x for _, x in fitting), *(x for x in rest if x.fits), *too_large]
    return [*order, *(x for x in rest if not x.fits)], reports


def _compile(priced: Priced) -> Report:
    request, plan = priced.request, priced.plan()
    tx = request.settings.get("tx") or optax.adamw(1e-4)
    rng = jax.random.key(0) if request.has_key else None
    step = jit_step(make_train_step(request.loss_fn, tx, plan, rng=rng), plan)
    arguments: Any = abstract_state(request.abstract, tx, plan), shard_batch(request.batch, plan)
    if request.extras:
        step, arguments = step.lower(*arguments, **request.extras), ()
    return inspect(step, *arguments, plan=plan, hardware=request.hardware)


def devices_to_compile_for(request: Request, is_hardware_absent: bool) -> list[Any]:
    devices = devices_of(request.mesh)
    if devices and devices[0].platform == "cpu":
        if not is_hardware_absent:
            return []
        devices = []
    if jax.process_count() > 1:
        log("Several hosts must agree, so the layout is chosen by the cost model alone.")
        return []
    try:
        return devices or absent_devices(request.hardware, request.mesh.size)
    except ShardingError as error:
        log(f"The layout is chosen by the cost model alone. {error}")
        return []
