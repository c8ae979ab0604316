"""From files to a dataset: documents cut into sequences, and chats packed into them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jshard.data import packing
from jshard.data.chats.encoding import UNWANTED
from jshard.data.dataset import Dataset, mix
from jshard.data.reader import Reader
from jshard.data.sequences import Sequences
from jshard.data.sources.files import DataFile
from jshard.data.sources.text import DEFAULT_NAME
from jshard.data.sources.token_files import MEGATRON
from jshard.data.tokens.cache import CachedTokens, Notes
from jshard.data.tokens.corpus import Corpus
from jshard.utils.errors import ShardingError
from jshard.utils.files.hub import absolute
from jshard.utils.log import log
from jshard.utils.text import counted

NO_TOKEN = -1  # for a separator, where an index says where each document ends
_COUNTS = ("chats", "tokens", "targets", "cut", "lost_targets", "no_target")


def require_use(reader: Reader, found: Sequence[DataFile]) -> None:
    """Refuse an option that none of the files has a use for."""
    if not reader.is_strict:
        return
    name = name_of(found)
    has_records = any(file.has_records for file in found)
    field = reader.schema.field
    for new, old in reader.schema.columns.items():
        if not has_records or (old and not reader.has_column(found, old)):
            raise ShardingError(f"--column {new}={old} names a column that {name} does not have.")
    if field is not None and not has_records:
        message = (
            f"--field {field} names a field of records, and {name} has none. If it is a "
            "table or JSON, say which with --data-format."
        )
        if field != "text":
            raise ShardingError(message)
        log(message)  # Every config file that jshard 0.1 wrote has this one.
    if reader.chat_template and not any(file.needs_template for file in found):
        raise ShardingError(f"--chat-template is for chats, and {name} has none.")


def separator(reader: Reader, found: Sequence[DataFile]) -> int | None:
    """The token at which --mask-documents parts documents."""
    if found and all(file.has_chats for file in found):
        return None
    documents = [file for file in found if not file.has_chats]
    if (
        reader.end_of_text is None
        and found
        and all(x.format.startswith(MEGATRON) for x in documents)
    ):
        return NO_TOKEN
    # Files of tokens did not come from the tokenizer that a preset falls back on.
    end_of_text = reader.end_of_text
    has_text = not found or not all(file.has_tokens for file in found)
    if end_of_text is None and (has_text or reader.tokenizer.source != "bytes"):
        end_of_text = reader.tokenizer.end_of_text
    if end_of_text is None:
        raise ShardingError("--mask-documents needs the token that ends one: give --end-of-text.")
    return end_of_text


def notes_of(reader: Reader, found: Sequence[DataFile]) -> dict[str, Any]:
    """What those who later generate from a run on these files, or export it, need to know."""
    if found and all(file.has_tokens or file.has_ids for file in found):
        return {}
    tokenizer = reader.tokenizer
    notes: dict[str, Any] = {
        "tokenizer": absolute(tokenizer.source) if tokenizer.backend else "bytes"
    }
    if any(file.needs_template for file in found):
        notes["date"] = reader.template.shown_date
        if reader.chat_template or tokenizer.templates:
            notes["chat_template"] = dict(reader.template.sources)
    return notes


def name_of(found: Sequence[DataFile]) -> str:
    others = f" and {len(found) - 1:,} more files" if len(found) > 1 else ""
    return f"{found[0].name}{others}" if found else DEFAULT_NAME


def load(
    reader: Reader, found: Sequence[DataFile], seq: int, separator: int | None, held_out: float = 0
) -> Dataset:
    """With a `separator`, attention stays inside each document. It always does inside a chat."""
    chats = [file for file in found if file.has_chats]
    others = [file for file in found if not file.has_chats]
    datasets = [_documents(reader, others, seq, separator, held_out)] if others or not chats else []
    return mix([*datasets, *([_chats(reader, chats, seq, held_out)] if chats else [])])


def _documents(
    reader: Reader, found: Sequence[DataFile], seq: int, separator: int | None, held_out: float
) -> Dataset:
    corpus, name = reader.corpus(found), name_of(found)
    if len(corpus) < seq:
        raise ShardingError(
            f"The data in {name} has {len(corpus)} tokens, fewer than one sequence of {seq}. "
            "Give more data, or a smaller --seq."
        )
    ends: tuple[int, ...] = () if separator is None or separator == NO_TOKEN else (separator,)
    if not found or not all(file.has_tokens for file in found):
        tokenizer = reader.tokenizer
        if tokenizer.end_of_text is None:
            is_one = len(found) <= 1 and not any(file.has_records for file in found)
            if reader.is_strict and not is_one:
                raise ShardingError(
                    f"{tokenizer.source} has no end-of-text token, so the documents of {name} "
                    "would run together. Name one with --end-of-text."
                )
        else:
            ends = (tokenizer.end_of_text,)
    every = Sequences(corpus, seq, range(len(corpus) // seq), separator)
    kept, held = every.split(math.ceil(held_out * len(every)))
    if not kept:
        raise ShardingError(
            f"{name} has {len(corpus):,} tokens, too few for --held-out and one sequence of {seq} "
            "to train on. Give more data, or a smaller --seq."
        )
    counts = {"tokens": len(corpus), "tokens_left_over": len(corpus) % seq}
    validation = Dataset(name, seq, (held,)) if held else None
    return Dataset(name, seq, (kept,), held_out=validation, ends=ends, counts=counts)


def _chats(reader: Reader, found: Sequence[DataFile], seq: int, held_out: float) -> Dataset:
    parts, name = reader.parts(found), name_of(found)
    template = reader.template if any(file.needs_template for file in found) else None
    report_omissions([part.notes for part in parts])
    if template and template.end_of_turn is None:
        log(
            f"The chat template of {template.name} ends the assistant's turn with no special token "
            f"of {reader.tokenizer.source}, so a chat's last answer does not teach generation "
            "where to stop."
        )
    chats, cache = Corpus(parts), reader.cache

    def sequences(is_held: bool, notes: Notes) -> Iterator[np.ndarray]:
        yield from packing.packed_chats(chats, seq, held_out, is_held, cache.folder, notes)
        for key in notes.keys() & {"first_cut", "first_no_target"}:
            notes[key] = str(reader.place_of(found, notes[key]))

    def packed(is_held: bool) -> Dataset:
        how = ["packed", packing.VERSION, chats.digest, seq, held_out, is_held]
        part = cache.part(found, how, lambda notes: [sequences(is_held, notes)], "int32")
        return _of_packed(part, f"what is held out of {name}" if is_held else name, seq)

    ends = () if not template or template.end_of_turn is None else (template.end_of_turn,)
    return dataclasses.replace(
        packed(False), held_out=packed(True) if held_out else None, ends=ends
    )


def _of_packed(part: CachedTokens, name: str, seq: int) -> Dataset:
    notes = part.notes
    counts = {key: notes.get(key, 0) for key in _COUNTS}
    if not part.length:
        causes = {
            "lost_targets": f"no answer begins within --seq {seq}. Give a larger one",
            "no_target": "none has a turn of the assistant's that is to be trained on",
        }
        cause = next((x for key, x in causes.items() if counts[key]), "it has too few of them")
        raise ShardingError(f"No chat in {name} has a target: {cause}.")
    counts["padding"] = part.length - counts["tokens"]
    shape, wasted = f"{part.length // seq:,} x {seq}", counts["padding"] / part.length
    log(
        f"Packed {counted(counts['chats'], 'chat')} from {name} into {shape} tokens, with "
        f"{counts['targets']:,} targets and {wasted:.1%} padding."
    )
    for key, what in (("cut", "Cut at"), ("no_target", "Left out, with no target within")):
        if counts[key]:
            first = notes[f"first_{key}"]
            log(f"{what} --seq {seq}: {counted(counts[key], 'chat')}, first at {first}.")
    if counts["lost_targets"]:
        log(f"A larger --seq would keep {counts['lost_targets']:,} more targets.")
    sequences = Sequences(Corpus([part]), seq, range(part.length // seq), has_chats=True)
    return Dataset(name, seq, (sequences,), counts=counts)


def report_omissions(notes: Sequence[Notes]) -> None:
    for what in sorted({what for own in notes for what in own}):
        counts, places = zip(*(own[what] for own in notes if what in own), strict=True)
        where = f"{counted(sum(counts), 'chat')}, first at {places[0]}"
        if what == UNWANTED:
            log(f"Not trained on, with the label false or the weight 0: {where}.")
        else:
            fix = "To train on that, give a --chat-template that writes it."
            log(f"The chat template leaves {what} out of {where}. {fix}")
