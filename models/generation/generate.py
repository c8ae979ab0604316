"""`jshard.models.generate`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jshard
from jshard import ShardingError
from jshard.data.codec import Codec, load_codec
from jshard.models.decoder import Config, Decoder
from jshard.models.families import rules
from jshard.models.generation.decoding import new_tokens
from jshard.models.generation.programs import weights_for_generation
from jshard.models.generation.sampling import NOT_FINITE, make_sampling
from jshard.models.generation.text_stream import TextStream
from jshard.utils.errors import require_count

DEFAULT_MAX_TOKENS = 64
# No tokenizer packs more characters than this into a token, on average over a real text.
_CHARACTERS_A_TOKEN = 256


def generate(
    model: Decoder,
    prompts: str | Sequence[str] | Sequence[Sequence[int]],
    plan: jshard.Plan | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop: Iterable[int] | None = None,
    tp: str = "compiler",
    stream: Callable[[int, Any], None] | None = None,
) -> Any:
    """What follows each prompt, without the prompt: a text for a text, and tokens for tokens.

    Args:
      model: from `create` or `load`, or a train state's `params`. It is not changed.
      prompts: a text, or a list of texts or of lists of tokens, of any lengths.
      plan: the layout and the compute dtype. By default the family's rules, on the mesh that the
        weights are on and in their own dtype.
      tokenizer: for texts, a hub name, a folder, a tokenizer.json or "bytes".
      max_tokens: the most new tokens for a prompt. By default 64, or what the context has room for.
      temperature, top_k, top_p: applied in this order. With none of them, it is greedy.
      seed: the same one gives the same draws, on any mesh.
      stop: tokens that end a text, and are left out. By default, the tokenizer's end of text.
      tp: "compiler" or "manual": who writes tensor parallelism's collectives.
      stream: called as `stream(index, piece)` with each new token, or piece of text, as it comes.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(f"generate takes one of jshard's models, not a {type(model).__name__}.")
    sampling = make_sampling(temperature, top_k, top_p, seed)
    codec = None if tokenizer is None else load_codec(tokenizer)
    given = [prompts] if isinstance(prompts, str) else list(prompts)
    encoded, count = read_prompts(given, codec, model.config, max_tokens)
    ends = set(map(int, (codec.ends if codec else ()) if stop is None else stop))
    plan = plan or _default_plan(model)
    plan.axes.require_devices()

    steps = new_tokens(weights_for_generation(model, plan), plan, tp, encoded, count, sampling)
    pieces: Iterator[tuple[int, Any]] = _until_stopped(steps, ends, len(given))
    is_text = isinstance(given[0], str)
    if is_text and codec:
        pieces = _as_text(pieces, [TextStream(codec.decode, prompt) for prompt in encoded])
    results: list[Any] = [[] for _ in given]
    for index, piece in pieces:
        results[index].append(piece)
        if stream:
            stream(index, piece)
    results = ["".join(result) for result in results] if is_text else results
    return results[0] if isinstance(prompts, str) else results


def read_prompts(
    prompts: Sequence[Any], codec: Codec | None, config: Config, max_tokens: int | None
) -> tuple[list[list[int]], int]:
    """Each prompt's tokens, and how many are to follow, once all are known to fit the model."""
    if len({isinstance(prompt, str) for prompt in prompts}) != 1:
        raise ShardingError("Give at least one prompt, and all as texts or all as lists of tokens.")
    names = ["The prompt"] if len(prompts) == 1 else [f"Prompt {i}" for i in range(len(prompts))]
    encoded = [_tokens_of(*pair, codec, config) for pair in zip(names, prompts, strict=True)]
    longest, name = max(zip(map(len, encoded), names, strict=True))
    room = config.context - longest
    if max_tokens is not None:
        require_count("max_tokens", max_tokens)
    if room < (max_tokens or 1):
        raise ShardingError(
            f"{name} has {longest} tokens, and with {max_tokens or 1} more it will not fit the "
            f"model's context of {config.context}. Shorten it"
            + (f", or ask for at most {room} new tokens." if room > 0 else ".")
        )
    return encoded, max_tokens or min(DEFAULT_MAX_TOKENS, room)


def _tokens_of(name: str, prompt: Any, codec: Codec | None, config: Config) -> list[int]:
    if isinstance(prompt, str):
        if codec is None:
            raise ShardingError("A text needs tokenizer=: a hub name, a folder or 'bytes'.")
        if len(prompt) > _CHARACTERS_A_TOKEN * config.context:
            raise ShardingError(
                f"{name} has {len(prompt):,} characters, which will not fit the model's context "
                f"of {config.context} tokens. Shorten it."
            )
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ShardingError(f"{name} has bytes that are not UTF-8 text. Give it as UTF-8.")
        prompt = codec.encode(prompt) if prompt else []
    tokens = np.asarray(prompt)
    if tokens.size == 0:
        raise ShardingError(f"{name} is empty. Give at least one token to continue from.")
    if tokens.ndim != 1 or not np.issubdtype(tokens.dtype, np.integer):
        raise ShardingError(f"{name} must be a text or a list of tokens, as in [[1, 2], [3]].")
    if unknown := tokens[(tokens < 0) | (tokens >= config.vocabulary)].tolist():
        raise ShardingError(
            f"{name} has the token {unknown[0]}, and the model's vocabulary has only "
            f"{config.vocabulary}. Use the model's own tokenizer."
        )
    return tokens.tolist()


def _default_plan(model: Decoder) -> jshard.Plan:
    sharding = getattr(jax.tree.leaves(model)[0], "sharding", None)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    return jshard.make_plan(
        model, mesh if isinstance(mesh, Mesh) else jshard.make_mesh(), rules(model), zero=0
    )


def _until_stopped(
    steps: Iterator[np.ndarray], ends: set[int], count: int
) -> Iterator[tuple[int, int]]:
    going = dict.fromkeys(range(count))
    for tokens in (step for several in steps for step in several.tolist()):
        for index in list(going):
            if tokens[index] == NOT_FINITE:
                raise ShardingError(
                    "The model's logits are not finite. In float16 that is usually an overflow: "
                    "use bfloat16 or float32. Otherwise its weights are damaged."
                )
            if tokens[index] in ends:
                del going[index]
            else:
                yield index, tokens[index]
        if not going:
            return


def _as_text(
    tokens: Iterator[tuple[int, int]], streams: list[TextStream]
) -> Iterator[tuple[int, str]]:
    yield from ((i, text) for i, token in tokens if (text := streams[i].add(token)))
    yield from ((i, text) for i, stream in enumerate(streams) if (text := stream.flush()))
