"""The records of a file in any format that has them, and the documents in a file."""

import reprlib
from collections.abc import Collection, Iterator
from typing import IO, Any

from jshard.data import tables
from jshard.data.files import DataFile
from jshard.data.json_records import json_records
from jshard.data.opening import as_text
from jshard.data.text import PIECE, Piece, Place, check_length, check_text, text_document
from jshard.utils.errors import ShardingError, nearest

Record = dict[str, Any]


def records_of(
    file: DataFile, content: IO[bytes], fields: Collection[str]
) -> Iterator[tuple[Place, Record]]:
    """`fields` are those that the caller may look at. A table can then leave the rest unread."""
    found: Iterator[tuple[Place, Any]]
    if file.format == "jsonl":
        found = json_records(as_text(content), file.name)
    elif file.format in ("csv", "tsv"):
        separator = "," if file.format == "csv" else "\t"
        found = tables.delimited_records(as_text(content, ""), file.name, separator, fields)
    elif file.format in ("parquet", "arrow"):
        packed = bool(file.compression)
        found = tables.arrow_records(content, file.name, file.format, fields, is_compressed=packed)
    else:
        raise ShardingError(f"{file.name} is read as {file.format}, which has no records.")
    for place, record in found:
        if not isinstance(record, dict):
            raise ShardingError(f'{place} is not a JSON object, such as {{"text": "..."}}.')
        yield place, record


def documents_of(file: DataFile, content: IO[bytes], field: str) -> Iterator[Piece]:
    if file.format == "text":
        yield from text_document(as_text(content), file.name)
        return
    for place, record in records_of(file, content, [field]):
        if text := _text_in(record, field, place):
            yield from ((place, text[i : i + PIECE]) for i in range(0, len(text), PIECE))
            yield place, None


def _text_in(record: Record, field: str, place: Place) -> str:
    if field not in record:
        known = nearest(field, (name[:40] for name in record))
        others = f" Name one with --field, such as {known}." if known else ""
        raise ShardingError(f"{place} has no field {field!r}.{others}")
    text = record[field]
    if not isinstance(text, str):
        raise ShardingError(f"{place}: the field {field!r} is {shown(text)}, not text.")
    check_length(len(text), place)
    check_text(text, place)  # JSON can spell half of a surrogate pair.
    return text


def shown(value: Any) -> str:
    """A value in a message: short, however long or deep it is."""
    return "null" if value is None else reprlib.repr(value)[:60]
