"""A training job as the flags describe it: a model, a plan and a batch's shape."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

import jshard
import jshard.models
from jshard import ShardingError
from jshard.hardware.capabilities import check_card, default_dtype
from jshard.hardware.gpu import Hardware
from jshard.models.decoder import Config, Decoder
from jshard.models.hub import read_config
from jshard.models.lora import DEFAULT_RANK, LAYERS
from jshard.scripts.auto import Candidate, choose, request_for, reshaped
from jshard.scripts.devices import parse_mesh
from jshard.scripts.flags import JobFlags, is_given
from jshard.sharding.axes import Axes
from jshard.sharding.mesh import mesh_sizes
from jshard.sharding.rules_file import read_rules_file
from jshard.sharding.specs import parse_spec
from jshard.training.batch import check_batch
from jshard.utils.errors import nearest

# With no --seq and --batch: the longest sequence, and how many tokens each data shard gets.
_GPU_DEFAULTS, _CPU_DEFAULTS = (4096, 8192), (128, 128)
_PLAN_SETTINGS = ("zero", "microbatches", "reduce_dtype", "remat", "overlap", "fp8")


@dataclasses.dataclass(frozen=True)
class Job:
    flags: JobFlags
    config: Config
    create: Callable[[], Decoder]
    plan: jshard.Plan
    batch: int
    seq: int
    hardware: Hardware | None = None  # if it is for GPUs that are not attached
    candidates: tuple[Candidate, ...] = ()  # the layouts that --auto priced, the chosen one first

    @property
    def is_preset(self) -> bool:
        return self.flags.model in jshard.models.PRESETS

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return jshard.shard_batch(_batch_shapes(self.flags, self.batch, self.seq), self.plan)

    @property
    def flops_per_token(self) -> int:
        """6 N + 12 x layers x width x seq: N has no input embedding, and attention counts whole.

        A frozen weight gets no gradient, so counts 4 times.
        """
        config = self.config
        lookups = ("embed/", "positions/", "lm_head/")
        body = sum(
            (4 + 2 * p.trainable) * math.prod(p.shape)
            for p in self.plan.placements
            if not p.path.startswith(lookups)
        )
        head = self.plan.placements[self.plan.positions["embed/embedding"]]
        attention = 12 * config.layers * config.width * self.seq
        return body + (4 + 2 * head.trainable) * config.vocabulary * config.width + attention

    def initial_state(self, tx: optax.GradientTransformation) -> jshard.TrainState:
        if self.is_preset:
            return jshard.init_state(self.create, tx, self.plan)
        flags, plan = self.flags, self.plan
        lora = lora_options(flags, plan.compute_dtype)
        dtype = plan.compute_dtype if lora else "float32"
        model = jshard.models.load(flags.model, dtype=dtype, plan=plan, scan=flags.scan)
        return jshard.init_state(_with_lora(model, lora), tx, plan)

    def jitted_step(self, tx: optax.GradientTransformation) -> Any:
        loss = jshard.models.loss
        loss = jshard.manual.by_hand(loss) if self.flags.tp == "manual" else loss
        step = jshard.make_train_step(loss, tx, self.plan)
        return jax.jit(step, donate_argnums=0, compiler_options=jshard.compiler_options(self.plan))


def make_job(
    flags: JobFlags, mesh: Mesh | AbstractMesh, *, seed: int = 0, hardware: Hardware | None = None
) -> Job:
    """With --auto, or a saved plan for --rules, the job's mesh may have another shape."""
    saved, layout = read_rules_file(flags.rules) if flags.rules else ({}, None)
    asked, flags = flags, _with_layout(flags, layout)
    if flags.mesh != asked.mesh:
        mesh = reshaped(mesh, mesh_sizes(parse_mesh(flags.mesh), mesh.size))
    axes = Axes.of(mesh)
    on_gpu = axes.device is None or axes.device.platform != "cpu"
    config = _config(flags)
    longest, tokens = _GPU_DEFAULTS if on_gpu else _CPU_DEFAULTS
    seq = flags.seq or min(config.context, longest)
    batch = flags.batch or max(1, tokens // seq) * axes.batch_shards * flags.microbatches
    shapes = _batch_shapes(flags, batch, seq)
    if is_given(flags.mesh) or not flags.auto:
        check_batch(shapes, axes, flags.microbatches)
    config.check_length(seq)

    card = hardware or axes.device
    dtype = flags.dtype or default_dtype(card)
    notes = check_card(card, dtype, flags.fp8)
    lora = lora_options(flags, dtype)
    create = functools.partial(_create, config, lora, seed=seed, scan=flags.scan)
    settings: dict[str, Any] = {
        **{name: getattr(flags, name) for name in _PLAN_SETTINGS},
        "compute_dtype": dtype,
        "no_zero": flags.no_zero or (),
    }
    if flags.auto and flags.tp == "manual":
        raise ShardingError("--tp manual has one layout, so --auto has none to choose. Drop one.")
    if flags.auto:
        request = request_for(
            flags, create, shapes, mesh, hardware, _overrides(flags, saved), settings
        )
        plan, candidates = choose(flags, request, create)
        return Job(flags, config, create, _noted(plan, notes), batch, seq, hardware, candidates)
    if flags.memory or flags.auto_hardware:
        raise ShardingError("--memory and --auto-hardware are for the solver. Add --auto.")
    is_whole = layout is not None
    table = {} if is_whole else jshard.models.rules(jax.eval_shape(create) if lora else config)
    plan = jshard.make_plan(create, mesh, table, _overrides(flags, saved), **settings)
    check_batch(shapes, plan.axes, plan.microbatches)
    return Job(flags, config, create, _noted(plan, notes), batch, seq, hardware)


def _batch_shapes(flags: JobFlags, batch: int, seq: int) -> dict[str, jax.ShapeDtypeStruct]:
    keys = ("tokens", "segments") if flags.mask_documents else ("tokens",)
    return dict.fromkeys(keys, jax.ShapeDtypeStruct((batch, seq), jnp.int32))


def _noted(plan: jshard.Plan, notes: list[str]) -> jshard.Plan:
    """A plan on an abstract mesh knows nothing of the card that --hardware names."""
    return dataclasses.replace(
        plan, notes=(*plan.notes, *(x for x in notes if x not in plan.notes))
    )


def lora_options(flags: JobFlags, dtype: Any) -> dict[str, Any] | None:
    """For `add_lora`, if any flag asks for it."""
    if (flags.lora_rank, flags.lora_alpha) == (None, None) and not flags.lora:
        return None
    rank = flags.lora_rank or DEFAULT_RANK
    alpha = 2 * rank if flags.lora_alpha is None else flags.lora_alpha
    return {
        "targets": list(flags.lora or [LAYERS]),
        "rank": rank,
        "alpha": alpha,
        "dtype": str(dtype),
    }


def _create(config: Config, lora: dict[str, Any] | None, **options: Any) -> Decoder:
    return _with_lora(jshard.models.create(config, **options), lora)


def _with_lora(model: Decoder, lora: dict[str, Any] | None) -> Decoder:
    return jshard.models.add_lora(model, **lora) if lora else model


def with_saved_layout(flags: JobFlags) -> JobFlags:
    """`flags` with those that were not given taken from the [layout] of the --rules file."""
    return _with_layout(flags, read_rules_file(flags.rules)[1]) if flags.rules else flags


def _with_layout(flags: JobFlags, layout: dict[str, Any] | None) -> JobFlags:
    unsaid = {key: x for key, x in (layout or {}).items() if not is_given(getattr(flags, key))}
    return dataclasses.replace(flags, **unsaid)


def _config(flags: JobFlags) -> Config:
    presets = jshard.models.PRESETS
    if flags.model in presets:
        config = presets[flags.model]
        return dataclasses.replace(config, layers=flags.layers or config.layers)
    if "/" not in flags.model and not Path(flags.model).is_dir():
        raise ShardingError(
            f"--model {flags.model} is not a preset, a folder or a hub name (owner/model). "
            f"The nearest presets are {nearest(flags.model, presets)}."
        )
    if flags.layers:
        raise ShardingError("--layers cuts only a preset. Leave it out for a checkpoint.")
    return read_config(flags.model)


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
