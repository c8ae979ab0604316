"""The rows of CSV, TSV, Parquet and Arrow files, as records."""

import contextlib
import csv
import itertools
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any, TextIO

from jshard.data.text import MAX_RECORD, Place, read_lines
from jshard.utils.errors import ShardingError

_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 2**20


def delimited_records(
    file: TextIO, name: str, separator: str, fields: Collection[str]
) -> Iterator[tuple[Place, dict[str, str]]]:
    """Every cell is text as it was written, so `007` and `NA` stay what they are."""
    lines, skipped, header = (line for _, line in read_lines(file, name)), 0, ""
    for header in lines:
        if stated := re.fullmatch(r"sep=(.)\s*", header):  # Excel's way to name it
            separator = stated[1]
        elif header.strip():
            break
        skipped += 1
    # Spreadsheets in many countries write semicolons.
    separator = next(
        (x for x in (separator, ";", "\t", ",", "|") if _has_field(header, x, fields)), separator
    )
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
        if twice := [column for column in fields if columns.count(column) > 1]:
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


def _has_field(header: str, separator: str, fields: Collection[str]) -> bool:
    """With no `fields`, whether it parts the header at all."""
    cells = [cell.strip().strip('"') for cell in header.split(separator)]
    return any(cell in fields for cell in cells) if fields else len(cells) > 1


def arrow_records(
    file: IO[bytes], name: str, format: str, fields: Collection[str], *, is_compressed: bool
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Of Parquet or Arrow. Only the columns among `fields` are read, if there are any."""
    import pyarrow

    number = 0
    with contextlib.ExitStack() as stack:
        if is_compressed:  # Both formats are read from the end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        try:
            for batch in (_parquet if format == "parquet" else _arrow)(file, fields):
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        record = {key: _without_nulls(value) for key, value in row.items()}
                        yield Place(name, number, unit="row"), record
        except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
            where = f", after row {number}" if number else ""
            raise ShardingError(f"Cannot read {name} as {format}{where}: {error}") from error


def _parquet(file: IO[bytes], fields: Collection[str]) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = [name for name in table.schema_arrow.names if name in fields] or None
    for group in range(table.num_row_groups):
        yield from table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)


def _arrow(file: IO[bytes], fields: Collection[str]) -> Iterator[Any]:
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    table = ipc.open_stream(file) if is_stream else ipc.open_file(file)
    columns = [name for name in table.schema.names if name in fields] or table.schema.names
    batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
    return (batch.select(columns) for batch in batches)


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each one every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
