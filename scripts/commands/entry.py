"""`--entry FILE.py:FUNCTION`: a user's own model, in place of one of jshard's."""

import dataclasses
import traceback
from collections.abc import Collection
from typing import Annotated, Any

import jax
import optax
from jax.sharding import AbstractMesh, Mesh
from typer import Option

import jshard
from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.models.finetuning.layout import Model, as_saved, filling_stages, lay_out
from jshard.models.finetuning.optimizers import Optimizer, make_optimizer
from jshard.models.finetuning.parsing import some_flags
from jshard.sharding.axes import Axes
from jshard.solver.search.shortlist import Candidate
from jshard.solver.solve import needs_key
from jshard.step.xla_options import jit_step
from jshard.utils.user_files import load_callable

Entry = Annotated[
    str | None,
    Option(
        metavar="FILE.py:FUNCTION",
        help="Your own model. The function returns loss_fn, init, a batch and rules.",
    ),
]
_LAYOUT = (
    *("mesh", "context_method", "zero", "rules", "settings", "no_zero", "microbatches", "remat"),
    *("offload", "virtual_stages", "dtype", "reduce_dtype", "state_dtype", "overlap", "fp8"),
)
_SOLVER = ("auto", "memory", "time_limit", "shortlist", "auto_hardware")
# For the commands that take these only with --entry.
LayoutFlags: Any = some_flags(JobFlags, _LAYOUT)


@dataclasses.dataclass(frozen=True)
class EntryJob:
    """It answers the commands as a `Job` does."""

    flags: JobFlags
    model: Model
    plan: jshard.Plan
    hardware: Hardware | None = None
    candidates: tuple[Candidate, ...] = ()
    optimizer: Optimizer = "adamw"

    @property
    def batch(self) -> int:
        return _shape_of(self.model)[0]

    @property
    def seq(self) -> int:
        return _shape_of(self.model)[1]

    @property
    def flops_per_token(self) -> None:
        """They are not known."""

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.seq

    @property
    def repeating_flags(self) -> str:
        return f"--auto {self.candidates[0].flags}"

    def jitted_step(self, tx: optax.GradientTransformation) -> Any:
        rng = jax.random.key(0) if needs_key(self.model.loss_fn, {}) else None
        return jit_step(
            jshard.make_train_step(self.model.loss_fn, tx, self.plan, rng=rng), self.plan
        )

    def placed_batch(self) -> Any:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.model.batch)):
            raise ShardingError("This command runs a step, so --entry must give a batch of arrays.")
        return jshard.shard_batch(self.model.batch, self.plan)

    def inspect(self, expert_imbalance: float = 1.0, tx: Any = None) -> jshard.Report:
        tx = tx or make_optimizer(1e-4, 1000, self.optimizer)
        state = jshard.abstract_state(self.model.init, tx, self.plan)
        batch = jshard.shard_batch(jax.eval_shape(lambda x: x, self.model.batch), self.plan)
        options: Any = {"hardware": self.hardware, "expert_imbalance": expert_imbalance}
        return jshard.inspect(self.jitted_step(tx), state, batch, plan=self.plan, **options)

    def as_written(self, mesh: Mesh | AbstractMesh) -> "EntryJob":
        """With ZeRO alone, and the same dtypes and microbatches."""
        plan = jshard.make_plan(
            self.model.init,
            mesh,
            microbatches=self.plan.microbatches,
            compute_dtype=self.plan.compute_dtype,
            recognize=False,
        )
        return dataclasses.replace(self, plan=plan)


def entry_job(
    entry: str,
    flags: JobFlags,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None = None,
    optimizer: Optimizer = "adamw",
) -> EntryJob:
    model, (flags, mesh) = _load(entry), as_saved(flags, mesh)
    flags = filling_stages(
        dataclasses.replace(flags, model=entry), Axes.of(mesh), _shape_of(model)[0]
    )
    plan, candidates = lay_out(flags, model, mesh, hardware, optimizer)
    return EntryJob(flags, model, plan, hardware, candidates, optimizer)


def job_for(
    entry: str | None,
    flags: JobFlags,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None,
    optimizer: Optimizer,
) -> Job | EntryJob:
    if entry is None:
        return make_job(flags, mesh, hardware=hardware, optimizer=optimizer)
    return entry_job(entry, flags, mesh, hardware, optimizer)


def check_flags(entry: str | None, flags: Any, allowed: Collection[str] = ()) -> None:
    """Refuse those that describe one of jshard's own models or jobs."""
    allowed = (*_LAYOUT, *_SOLVER, "cpu_devices", *allowed)
    if entry is not None and (given := [x for x in _given(flags) if x not in allowed]):
        raise ShardingError(f"{_spelt(given[0])} does not apply to --entry. Leave it out.")


def job_flags(entry: str | None, layout: Any, cpu_devices: int | None) -> JobFlags:
    if entry is None and (given := _given(layout)):
        raise ShardingError(f"{_spelt(given[0])} lays out your own model, so it needs --entry.")
    return JobFlags(**vars(layout), cpu_devices=cpu_devices)


def _given(flags: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(flags) if getattr(flags, x.name) != x.default]


def _spelt(name: str) -> str:
    flags = {"settings": "set", "parts": "part", "list_cases": "list"}
    return f"--{flags.get(name, name).replace('_', '-')}"


def _shape_of(model: Model) -> tuple[int, int]:
    """The examples, and the second dimension of the first array that has one."""
    shapes = [x.shape for x in jax.tree.leaves(model.batch) if getattr(x, "shape", ())]
    if not shapes:
        raise ShardingError("--entry's batch must hold arrays, with the examples first.")
    return shapes[0][0], next((shape[1] for shape in shapes if len(shape) > 1), 1)


def _load(entry: str) -> Model:
    function, name = load_callable("--entry", entry), entry.rpartition(":")[2]
    try:
        returned = function()
    except Exception as error:
        raise ShardingError(f"--entry {entry} failed:\n{traceback.format_exc(-3)}") from error
    if not isinstance(returned, tuple | list) or len(returned) != 4 or not callable(returned[0]):
        raise ShardingError(
            f"{name} must return loss_fn, init, a batch and rules, which may be {{}}."
        )
    return Model(*returned)
