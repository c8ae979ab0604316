"""Records that are already tokens: `input_ids`, with `labels` or masks that mark the targets."""

from collections.abc import Iterable, Iterator

import numpy as np

from jshard.data.chats.encoding import FIRST, TARGET
from jshard.data.sources import schema
from jshard.data.sources.records import at, shown
from jshard.data.sources.schema import Record, is_blank, parsed
from jshard.data.sources.text import Place
from jshard.data.sources.token_files import unknown_token
from jshard.utils.errors import ShardingError

_IGNORED = -100  # PyTorch's label for what is no target


def has_ids(record: Record) -> bool:
    return isinstance(parsed(record.get("input_ids")), list)


def has_targets(record: Record) -> bool:
    return any(isinstance(parsed(record.get(x)), list) for x in ("labels", *schema.MASKS))


def flagged_tokens(
    records: Iterable[tuple[Place, Record]], vocabulary: int
) -> Iterator[np.ndarray]:
    """One array for each record, with the bits that a chat has."""
    for place, record in records:
        with at(place):
            tokens = _flagged(record, min(vocabulary, FIRST))
        yield tokens


def _flagged(record: Record, vocabulary: int) -> np.ndarray:
    tokens = _numbers(record, "input_ids")
    given = {
        name: _numbers(record, name, len(tokens))
        for name in ("labels", "attention_mask", "position_ids", *schema.MASKS)
        if not is_blank(record.get(name))
    }
    labels = given.get("labels", tokens)
    is_target = labels != _IGNORED
    if len(differing := np.flatnonzero(is_target & (labels != tokens))):
        raise ShardingError(
            f"Its labels differ from its input_ids at index {differing[0]}. Give each token's own "
            f"id, or {_IGNORED}, and do not shift them."
        )
    for name in given.keys() & schema.MASKS:
        is_target &= given[name] != 0
    is_real = given.get("attention_mask", np.ones_like(tokens)) != 0
    restarts = "position_ids" in given and (np.diff(given["position_ids"][is_real]) != 1).any()
    lengths = parsed(record.get("seq_lengths"))
    if restarts or (isinstance(lengths, list) and len(lengths) > 1):
        raise ShardingError(
            f"Its {'position_ids' if restarts else 'seq_lengths'} show that it is packed. Give "
            "each example a record of its own, and jshard packs them."
        )
    tokens, is_target = tokens[is_real], is_target[is_real]
    if not len(tokens):
        raise ShardingError("It has no tokens.")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ShardingError(f"It {unknown_token(int(unknown[0]), vocabulary)}")
    flagged = tokens | is_target * TARGET
    flagged[0] = tokens[0] | FIRST  # Nothing predicts the first token.
    return flagged.astype(np.int32)


def _numbers(record: Record, name: str, length: int | None = None) -> np.ndarray:
    listed = parsed(record.get(name))
    if not isinstance(listed, list) or not all(isinstance(x, int) for x in listed):
        raise ShardingError(f"Its {name} is {shown(listed)}, and must be a list of whole numbers.")
    if length is not None and len(listed) != length:
        raise ShardingError(f"It has {length:,} input_ids and {len(listed):,} {name}.")
    return np.array([max(-(2**62), min(x, 2**62)) for x in listed], np.int64)
