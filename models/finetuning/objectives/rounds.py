"""GRPO's samples: a group for each prompt from the current weights, and their rewards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jshard import Plan
from jshard.data.examples import Shape, shared_row
from jshard.data.prompts import Prompt, Prompts
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.objectives.reference import as_bits
from jshard.models.finetuning.objectives.reward_functions import RewardFunctions
from jshard.models.generation.decoding import Work
from jshard.models.generation.generate import Ending, complete
from jshard.models.generation.sampling import Sampling
from jshard.models.layers.decoder import Decoder
from jshard.sharding.plan.stages import without_pipeline
from jshard.utils.runtime import processes


class Sizes(NamedTuple):
    prompt: int  # the most tokens
    answer: int
    group: int

    @property
    def shape(self) -> Shape:
        whole = self.prompt + self.group * self.answer
        return Shape(whole, self.group, self.prompt + self.answer)


class Rounds:
    def __init__(self, prompts: Prompts, sizes: Sizes, flags: JobFlags, plan: Plan) -> None:
        self._prompts, self._flags, self._plan = prompts, flags, without_pipeline(plan)
        self._sizes = sizes._replace(prompt=max(len(x.tokens) for x in prompts.examples))
        self.shape = self._sizes.shape.rounded(plan.axes)
        self._rewards = RewardFunctions(flags.reward or ())

    def batch(self, model: Decoder, numbers: np.ndarray, seed: Sequence[int]) -> dict[str, Any]:
        """A row for each of the prompts with these `numbers`, in which -1 fills a last batch."""
        # Those are sampled too, so that the programs keep their shapes.
        prompts = [self._prompts.examples[number] for number in np.maximum(numbers, 0)]
        groups = self._sample(model, prompts, seed)[: np.count_nonzero(numbers >= 0)]
        rewards, ends = self._score(prompts, groups), self._prompts.ends
        rows: list[Any] = [
            shared_row(x.tokens, group, self.shape)
            | {"rewards": as_bits(own), "ended": np.array([y[-1] in ends for y in group], np.int32)}
            for x, group, own in zip(prompts, groups, rewards, strict=False)
        ]
        blank = jax.tree.map(np.zeros_like, rows[0]) | shared_row([], [], self.shape)
        rows += [blank] * (len(numbers) - len(rows))
        return {name: np.stack([row[name] for row in rows]) for name in blank}

    def _sample(
        self, model: Decoder, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> list[list[list[int]]]:
        flags, (longest, count, group) = self._flags, self._sizes
        work = Work(
            [x.tokens.tolist() for x in prompts], count, group, flags.sample_batch, longest=longest
        )
        drawn = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)
        sampling = Sampling(float(flags.temperature or 1), seed=drawn)
        ending = Ending(self._prompts.ends, (), None, False)
        found = complete(model, self._plan, flags.tp, work, sampling, ending)
        return [[x.tokens for x in own] for own in found]

    def _score(self, prompts: Sequence[Prompt], groups: Sequence[list[list[int]]]) -> list[Any]:
        """Each process scores its share of the groups."""
        count, tokenizer, ends = jax.process_count(), self._prompts.tokenizer, self._prompts.ends

        def scored(i: int) -> list[list[float]]:
            texts = [tokenizer.decode([x for x in own if x not in ends]) for own in groups[i]]
            return self._rewards(prompts[i], texts, groups[i])

        own = range(jax.process_index(), len(groups), count)
        shares = processes.on_each_here(lambda: list(map(scored, own)))
        return [shares[i % count][i // count] for i in range(len(groups))]
