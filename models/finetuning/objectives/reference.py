"""What DPO and GRPO share: rows of texts with one prompt, and the model that the run began with."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import jshard
from jshard import Plan, ShardingError
from jshard.data.examples import Shape
from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.objectives.base import Objective
from jshard.models.finetuning.recipe import lora_options
from jshard.models.layers.decoder import Decoder
from jshard.models.lora import without_lora
from jshard.models.scoring import log_probs
from jshard.step.xla_options import compiler_options


@dataclasses.dataclass(frozen=True)
class WithReference(Objective):
    learning_rate, lora_learning_rate = 1e-6, 1e-5

    def __post_init__(self) -> None:
        if not math.isfinite(self.flags.beta or 0):
            raise ShardingError("--beta must be a finite number.")

    @functools.cached_property
    def is_reference_in_step(self) -> bool:
        """Whether it is the model without its LoRA. A pipeline runs its layers only once."""
        has_stages = parse_mesh(self.flags.mesh or "data=-1").get("stage", 1) != 1
        return bool(lora_options(self.flags, None)) and not (has_stages or self.flags.auto)

    def log_probs(self, model: Decoder, batch: Any) -> jax.Array:
        texts = {name: batch[name] for name in ("tokens", "mask", "branches")}
        return log_probs(model, texts, temperature=self.flags.temperature or 1.0)

    def reference(self, model: Decoder, batch: Any, read: Callable[..., jax.Array]) -> jax.Array:
        """What `read(model, batch)` gives for the reference, unless the batch has that."""
        if "reference" in batch:
            return from_bits(batch["reference"])
        return jax.lax.stop_gradient(read(without_lora(model), batch))


def row_shapes(batch: int, shape: Shape, **others: tuple[int, ...]) -> dict[str, Any]:
    sizes = {"tokens": (shape.width,), "branches": (shape.texts, shape.length), **others}
    found = {name: jax.ShapeDtypeStruct((batch, *x), jnp.int32) for name, x in sizes.items()}
    return found | {"mask": jax.ShapeDtypeStruct((batch, shape.width), jnp.bool_)}


def on_host(read: Callable[..., jax.Array], plan: Plan) -> Callable[[Decoder, Any], np.ndarray]:
    """`read(model, batch)` compiled, with its whole result on every process."""
    plan = dataclasses.replace(plan, microbatches=1)
    options: Any = {"compiler_options": compiler_options(plan)}
    compiled = jax.jit(
        jshard.apply(read, plan), out_shardings=plan.axes.sharding(PartitionSpec()), **options
    )
    return lambda model, batch: np.asarray(compiled(model, jshard.shard_batch(batch, plan)))


def as_bits(numbers: Any) -> np.ndarray:
    """A step would round a batch's floats to the compute dtype."""
    return np.asarray(numbers, np.float32).view(np.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
