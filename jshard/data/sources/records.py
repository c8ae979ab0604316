"""The records of a file in any format that has them, and the documents in a file."""

import contextlib
import reprlib
from collections.abc import Iterator
from typing import IO, Any

from jshard.data.sources import tables
from jshard.data.sources.files import DataFile
from jshard.data.sources.json_records import json_records
from jshard.data.sources.opening import as_text
from jshard.data.sources.schema import Record, Schema
from jshard.data.sources.text import PIECE, Piece, Place, check_length, check_text, text_document
from jshard.utils.errors import ShardingError, nearest


def records_of(
    file: DataFile,
    content: IO[bytes],
    how: Schema | None,
    wanted: tables.Wanted | None = None,
    *,
    peeks: bool = False,
) -> Iterator[tuple[Place, Record]]:
    """With no schema, as they are. A table can leave unread the columns that are not `wanted`."""
    found: Iterator[tuple[Place, Any]]
    if file.format == "jsonl":
        found = json_records(as_text(content), file.name)
    elif file.format in ("csv", "tsv"):
        separator = "," if file.format == "csv" else "\t"
        known = (wanted or how.reads) if how else None
        found = tables.delimited_records(as_text(content, ""), file.name, separator, known)
    elif file.format in ("parquet", "arrow"):
        options = {
            "is_compressed": bool(file.compression),
            "decodes_json": (how or Schema).decodes_json,
        }
        found = tables.arrow_records(
            content, file.name, file.format, wanted, peeks=peeks, **options
        )
    else:
        raise ShardingError(f"{file.name} is read as {file.format}, which has no records.")
    for place, record in found:
        if not isinstance(record, dict):
            raise ShardingError(f'{place} is not a JSON object, such as {{"text": "..."}}.')
        with at(place):
            named = how(record) if how else record
        yield place, named


@contextlib.contextmanager
def at(place: Place) -> Iterator[None]:
    """Adds the place to what is wrong with a record."""
    try:
        yield
    except ShardingError as error:
        raise ShardingError(f"{place}: {error}") from None
    except RecursionError:
        raise ShardingError(f"{place} is nested too deeply.") from None


def documents_of(file: DataFile, content: IO[bytes], how: Schema) -> Iterator[Piece]:
    if file.format == "text":
        yield from text_document(as_text(content), file.name)
        return
    field = how.text_field
    for place, record in records_of(file, content, how, how.reads_as_text):
        if text := _text_in(record, field, place):
            yield from ((place, text[i : i + PIECE]) for i in range(0, len(text), PIECE))
            yield place, None


def _text_in(record: Record, field: str, place: Place) -> str:
    if field not in record:
        known = nearest(field, (name[:40] for name in record))
        raise ShardingError(f"{place} has no field {field!r}{f', but {known}' * bool(known)}.")
    text = record[field]
    if not isinstance(text, str):
        raise ShardingError(f"{place}: the field {field!r} is {shown(text)}, not text.")
    check_length(len(text), place)
    check_text(text, place)  # JSON can spell half of a surrogate pair.
    return text


def shown(value: Any) -> str:
    """A value in a message: short, however long or deep it is."""
    return "null" if value is None else reprlib.repr(value)[:60]
