"""What a checkpoint's generation_config.json does to the logits, and so to its greedy text."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.data.tokens.tokenizer_config import end_tokens, read_optional
from jshard.utils.errors import ShardingError
from jshard.utils.files.hub import Source
from jshard.utils.log import log

# Each changes transformers' text unless it has one of these values.
_UNHONOURED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), (None,)),
    "stop_strings": (None, []),
    "num_beams": (None, 1),
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Penalties:
    """Those of transformers' logits processors that a checkpoint can ask for, in its order."""

    # Each is added to a sequence's last token, where the text ends with its others.
    biases: tuple[tuple[tuple[int, ...], float], ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    ends: tuple[int, ...] = ()  # what those two hold back
    begin_suppress_tokens: tuple[int, ...] = ()

    def __call__(
        self, logits: jax.Array, texts: jax.Array, lengths: jax.Array, made: jax.Array
    ) -> jax.Array:
        """Each row of `texts` has `lengths` tokens, of which `made` are new."""
        return jax.vmap(self._of_row)(logits.astype("f4"), texts, lengths, made)

    def _of_row(
        self, x: jax.Array, text: jax.Array, length: jax.Array, made: jax.Array
    ) -> jax.Array:
        def marked(tokens: Any, where: Any) -> jax.Array:
            return jnp.zeros(len(x), bool).at[jnp.asarray(tokens, int)].max(where)

        def last(count: int) -> jax.Array:
            return text[length - count + jnp.arange(count)]

        for size in {len(tokens) for tokens, _ in self.biases}:
            own = [pair for pair in self.biases if len(pair[0]) == size]
            sequences, biases = map(np.array, zip(*own, strict=True))
            is_due = (sequences[:, :-1] == last(size - 1)).all(1) & (length >= size)
            x = x.at[sequences[:, -1]].add(jnp.where(is_due, biases, 0))
        places, penalty = jnp.arange(len(text)), self.repetition_penalty
        x = jnp.where(marked(text, places < length), jnp.where(x < 0, x * penalty, x / penalty), x)
        is_banned = marked(self.begin_suppress_tokens, made == 0)
        is_banned |= marked(self.ends, (length < self.min_length) | (made < self.min_new_tokens))
        if size := self.no_repeat_ngram_size:
            before = text[places[:, None] + jnp.arange(1 - size, 0)]
            is_whole = (places >= size - 1) & (places < length)
            is_banned |= marked(text, (before == last(size - 1)).all(1) & is_whole)
        return jnp.where(is_banned, -jnp.inf, x)


def penalties_of(source: Source | None, repetition_penalty: float | None) -> Penalties | None:
    """None if there are none. It also names the settings that jshard has no way to follow."""
    settings: dict[str, Any] = {}
    if source and (not os.path.isabs(source) or os.path.isdir(source)):
        settings = read_optional(source, "generation_config.json")
        settings = settings or read_optional(source, "config.json")
    if names := [x for x, plain in _UNHONOURED.items() if settings.get(x) not in plain]:
        log(f"{source} asks for {', '.join(names)} in generation, which jshard does not apply.")
    penalty = repetition_penalty
    if penalty is None:
        penalty = settings.get("repetition_penalty") or 1.0
    if not isinstance(penalty, int | float) or not 1e-6 <= penalty <= 1e6:
        raise ShardingError(f"repetition_penalty={penalty!r} must be a positive number near 1.")
    try:
        found = _read(settings, float(penalty), end_tokens(source) if source and settings else ())
    except (TypeError, ValueError) as error:
        raise ShardingError(f"Cannot read the generation settings of {source}: {error}.") from error
    return None if found == Penalties(ends=found.ends) else found


def _read(settings: dict[str, Any], penalty: float, ends: tuple[int, ...]) -> Penalties:
    def listed(name: str) -> list[Any]:
        return list(settings.get(name) or ())

    banned = [x for x in listed("bad_words_ids") if len(x) > 1 or x[0] not in ends]
    banned += [[token] for token in listed("suppress_tokens")]
    biases = [*listed("sequence_bias"), *((tokens, -math.inf) for tokens in banned)]
    counts = ("no_repeat_ngram_size", "min_length", "min_new_tokens")
    return Penalties(
        biases=tuple((tuple(map(int, tokens)), float(bias)) for tokens, bias in biases),
        repetition_penalty=penalty,
        ends=ends,
        begin_suppress_tokens=tuple(map(int, listed("begin_suppress_tokens"))),
        **{name: int(settings.get(name) or 0) for name in counts},
    )
