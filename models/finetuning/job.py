"""A training job as the flags describe it: a model, a plan and a batch's shape."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, Mesh

import jshard
import jshard.manual
from jshard.hardware.capabilities import default_dtype
from jshard.hardware.gpu import Hardware
from jshard.models.creation import rules
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.layout import Model, as_saved, filling_stages, lay_out
from jshard.models.finetuning.objectives import Objective, Rewards, make_objective
from jshard.models.finetuning.objectives.sampling_costs import SamplingCosts, sampling_costs
from jshard.models.finetuning.optimizers import Optimizer, make_optimizer
from jshard.models.finetuning.recipe import Recipe, Start, make_recipe
from jshard.models.finetuning.runs import find_start
from jshard.models.generation.programs import in_compute_dtype
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.sharding.axes import Axes
from jshard.solver.search.shortlist import Candidate
from jshard.step.batch import check_batch
from jshard.step.xla_options import jit_step
from jshard.utils.defaults import is_given
from jshard.utils.log import log

# With no --seq and --batch: the longest sequence, and how many tokens each data shard gets.
_GPU_DEFAULTS, _CPU_DEFAULTS = (4096, 8192), (128, 128)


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
    def model(self) -> Model:
        return _as_model(self.recipe, self.objective, self.batch, self.seq)

    @property
    def is_preset(self) -> bool:
        return self.recipe.start.is_random

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return jshard.shard_batch(self.objective.batch_shapes(self.batch, self.seq), self.plan)

    @property
    def tokens_per_step(self) -> int:
        return self.objective.batch_shapes(self.batch, self.seq)["tokens"].size

    @property
    def flops_per_token(self) -> int:
        return self.objective.flops_per_token(self.plan, self.seq)

    @property
    def repeating_flags(self) -> str:
        """With the model's flags, these leave `--auto` only the weights' layouts to choose."""
        return f"--auto --batch {self.batch} --seq {self.seq} {self.candidates[0].flags}"

    def initial_state(self, tx: optax.GradientTransformation) -> jshard.TrainState:
        return jshard.init_state(self.recipe.first_params(self.plan), tx, self.plan)

    def first_weights(self) -> Decoder:
        """With no optimizer's state, and in the compute dtype."""
        state = self.initial_state(optax.identity())
        return in_compute_dtype(state.params, self.plan)

    @property
    def loss(self) -> Callable[..., Any]:
        if self.flags.quantize and not self.recipe.has_lora:
            raise jshard.ShardingError(
                "--quantize freezes the model. To train it, add --lora-rank."
            )
        loss = self.objective.loss
        return jshard.manual.by_hand(loss) if self.flags.tp == "manual" else loss

    @property
    def rng(self) -> jax.Array | None:
        """For dropout, and apart from the key that draws a preset's weights."""
        is_wanted = self.flags.dropout and "lora_dropout" in self.objective.reads
        if not (is_wanted and self.recipe.has_dropout):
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

    def sampling_costs(self) -> SamplingCosts | None:
        """None if it draws no samples."""
        if not isinstance(self.objective, Rewards):
            return None
        tx = make_optimizer(1e-4, 1000, self.optimizer)
        state = jshard.abstract_state(self.create, tx, self.plan)
        return sampling_costs(self.objective, state, self.plan, self.batch, self.seq, self.hardware)


def _as_model(recipe: Recipe, objective: Objective, batch: int, seq: int) -> Model:
    is_changed = recipe.has_lora or recipe.flags.quantize
    table = rules(jax.eval_shape(recipe.create) if is_changed else recipe.config)
    return Model(objective.loss, recipe.create, objective.batch_shapes(batch, seq), table)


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
    flags, mesh = as_saved(flags, mesh)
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
    config = recipe.config
    longest, tokens = _GPU_DEFAULTS if on_gpu else _CPU_DEFAULTS
    seq = flags.seq or min(config.context, longest)
    flags = filling_stages(flags, axes, flags.batch)
    objective = make_objective(flags, config)
    rows = max(1, tokens // objective.batch_shapes(1, seq)["tokens"].shape[1])
    batch = flags.batch or rows * axes.batch_shards * flags.microbatches
    shapes = objective.batch_shapes(batch, seq)
    if is_given(flags.mesh) or not flags.auto:
        check_batch(shapes, axes, flags.microbatches)
    config.check_length(seq)

    model = _as_model(recipe, objective, batch, seq)
    plan, candidates = lay_out(flags, model, mesh, hardware, optimizer, is_begun=bool(begun))
    if plan.axes.stages and not flags.auto:
        plan.schedule.layers_by_chunk(config.layers)  # It refuses too few.
    job = Job(flags, recipe, objective, plan, batch, seq, hardware, candidates, optimizer)
    if flags.auto:
        log(f"Chose {job.repeating_flags}")
    return job
