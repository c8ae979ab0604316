"""What every contender starts from: the same weights, batches of real text, and optimizer."""

import collections
import itertools
import re
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jshard
from jshard import ShardingError
from jshard.models.finetuning.optimizers import decayed
from jshard.utils.trees import PyTree

LEARNING_RATE, WARM_UP_STEPS, BETAS, WEIGHT_DECAY, CLIP_NORM = 3e-4, 50, (0.9, 0.95), 0.1, 1.0
EPSILON = 1e-8
_WORD = re.compile(r" ?\w{1,16}|\s{1,16}|.")
_POOL = 4_194_301  # A prime, so that no two rows of a matrix repeat each other.


def optimizer() -> optax.GradientTransformation:
    schedule = optax.linear_schedule(
        LEARNING_RATE / WARM_UP_STEPS, LEARNING_RATE, WARM_UP_STEPS - 1
    )
    adamw = optax.adamw(schedule, *BETAS, EPSILON, weight_decay=WEIGHT_DECAY, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(CLIP_NORM), adamw)


def weights(plan: jshard.Plan) -> Iterator[tuple[str, np.ndarray]]:
    """Each weight by its path. They are cut from one pool, as billions of draws take minutes."""
    pool = 0.02 * np.random.default_rng(0).standard_normal(_POOL, np.float32)

    def draw(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path.endswith(("scale", "bias")):
            return np.full(shape, path.endswith("scale"), np.float32)
        start = zlib.crc32(path.encode()) % _POOL
        return np.resize(np.roll(pool, start), shape)

    for p in plan.placements:
        if p.stacked:
            paths = (p.path.replace("layers/", f"layers/{i}/") for i in range(p.shape[0]))
            yield p.path, np.stack([draw(path, p.shape[1:]) for path in paths])
        else:
            yield p.path, draw(p.path, p.shape)


def placed_weights(plan: jshard.Plan, dtype: Any = np.float32) -> PyTree:
    """`weights` as the plan's model, in its shards."""
    arrays = []
    for (_, x), sharding in zip(weights(plan), jax.tree.leaves(plan.shardings), strict=True):
        read = x.astype(dtype, copy=False).__getitem__
        arrays.append(jax.make_array_from_callback(x.shape, sharding, read))
    return plan.structure.unflatten(arrays)


def text_batches(
    data: Path | None, steps: int, batch: int, seq: int, vocabulary: int
) -> np.ndarray:
    """`[steps, batch, seq]` tokens of a text, or of Python's own library, repeated if it is short.

    Words are numbered by frequency, which is as skewed as a tokenizer's and needs no download.
    """
    words = list(itertools.islice(_words(data), steps * batch * seq))
    if len(words) < seq:
        raise ShardingError(f"{data} has {len(words)} words, fewer than one sequence of {seq}.")
    ranks = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common())}
    tokens = np.array([ranks[word] % vocabulary for word in words], np.int32)
    rows = np.random.default_rng(0).permutation(tokens[: len(tokens) // seq * seq].reshape(-1, seq))
    return np.resize(rows, (steps, batch, seq))


def _words(data: Path | None) -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in [data] if data else sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        try:
            with path.open(encoding="utf-8-sig", errors="strict" if data else "replace") as file:
                while piece := file.read(2**18):
                    yield from _WORD.findall(piece)
        except (OSError, UnicodeDecodeError) as error:
            raise ShardingError(f"Cannot read {path} as UTF-8 text: {error}.") from error
