"""A training job as the flags describe it: a model, a plan and a batch's shape."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

import jshard
import jshard.manual
from jshard import ShardingError
from jshard.hardware.capabilities import check_card, default_dtype
from jshard.hardware.gpu import Hardware
from jshard.models.creation import rules
from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.objective import NextToken, Objective
from jshard.models.finetuning.optimizers import Optimizer, make_optimizer
from jshard.models.finetuning.recipe import Recipe, Start, make_recipe
from jshard.models.finetuning.runs import find_start
from jshard.models.finetuning.solving import request_for
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.sharding.axes import Axes
from jshard.sharding.mesh import mesh_sizes, reshaped
from jshard.sharding.plan.rules_file import read_rules_file
from jshard.sharding.plan.stages import lightest_zero
from jshard.sharding.specs import parse_spec
from jshard.solver.search.choice import Search, choose_layout
from jshard.solver.search.shortlist import Candidate
from jshard.step.batch import check_batch
from jshard.step.xla_options import jit_step
from jshard.utils.defaults import DefaultNumber, is_given
from jshard.utils.log import log

# With no --seq and --batch: the longest sequence, and how many tokens each data shard gets.
_GPU_DEFAULTS, _CPU_DEFAULTS = (4096, 8192), (128, 128)
_PLAN_SETTINGS = (
    "zero",
    "microbatches",
    "reduce_dtype",
    "remat",
    "overlap",
    "fp8",
    "offload",
    "virtual_stages",
)


@dataclasses.dataclass(frozen=True)
class Job:
    flags: JobFlags
    recipe: Recipe
    objective: Objective
    plan: jshard.Plan
    batch: int
    seq: int
    hardware: Hardware | None = None  # if it is for GPUs that are not attached
    candidates: tuple[Candidate, ...] = ()  # the layouts that --auto priced, the chosen one first
    optimizer: Optimizer = "adamw"

    @property
    def config(self) -> Config:
        return self.objective.config

    def create(self) -> Decoder:
        return self.recipe.create()

    @property
    def is_preset(self) -> bool:
        return self.recipe.start.is_random

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return jshard.shard_batch(self.objective.batch_shapes(self.batch, self.seq), self.plan)

    @property
    def flops_per_token(self) -> int:
        return self.objective.flops_per_token(self.plan, self.seq)

    @property
    def repeating_flags(self) -> str:
        """With the model's flags, these leave `--auto` only the weights' layouts to choose."""
        return f"--auto --batch {self.batch} --seq {self.seq} {self.candidates[0].flags}"

    def initial_state(self, tx: optax.GradientTransformation) -> jshard.TrainState:
        return jshard.init_state(self.recipe.first_params(self.plan), tx, self.plan)

    @property
    def loss(self) -> Callable[..., Any]:
        loss = self.objective.loss
        return jshard.manual.by_hand(loss) if self.flags.tp == "manual" else loss

    @property
    def rng(self) -> jax.Array | None:
        """For dropout, and apart from the key that draws a preset's weights."""
        if not (self.flags.dropout and self.recipe.has_dropout):
            return None
        return jax.random.fold_in(jax.random.key(self.recipe.seed), 2**31)

    def jitted_step(self, tx: optax.GradientTransformation) -> Any:
        return jit_step(jshard.make_train_step(self.loss, tx, self.plan, rng=self.rng), self.plan)

    def inspect(self, expert_imbalance: float = 1.0) -> jshard.Report:
        """The report on the very step that `jshard train` would run."""
        tx = make_optimizer(1e-4, 1000, self.optimizer)
        state = jshard.abstract_state(self.create, tx, self.plan)
        options: Any = {"hardware": self.hardware, "expert_imbalance": expert_imbalance}
        return jshard.inspect(
            self.jitted_step(tx), state, self.batch_shapes, plan=self.plan, **options
        )


def make_job(
    flags: JobFlags,
    mesh: Mesh | AbstractMesh,
    *,
    seed: int = 0,
    hardware: Hardware | None = None,
    tokenizer: str | None = None,
    recipe: Recipe | None = None,
    start: Start | None = None,
    begun: Mapping[str, Any] | None = None,
    markup: Iterable[int] = (),
    optimizer: Optimizer = "adamw",
) -> Job:
    """With --auto, or a saved plan for --rules, the job's mesh may have another shape.

    `tokenizer` is what --grow-vocabulary grows the model for. A `recipe` gives the model instead.
    `start`, `begun` and `markup` are as for `make_recipe`.
    """
    saved, layout = read_rules_file(flags.rules) if flags.rules else ({}, None)
    asked, flags = flags, _with_layout(flags, layout)
    if flags.mesh != asked.mesh:
        mesh = reshaped(mesh, mesh_sizes(parse_mesh(flags.mesh), mesh.size))
    axes = Axes.of(mesh)
    on_gpu = axes.device is None or axes.device.platform != "cpu"
    card = hardware or axes.device
    dtype = flags.dtype or default_dtype(card)
    recipe = recipe or make_recipe(
        flags,
        dtype,
        start or find_start(flags),
        seed=seed,
        tokenizer=tokenizer,
        begun=begun,
        markup=markup,
    )
    config, create = recipe.config, recipe.create
    longest, tokens = _GPU_DEFAULTS if on_gpu else _CPU_DEFAULTS
    seq = flags.seq or min(config.context, longest)
    if axes.stages and not is_given(flags.microbatches):
        flags = dataclasses.replace(flags, microbatches=_filling_microbatches(flags.batch, axes))
    batch = flags.batch or max(1, tokens // seq) * axes.batch_shards * flags.microbatches
    objective = NextToken(flags, config)
    shapes, loss = objective.batch_shapes(batch, seq), objective.loss
    if is_given(flags.mesh) or not flags.auto:
        check_batch(shapes, axes, flags.microbatches)
    config.check_length(seq)

    notes = check_card(card, dtype, flags.fp8)
    settings: dict[str, Any] = {
        **{name: getattr(flags, name) for name in _PLAN_SETTINGS},
        "compute_dtype": dtype,
        "context_method": flags.context_method,
        "no_zero": flags.no_zero or (),
    }
    if flags.auto and flags.tp == "manual":
        raise ShardingError("--tp manual has one layout, so --auto has none to choose. Drop one.")
    table = rules(jax.eval_shape(create) if recipe.has_lora else config)

    def job_of(plan: jshard.Plan, candidates: tuple[Candidate, ...] = ()) -> Job:
        plan = _noted(plan, notes)
        return Job(flags, recipe, objective, plan, batch, seq, hardware, candidates, optimizer)

    if flags.auto:
        overrides = _overrides(flags, saved)
        request = request_for(
            flags, loss, create, shapes, mesh, hardware, overrides, settings, optimizer
        )
        search = Search(
            time_limit=flags.time_limit,
            shortlist=flags.shortlist,
            is_mesh_fixed=is_given(flags.mesh),
            is_memory_given=bool(flags.memory),
            usual_rules=table,
        )
        job = job_of(*choose_layout(request, search))
        log(f"Chose {job.repeating_flags}")
        return job
    if flags.memory or flags.auto_hardware:
        raise ShardingError("--memory and --auto-hardware are for the solver. Add --auto.")
    if not begun and (flags.time_limit, flags.shortlist) != (
        JobFlags.time_limit,
        JobFlags.shortlist,
    ):
        raise ShardingError("--time-limit and --shortlist are for the solver. Add --auto.")
    table = {} if layout is not None else table
    plan = jshard.make_plan(create, mesh, table, _overrides(flags, saved), **settings)
    check_batch(shapes, plan.axes, plan.microbatches)
    if plan.axes.stages:
        plan.schedule.layers_by_chunk(config.layers)  # It refuses too few.
        if hardware and not is_given(flags.zero):  # An abstract mesh does not know its card.
            plan = dataclasses.replace(plan, zero=lightest_zero(plan, hardware.memory_bytes))
    return job_of(plan)


def _filling_microbatches(batch: int | None, axes: Axes) -> int:
    """Four for each stage, or as near to that as the batch divides into."""
    most = 4 * axes.size(axes.stages)
    rows = batch // axes.batch_shards if batch else most
    return DefaultNumber(max(count for count in range(1, most + 1) if max(rows, 1) % count == 0))


def _noted(plan: jshard.Plan, notes: list[str]) -> jshard.Plan:
    """A plan on an abstract mesh knows nothing of the card that --hardware names."""
    return dataclasses.replace(
        plan, notes=(*plan.notes, *(x for x in notes if x not in plan.notes))
    )


def with_saved_layout(flags: JobFlags) -> JobFlags:
    """`flags` with those that were not given taken from the [layout] of the --rules file."""
    return _with_layout(flags, read_rules_file(flags.rules)[1]) if flags.rules else flags


def _with_layout(flags: JobFlags, layout: dict[str, Any] | None) -> JobFlags:
    unsaid = {key: x for key, x in (layout or {}).items() if not is_given(getattr(flags, key))}
    return dataclasses.replace(flags, **unsaid)


def _overrides(flags: JobFlags, saved: dict[str, PartitionSpec]) -> dict[str, PartitionSpec]:
    """--set comes ahead of --rules. Of two with the same pattern, the later --set wins."""
    overrides = {}
    for setting in flags.settings or ():
        pattern, equals, spec = setting.rpartition("=")
        if not equals:
            raise ShardingError(
                f"--set {setting} must be PATTERN=SPEC: 'lm_head/kernel=None,model'."
            )
        overrides[pattern.strip()] = parse_spec(spec)
    return overrides | {key: x for key, x in saved.items() if key not in overrides}
