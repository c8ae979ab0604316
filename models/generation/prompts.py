"""Texts, chats and lists of tokens, as tokens that fit the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jshard.data.chats.template import ChatTemplate, View
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.models.layers.config import Config
from jshard.utils.errors import ShardingError, require_count

DEFAULT_MAX_TOKENS, DEFAULT_ANSWER_TOKENS = 64, 512
# No tokenizer packs more characters than this into a token, on average over a real text.
_CHARACTERS_A_TOKEN = 256


def is_chat(prompt: Any) -> bool:
    if isinstance(prompt, Mapping):  # with its own tools, or arguments for the template
        return "messages" in prompt
    return isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)


def read_prompts(
    prompts: Sequence[Any],
    tokenizer: Tokenizer | None,
    template: ChatTemplate | None,
    config: Config,
    max_tokens: int | None,
    variables: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
) -> tuple[list[list[int]], int]:
    """Each prompt's tokens, and how many are to follow, once all are known to fit the model."""
    if len({(isinstance(prompt, str), is_chat(prompt)) for prompt in prompts}) != 1:
        raise ShardingError(
            "Give at least one prompt, and all as texts, all as chats or all as lists of tokens."
        )
    if names is None:
        names = [f"Prompt {i}" if len(prompts) > 1 else "The prompt" for i in range(len(prompts))]
    named = zip(names, prompts, strict=True)
    encoded = [tokens_of(*pair, tokenizer, template, config, variables) for pair in named]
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
    return encoded, max_tokens or min(
        DEFAULT_ANSWER_TOKENS if template else DEFAULT_MAX_TOKENS, room
    )


def tokens_of(
    name: str,
    prompt: Any,
    tokenizer: Tokenizer | None,
    template: ChatTemplate | None,
    config: Config,
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    if template:
        if isinstance(prompt, Mapping):
            own = {name: x for name, x in prompt.items() if name != "messages"}
            prompt, variables = prompt["messages"], {**(variables or {}), **own}
        if not all(isinstance(x, Mapping) and isinstance(x.get("role"), str) for x in prompt):
            raise ShardingError(f"In {name.lower()}, each message must be a dict with a role.")
        prompt = template.render_views(prompt, [View(len(prompt), True)], variables or {})[0]
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ShardingError("A text needs tokenizer=: a hub name, a folder or 'bytes'.")
        if len(prompt) > _CHARACTERS_A_TOKEN * config.context:
            raise ShardingError(
                f"{name} has {len(prompt):,} characters, which will not fit the model's context "
                f"of {config.context} tokens. Shorten it."
            )
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ShardingError(f"{name} has bytes that are not UTF-8 text. Give it as UTF-8.")
        # A template writes any start token itself.
        prompt = tokenizer.encode(prompt, add_special_tokens=not template) if prompt else []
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
