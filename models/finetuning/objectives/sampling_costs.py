"""What sampling from a live training state adds to a step, from its compiled programs."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import jshard
from jshard.hardware.gpu import Hardware
from jshard.models.finetuning.objectives.rewards import Rewards
from jshard.models.generation.decoding import Shapes, Work, slots_for
from jshard.models.generation.programs import (
    TOKENS_A_CALL,
    Texts,
    in_compute_dtype,
    programs_for,
    weights_for_generation,
)
from jshard.models.generation.sampling import Sampling
from jshard.sharding.plan.stages import without_pipeline


@dataclasses.dataclass(frozen=True)
class SamplingCosts:
    """Of a round in which every prompt and answer is as long as it may be. Bytes are a device's."""

    rows: int  # written at once
    tokens: int  # of all the answers, each with its prompt
    state_bytes: int  # of the training state, and of any reference
    weights_bytes: int  # gathered, in the compute dtype
    cache_bytes: int
    peak_bytes: int
    prefill_ms: float | None
    decode_ms: float | None


def sampling_costs(
    objective: Rewards,
    state: jshard.TrainState,
    plan: jshard.Plan,
    batch: int,
    seq: int,
    hardware: Hardware | None,
) -> SamplingCosts:
    (longest, count, group), flags = objective.sizes(seq), objective.flags
    plan, context = without_pipeline(plan), objective.config.context
    work = Work([()] * batch, count, group, flags.sample_batch)
    shapes = Shapes.of(work, plan.axes.batch_shards, longest, context)
    programs, model = programs_for(plan, flags.tp), weights_for_generation(state.params, plan)
    everywhere = plan.axes.sharding(PartitionSpec())
    numbers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32, sharding=everywhere)
    sampling, slots = Sampling(1.0), slots_for(max(seq - 1, shapes.length), context)
    prompts = numbers((shapes.prompts, shapes.length)), numbers((shapes.prompts,))
    arguments = model, *prompts, sampling, slots, Texts(*[numbers((shapes.texts,))] * 3)
    caches, cursor = programs.placed(programs.prefill.eval_shape(*arguments), shapes.rows)
    inspect = functools.partial(jshard.inspect, plan=plan, hardware=hardware)
    prefill = inspect(programs.prefill, *arguments)
    decode = inspect(programs.decode, model, caches, cursor, sampling)

    resident = _bytes(state) + objective.keeps_reference * _bytes(
        in_compute_dtype(state.params, plan)
    )
    cache, waves = _bytes(caches), math.ceil(batch * group / shapes.rows)
    peak = max(prefill.peak_bytes + cache * (shapes.texts < batch * group), decode.peak_bytes)
    peak = max(peak, 2 * _bytes(model) * flags.scan)  # A stack and its layers, for a moment.
    return SamplingCosts(
        rows=shapes.rows,
        tokens=batch * group * seq,
        state_bytes=resident,
        weights_bytes=_bytes(model),
        cache_bytes=cache,
        peak_bytes=resident + peak,
        prefill_ms=prefill.step_ms and prefill.step_ms * math.ceil(batch / shapes.prompts),
        decode_ms=decode.step_ms
        and decode.step_ms * waves * math.ceil((count - 1) / TOKENS_A_CALL),
    )


def _bytes(tree: Any) -> int:
    on_device = (x for x in jax.tree.leaves(tree) if x.sharding.memory_kind != "pinned_host")
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in on_device)
