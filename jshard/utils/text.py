"""Plain-text tables and units."""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len


def format_bytes(count: float) -> str:
    """
    >>> format_bytes(1536)
    '1.5 KiB'
    """
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Columns of text, aligned left but for those whose index is in `right`."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(pad(i, x) for i, x in enumerate(row)).rstrip() for row in cells)


def some_of(names: Iterable[str], shown: int = 4) -> str:
    """
    >>> some_of("abcdef")
    'a, b, c, d and 2 more'
    """
    names = list(names)
    return ", ".join(names[:shown]) + f" and {len(names) - shown} more" * (len(names) > shown)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
