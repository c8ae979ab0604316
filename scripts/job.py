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
from jshard.batch import check_rows
from jshard.errors import nearest
from jshard.mesh import Axes
from jshard.models.decoder import Config, Decoder
from jshard.models.hub import read_config
from jshard.scripts.flags import JobFlags
from jshard.specs import parse_spec

# With no --seq and --batch: the longest sequence, and how many tokens each data shard gets.
_GPU_DEFAULTS, _CPU_DEFAULTS = (4096, 8192), (128, 128)


@dataclasses.dataclass(frozen=True)
class Job:
    flags: JobFlags
    config: Config
    create: Callable[[], Decoder]
    plan: jshard.Plan
    batch: int
    seq: int

    @property
    def is_preset(self) -> bool:
        return self.flags.model in jshard.models.PRESETS

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        tokens = jax.ShapeDtypeStruct((self.batch, self.seq), jnp.int32)
        return jshard.shard_batch({"tokens": tokens}, self.plan)

    @property
    def flops_per_token(self) -> int:
        """6 N + 12 x layers x width x seq: N has no input embedding, and attention counts whole."""
        config = self.config
        lookups = ("embed/", "positions/", "lm_head/")
        body = sum(
            math.prod(p.shape) for p in self.plan.placements if not p.path.startswith(lookups)
        )
        return (
            6 * (body + config.vocabulary * config.width)
            + 12 * config.layers * config.width * self.seq
        )

    def initial_state(self, tx: optax.GradientTransformation) -> jshard.TrainState:
        if self.is_preset:
            return jshard.init_state(self.create, tx, self.plan)
        model = jshard.models.load(self.flags.model, plan=self.plan, scan=self.flags.scan)
        return jshard.init_state(model, tx, self.plan)

    def jitted_step(self, tx: optax.GradientTransformation) -> Any:
        step = jshard.make_train_step(jshard.models.loss, tx, self.plan)
        return jax.jit(step, donate_argnums=0, compiler_options=jshard.compiler_options(self.plan))


def make_job(flags: JobFlags, mesh: Mesh | AbstractMesh, *, seed: int = 0) -> Job:
    axes = Axes.of(mesh)
    on_gpu = axes.device is None or axes.device.platform != "cpu"
    config = _config(flags)
    longest, tokens = _GPU_DEFAULTS if on_gpu else _CPU_DEFAULTS
    seq = flags.seq or min(config.context, longest)
    batch = flags.batch or max(1, tokens // seq) * axes.batch_shards * flags.microbatches
    check_rows({"tokens": jax.ShapeDtypeStruct((batch, seq), jnp.int32)}, axes, flags.microbatches)
    config.check_length(seq)

    create = functools.partial(jshard.models.create, config, seed=seed, scan=flags.scan)
    plan = jshard.make_plan(
        create,
        mesh,
        jshard.models.rules(config),
        _overrides(flags),
        zero=flags.zero,
        microbatches=flags.microbatches,
        compute_dtype=flags.dtype or ("bfloat16" if on_gpu else "float32"),
        reduce_dtype=flags.reduce_dtype,
        remat=flags.remat,
        overlap=flags.overlap,
        no_zero=flags.no_zero or (),
        fp8=flags.fp8,
    )
    return Job(flags, config, create, plan, batch, seq)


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


def _overrides(flags: JobFlags) -> dict[str, PartitionSpec]:
    """--set comes ahead of --rules. Of two with the same pattern, the later --set wins."""
    overrides = {}
    for setting in flags.settings or ():
        pattern, equals, spec = setting.rpartition("=")
        if not equals:
            raise ShardingError(
                f"--set {setting} must be PATTERN=SPEC: 'lm_head/kernel=None,model'."
            )
        overrides[pattern.strip()] = parse_spec(spec)
    for pattern, saved in (jshard.read_rules(flags.rules) if flags.rules else {}).items():
        overrides.setdefault(pattern, saved)
    return overrides
