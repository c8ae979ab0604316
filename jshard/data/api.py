"""The functions that Python programs call. Their arguments are the command's flags."""

import dataclasses
import datetime
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jshard.data import loading
from jshard.data.chats import layouts
from jshard.data.chats.encoding import TARGET, TOKEN, ChatEncoder
from jshard.data.chats.template import ChatTemplate
from jshard.data.dataset import Dataset, mix
from jshard.data.migration import as_begun
from jshard.data.reader import Reader
from jshard.data.sources import files
from jshard.data.sources.dataset_folder import Split
from jshard.data.sources.files import Format
from jshard.data.sources.records import at, records_of
from jshard.data.sources.schema import Schema
from jshard.data.sources.text import Place
from jshard.data.tokens.cache import Cache, Notes
from jshard.data.tokens.tokenizer import Tokenizer, as_tokenizer
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import named_path, require_local
from jshard.utils.files.hub import Source


def read(
    data: Source | Sequence[Source] | None,
    tokenizer: Tokenizer | Source = "bytes",
    *,
    seq: int,
    vocabulary: int | None = None,
    format: Format | None = None,
    field: str | None = None,
    columns: Mapping[str, str] | None = None,
    chat_template: ChatTemplate | Source | None = None,
    end_of_text: int | None = None,
    mask_documents: bool = False,
    held_out: float = 0.0,
    split: Split = "train",
    cache: Source | None = None,
    weights: Sequence[float] | None = None,
    validation_data: Source | Sequence[Source] | None = None,
    date: datetime.date | None = None,
    run_version: int | None = None,
) -> Dataset:
    """Documents, chats or tokens as sequences of `seq` tokens, as `jshard train` reads them.

    Args:
        data: Files, globs or the folders of datasets. With None, Python's help topics.
        tokenizer: A tokenizer, or what `load_tokenizer` takes.
        seq: The length of a sequence.
        vocabulary: The model's, which every token must be within. By default the tokenizer's.
        format: That of every file. By default each file's content or suffix tells.
        field: The field of each record that holds its text or its messages.
        columns: The file's name for each of jshard's, as in `{"prompt": "Frage"}`. An empty name
            leaves that field out.
        chat_template: A template, or what `load_template` takes. By default the tokenizer's own.
        end_of_text: The token after each document. By default the tokenizer's.
        mask_documents: Whether attention stays inside each document, as it does inside each chat.
        held_out: The share, from the end of the data, that becomes the result's `held_out`.
        split: Which files of a dataset's folder to take: "train" or "validation".
        cache: Where tokens are kept. By default `~/.cache/jshard/tokens`.
        weights: The share of the sequences that each entry of `data` gives, as in `mix`.
        validation_data: Other files, which become the result's `held_out`.
        date: What a chat template is told that today is.
        run_version: The `begun_with` of a run's record, to get the tokens that it began with.
    """
    require_count("seq", seq)
    if not 0 <= held_out < 1:
        raise ShardingError(f"held_out={held_out!r} must be a share from 0 to below 1.")
    if split not in ("train", "validation"):
        raise ShardingError(f"split={split!r} must be 'train' or 'validation'.")
    if held_out and validation_data:
        raise ShardingError("Give held_out= or validation_data=, but not both.")
    reader = make_reader(
        tokenizer,
        vocabulary=vocabulary,
        format=format,
        field=field,
        columns=columns,
        chat_template=chat_template,
        end_of_text=end_of_text,
        cache=cache,
        date=date,
        run_version=run_version,
    )
    patterns = [] if data is None else _patterns(data)
    sources = (
        [reader.find([x], split) for x in patterns] if weights else [reader.find(patterns, split)]
    )
    held = reader.find(_patterns(validation_data), "validation") if validation_data else []
    every = [*itertools.chain(*sources), *held]
    loading.require_use(reader, every)
    read_from = every if patterns else []  # No file stands for the default text.
    separator = loading.separator(reader, read_from) if mask_documents else None
    load = functools.partial(loading.load, reader, seq=int(seq), separator=separator)
    dataset = mix([load(found, held_out=float(held_out)) for found in sources], weights)
    dataset = dataclasses.replace(
        dataset,
        held_out=load(held) if held else dataset.held_out,
        ends=tuple(dict.fromkeys([*dataset.ends, *([] if end_of_text is None else [end_of_text])])),
        notes=loading.notes_of(reader, read_from),
    )
    if every:
        reader.cache.trim()
    return dataset


def make_reader(
    tokenizer: Tokenizer | Source,
    *,
    vocabulary: int | None,
    format: Format | None,
    field: str | None,
    columns: Mapping[str, str] | None,
    chat_template: ChatTemplate | Source | None,
    end_of_text: int | None,
    cache: Source | None,
    date: datetime.date | None,
    run_version: int | None,
) -> Reader:
    if vocabulary is None:
        tokenizer = as_tokenizer(tokenizer)
        vocabulary = tokenizer.size
    require_count("vocabulary", vocabulary)
    require_local("cache=", cache or "")
    how, folder = Schema(field, dict(columns or {})), named_path("cache", cache) if cache else None
    today = date or datetime.date.today()
    reader = Reader(
        int(vocabulary), tokenizer, format, how, folder, chat_template, today, end_of_text
    )
    return as_begun(reader, run_version) if run_version else reader


def read_records(
    data: Source | Sequence[Source], *, format: Format | None = None
) -> Iterator[dict[str, Any]]:
    """Each record of some JSON, CSV, TSV, Parquet or Arrow files, without holding them all."""
    cache = Cache(None, 0)
    for name in files.find_names(_patterns(data)):
        file = files.identify(name, format, 0, lambda: cache.scratch)
        with file.open() as (content, _):
            yield from (record for _, record in records_of(file, content, None))


def encode_chat(record: Mapping[str, Any], template: ChatTemplate) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of a record that holds a chat, and which of them are targets."""
    place, how = Place("The chat", 1, unit="record"), Schema()
    with at(place):
        named = how(dict(record)) if isinstance(record, Mapping) else {}
    if not layouts.is_chat(named, how):
        raise ShardingError('Give a record that holds a chat, such as {"messages": [...]}.')
    notes: Notes = {}
    (tokens,) = ChatEncoder(template, template.tokenizer.size, how)([(place, named)], notes)
    loading.report_omissions([notes])
    return tokens & TOKEN, tokens & TARGET != 0


def _patterns(data: Source | Sequence[Source]) -> list[str]:
    patterns: Any = [data] if isinstance(data, str | os.PathLike) or is_url(data) else data
    if not patterns:
        raise ShardingError("Give at least one file to read.")
    return [str(x) if is_url(x) else os.fspath(x) for x in patterns]
