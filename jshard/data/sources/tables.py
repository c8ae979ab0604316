"""The rows of CSV, TSV, Parquet and Arrow files, as records."""

import collections
import contextlib
import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, TextIO

from jshard.data.sources.text import MAX_RECORD, Place, read_lines
from jshard.utils.errors import ShardingError

Wanted = Callable[[str], bool]  # of a column's name

_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 2**20
MAX_TITLE_LINES = 10


def delimited_records(
    file: TextIO, name: str, separator: str, known: Wanted | None
) -> Iterator[tuple[Place, dict[str, str]]]:
    """Every cell is text as it was written, so `007` and `NA` stay what they are."""
    lines: Iterator[str] = (line for _, line in read_lines(file, name))
    skipped, header = 0, ""
    for header in lines:
        if stated := re.fullmatch(r"sep=(.)\s*", header):  # Excel's way to name it
            separator = stated[1]
        elif header.strip():
            break
        skipped += 1
    top = [header, *itertools.islice(lines, MAX_TITLE_LINES)]
    title, separator = _find_header(top, separator, known)
    header, lines, skipped = top[title], itertools.chain(top[title + 1 :], lines), skipped + title
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    rows = csv.reader(
        itertools.chain([header], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header,
        strict=True,
    )
    place = Place(name, skipped + 1)
    try:
        columns = [cell.strip() for cell in next(rows, [])]
        if twice := [
            x for x, n in collections.Counter(columns).items() if n > 1 and known and known(x)
        ]:
            raise ShardingError(f"{place} has two columns named {twice[0]!r}. Rename one.")
        needed = max((i + 1 for i, column in enumerate(columns) if column), default=0)
        while True:
            place = Place(name, skipped + rows.line_num + 1)
            if (cells := next(rows, None)) is None:
                return
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < needed or any(cells[len(columns) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(columns)}")
            yield place, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise ShardingError(
            f"{place} is not a row of the table: {error}. The first line names the columns, and a "
            f"cell with {separator!r}, a quote or a line break is quoted, with its quotes doubled."
        ) from None


def _find_header(lines: list[str], usual: str, known: Wanted | None) -> tuple[int, str]:
    """Its index and its separator. Spreadsheets put titles above it, and many write semicolons."""

    def cells(line: str, separator: str) -> list[str]:
        return list(filter(None, (cell.strip().strip('"') for cell in line.split(separator))))

    separators = (usual, ";", "\t", ",", "|")
    for index, line in enumerate(lines if known else ()):
        for separator in separators:
            own = cells(line, separator)
            # A title is narrower than its table. A wider line is a header of unknown names.
            widest = max((len(cells(x, separator)) for x in lines[:index]), default=0)
            if known and any(map(known, own)) and (widest <= 2 or widest < len(own)):
                return index, separator
    return 0, next((x for x in separators if len(cells(lines[0], x)) > 1), usual)


def arrow_records(
    file: IO[bytes],
    name: str,
    format: str,
    wanted: Wanted | None,
    *,
    is_compressed: bool,
    decodes_json: bool,
    peeks: bool,
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Of Parquet or Arrow. Only the `wanted` columns are read, if there are any.

    If it `peeks`, so are all others but those with times, which Python cannot always hold.
    """
    import pyarrow

    def is_read(field: Any) -> bool:
        is_extra = peeks and not _holds(field, lambda x: pyarrow.types.is_temporal(x.type))
        return is_extra or bool(wanted and wanted(field.name))

    number = 0
    with contextlib.ExitStack() as stack:
        if is_compressed:  # Both formats are read from the end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        try:
            for batch in (_parquet if format == "parquet" else _arrow)(file, is_read):
                fields = [x for x in batch.schema if decodes_json and _holds(x, _is_json)]
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        record = {key: without_nulls(value) for key, value in row.items()}
                        record |= {x.name: _decoded(record[x.name], x) for x in fields}
                        yield Place(name, number, unit="row"), record
        except (pyarrow.ArrowException, ValueError, OSError, RecursionError) as error:
            where = f", after row {number}" if number else ""
            raise ShardingError(f"Cannot read {name} as {format}{where}: {error}") from error


def _parquet(file: IO[bytes], is_read: Callable[[Any], bool]) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = [field.name for field in table.schema_arrow if is_read(field)] or None
    for group in range(table.num_row_groups):
        yield from table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)


def _arrow(file: IO[bytes], is_read: Callable[[Any], bool]) -> Iterator[Any]:
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    table = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    columns = [field.name for field in table.schema if is_read(field)] or table.schema.names
    batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
    return (batch.select(columns) for batch in batches)


def _is_json(field: Any) -> bool:
    return getattr(field.type, "extension_name", None) == "arrow.json"


def _holds(field: Any, test: Callable[[Any], bool]) -> bool:
    children = map(field.type.field, range(field.type.num_fields))
    return test(field) or any(_holds(child, test) for child in children)


def _decoded(value: Any, field: Any) -> Any:
    """`datasets` stores what has several types as JSON, at any depth."""
    if value is None or not _holds(field, _is_json):
        return value
    if _is_json(field):
        found = json.loads(value)
        # It stores a text that is valid JSON as it is, so only the key can tell that it was one.
        has_parts = isinstance(found, list) and all(
            isinstance(x, dict) and "type" in x for x in found
        )
        is_text = field.name in ("content", "value") and not isinstance(found, str | None)
        return value if is_text and not (found and has_parts) else found
    if isinstance(value, dict):
        return {key: _decoded(item, field.type.field(key)) for key, item in value.items()}
    return [_decoded(item, field.type.field(0)) for item in value]


def without_nulls(value: Any) -> Any:
    """A column of objects gives each one every key that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
