"""GRPO (Shao et al., 2024), with TRL's defaults: a mean over all tokens, and no KL term."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard import Mean, Output, ShardingError, TrainState
from jshard.data.prompts import preview_prompts, read_prompt_records
from jshard.models.finetuning.objectives.base import Metrics, Setting
from jshard.models.finetuning.objectives.reference import (
    WithReference,
    as_bits,
    from_bits,
    on_host,
    row_shapes,
)
from jshard.models.finetuning.objectives.reward_functions import RewardFunctions
from jshard.models.finetuning.objectives.rounds import Rounds, Sizes
from jshard.models.generation.prompts import DEFAULT_ANSWER_TOKENS
from jshard.models.layers.branches import by_text
from jshard.models.layers.decoder import Decoder
from jshard.step.losses import combined
from jshard.trainer.validation import values_of

GROUP, CLIP = 8, 0.2
_TRAINING, _VALIDATION = 0, 1  # They draw apart.


@dataclasses.dataclass(frozen=True)
class Rewards(WithReference):
    reads = ("beta", "max_tokens", "group", "reward", "temperature", "sample_batch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.flags.temperature is None or 1e-3 <= self.flags.temperature <= 1e3):
            raise ShardingError(
                "--temperature must be from 0.001 to 1000, so that a group differs."
            )

    def loss(self, model: Decoder, batch: Any, key: jax.Array | None = None) -> Output:
        """The ratio is 1, unless the batch has the `old` log-probabilities of earlier weights."""
        now, places = self.log_probs(model, batch), batch["branches"]
        old = from_bits(batch["old"]) if "old" in batch else jax.lax.stop_gradient(now)
        rewards = jnp.nansum(from_bits(batch["rewards"]), -1)
        spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
        advantages = ((rewards - rewards.mean(1, keepdims=True)) / spread)[..., None]
        ratio, is_target = jnp.exp(by_text(now - old, places)), by_text(batch["mask"], places)
        each = -jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        count, metrics = is_target.sum(), self.metrics(batch)
        if beta := self.flags.beta:
            gap = by_text(self.reference(model, batch, self.log_probs) - now, places)
            divergence = (jnp.exp(gap) - gap - 1) * ratio
            each += beta * divergence
            metrics["kl"] = Mean((divergence * is_target).sum(), count)
        return Output(Mean((each * is_target).sum(), count), metrics)

    def metrics(self, batch: Any) -> dict[str, Mean]:
        by_function, is_group = from_bits(batch["rewards"]), batch["mask"].any(1)
        rewards, groups = jnp.nansum(by_function, -1), is_group.sum()
        texts = groups * rewards.shape[1]
        found = {
            "reward": Mean(rewards.sum(), texts),
            "reward_std": Mean(rewards.std(1, ddof=1).sum(), groups),
            "completion_tokens": Mean(batch["mask"].sum(), texts),
            "ended": Mean(batch["ended"].sum(), texts),
        }
        entries = self.flags.reward or ()
        names = [entry.rpartition(":")[2] for entry in entries if len(entries) > 1]
        for i, name in enumerate(names):
            name += f"_{i + 1}" * (names.count(name) > 1)
            own = by_function[..., i]
            applies = ~jnp.isnan(own) & is_group[:, None]
            found[f"reward_{name}"] = Mean(jnp.nansum(own), applies.sum())
        return found

    def sizes(self, seq: int) -> Sizes:
        answer = self.flags.max_tokens or min(DEFAULT_ANSWER_TOKENS, seq // 2)
        if seq > self.config.context:
            raise ShardingError(
                f"--seq {seq} is over the model's context of {self.config.context}."
            )
        if answer >= seq:
            raise ShardingError(
                f"--max-tokens {answer} leaves no room for a prompt in --seq {seq}. Raise --seq."
            )
        return Sizes(seq - answer, answer, self.flags.group or GROUP)

    def read(self, data: Any, **options: Any) -> Any:
        RewardFunctions(self.flags.reward or ())  # They are refused before the data is read.
        return read_prompt_records(data, longest=self.sizes(options["seq"]).prompt, **options)

    def preview(self, data: Any, count: int, **options: Any) -> list[dict[str, Any]]:
        return preview_prompts(data, count, **options)

    def batch_shapes(self, batch: int, seq: int) -> dict[str, Any]:
        shape, functions = self.sizes(seq).shape, len(self.flags.reward or ()) or 1
        own = {"rewards": (shape.texts, functions), "ended": (shape.texts,)}
        kept = {"reference": (shape.width,)} if self.keeps_reference else {}
        return row_shapes(batch, shape, **own, **kept)

    @property
    def keeps_reference(self) -> bool:
        """Whether the first weights stay in memory."""
        return bool(self.flags.beta) and not self.is_reference_in_step

    def batches(self, dataset: Any, setting: Setting) -> Callable[[int, TrainState], Any]:
        if setting.course.get("ramp"):
            raise ShardingError("GRPO's programs are compiled for one batch. Drop --batch-ramp.")
        rounds, order = self._rounds(dataset, setting), super().batches(dataset, setting)
        first, read = functools.cache(setting.first_weights), on_host(self.log_probs, setting.plan)

        def batch_at(step: int, state: TrainState) -> dict[str, Any]:
            seed = setting.seed, _TRAINING, step
            batch = rounds.batch(state.params, order[step]["number"], seed)
            if not self.keeps_reference:
                return batch
            parts = np.split(np.arange(setting.batch), setting.plan.microbatches)
            found = [read(first(), {name: x[own] for name, x in batch.items()}) for own in parts]
            return batch | {"reference": as_bits(np.concatenate(found))}

        return batch_at

    def validation(self, dataset: Any, setting: Setting) -> Metrics:
        """Its `loss` is minus the reward. Each validation makes the same draws."""
        rounds = self._rounds(dataset, setting)
        order = dataset.validation_batches(setting.batch, setting.validation_limit)

        def validate(model: Decoder) -> dict[str, Any]:
            each = (
                self.metrics(rounds.batch(model, x["number"], (setting.seed, _VALIDATION, i)))
                for i, x in enumerate(order)
            )
            found = values_of(functools.reduce(lambda x, y: combined(x, y, jnp), each))
            return {"loss": -found["reward"], **found}

        return validate

    def _rounds(self, dataset: Any, setting: Setting) -> Rounds:
        return Rounds(dataset, self.sizes(dataset.seq), self.flags, setting.plan)
