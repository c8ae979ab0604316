"""The host's side of generation: shapes that recur, and a cache that grows with the text."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

import jshard
from jshard.models.generation.programs import TOKENS_A_CALL, programs_for
from jshard.models.generation.sampling import Sampling
from jshard.models.layers.decoder import Decoder

_SHORTEST_PREFILL, _FEWEST_SLOTS = 32, 128


def prefill_length(tokens: int, context: int) -> int:
    return min(_power_of_two(max(tokens, _SHORTEST_PREFILL)), context)


def slots_for(tokens: int, context: int) -> int:
    return min(_power_of_two(max(tokens, _FEWEST_SLOTS)), context)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def new_tokens(
    model: Decoder,
    plan: jshard.Plan,
    tp: str,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
) -> Iterator[np.ndarray]:
    """`count` new tokens for every prompt, as `[steps, prompts]` arrays of a few steps each."""
    done = 0
    for config, length in model.config.stages_of_generation(max(map(len, prompts)), count):
        staged = jax.tree.map(lambda x: x, model)
        staged.config, made = config, []
        for tokens in _stage(staged, plan, tp, prompts, length, sampling, done):
            made.append(tokens)
            yield tokens
        rows = zip(prompts, np.concatenate(made).T, strict=True)
        prompts, done = [[*prompt, *more] for prompt, more in rows], done + length


def _stage(
    model: Decoder,
    plan: jshard.Plan,
    tp: str,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
    done: int,
) -> Iterator[np.ndarray]:
    programs, context = programs_for(plan, tp), model.config.context
    rows = -(-len(prompts) // plan.axes.batch_shards) * plan.axes.batch_shards
    longest = max(map(len, prompts))
    padded = np.zeros((rows, prefill_length(longest, context)), np.int32)
    lengths = np.ones(rows, np.int32)
    for row, prompt in enumerate(prompts):
        padded[row, : len(prompt)], lengths[row] = prompt, len(prompt)

    def slots_after(made: int) -> int:
        return slots_for(longest + min(made + TOKENS_A_CALL, count) - 1, context)

    slots = slots_after(1)
    caches, cursor = programs.prefill(model, padded, lengths, sampling, slots, done)
    yield np.asarray(cursor.tokens)[None, : len(prompts)]
    waiting = None
    for made in range(1, count, TOKENS_A_CALL):
        if slots < slots_after(made):
            slots = slots_after(made)
            caches = programs.grow(caches, slots)
        caches, cursor, tokens = programs.decode(model, caches, cursor, sampling)
        # Tokens are read only once the next are queued, so that the devices never wait.
        if waiting is not None:
            yield np.asarray(waiting)[:, : len(prompts)]
        waiting = tokens
    if waiting is not None:
        yield np.asarray(waiting)[: count - made, : len(prompts)]
