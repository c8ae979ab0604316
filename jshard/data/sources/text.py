"""Text in pieces of bounded size, each with the place that a message would name."""

import dataclasses
import io
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import TextIO

from jshard.utils.errors import ShardingError

MAX_RECORD = 2**26
# A tokenizer's working memory is many times its input, so it gets a piece at a time.
PIECE = 2**18
_BLANK = " \t\n"

DEFAULT_NAME = "Python's help topics"


@dataclasses.dataclass(frozen=True)
class Place:
    path: str
    line: int
    is_running_text: bool = False  # whether a newline in the text is one in the file
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"


# Some text of a document. None ends the document.
Piece = tuple[Place, str | None]


def check_text(text: str, place: Place) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = place.line + place.is_running_text * text.count("\n", 0, error.start)
        raise ShardingError(
            f"{place.path} is not UTF-8 text, at {place.unit} {line}. Save it as UTF-8."
        ) from None


def check_length(length: int, place: Place) -> None:
    if length > MAX_RECORD:
        raise ShardingError(f"{place} is over the limit of {MAX_RECORD:,} characters a record.")


def read_lines(file: TextIO, name: str) -> Iterator[tuple[Place, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), start=1):
        place = Place(name, number)
        check_length(len(line), place)
        check_text(line, place)
        yield place, line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def text_document(file: TextIO, name: str) -> Iterator[Piece]:
    """The file as one document. Blank lines at its two ends are not part of it."""
    blank, has_begun, line = "", False, 1
    # A piece ends where a line does, unless the line is very long.
    while piece := file.read(PIECE) + file.readline(PIECE):
        check_text(piece, Place(name, line, True))
        place, text = Place(name, line - blank.count("\n"), True), blank + piece
        line += piece.count("\n")
        if not has_begun:
            skipped = text.rfind("\n", 0, len(text) - len(text.lstrip(_BLANK))) + 1
            place = Place(name, place.line + text.count("\n", 0, skipped), True)
            text = text[skipped:]
        # What is blank is held back until more follows, but no more of it than a piece.
        end = max(len(text.rstrip(_BLANK)), len(text) - PIECE)
        blank = text[end:]
        if end:
            has_begun = True
            yield place, text[:end]
    if has_begun:
        yield place, None


def default_text() -> TextIO:
    return io.StringIO("\n".join(topics.values()))
