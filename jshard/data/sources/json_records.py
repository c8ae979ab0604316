"""The records of JSON Lines or of a JSON array, one in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from jshard.data.sources.text import PIECE, Place, check_length, check_text, read_lines
from jshard.utils.errors import ShardingError

_SPACE = re.compile(r"[ \t\n\r\ufeff]*")
# An array, or an object whose first line holds only its brace, as `jq` prints one.
_OVER_SEVERAL_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")


def json_records(file: TextIO, name: str) -> Iterator[tuple[Place, Any]]:
    is_spread = _OVER_SEVERAL_LINES.match(file.read(2**12))
    file.seek(0)
    if is_spread:
        yield from _Values(file, name)
        return
    for place, line in read_lines(file, name):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                _refuse(place, error)
            yield place, record


def _refuse(place: Place, error: Exception | str) -> NoReturn:
    is_deep = isinstance(error, RecursionError)
    reason = "it is nested too deeply" if is_deep else getattr(error, "msg", error)
    raise ShardingError(
        f"{place} is not JSON: {reason}. Give one object on each line, or one array of objects; "
        "for plain text, pass --data-format text."
    ) from None


class _Values:
    """The values in a file, with the items of an array in the array's place."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[Place, Any]]:
        while self._next_character():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._next_character() != "]":
                    _refuse(self._place(), "Expecting ',' or ']'")

    def _place(self) -> Place:
        return Place(self._name, self._line)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        check_length(len(rest), self._place())
        more = self._file.read(max(PIECE, len(rest)))
        check_text(more, Place(self._name, self._line + rest.count("\n"), True))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _next_character(self) -> str:
        while True:
            space: Any = _SPACE.match(self._text, self._at)
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def _value(self) -> tuple[Place, Any]:
        self._next_character()
        place = self._place()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                may_go_on = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not (may_go_on and self._read_more()):
                    _refuse(Place(self._name, line), error)
            except (ValueError, RecursionError) as error:
                _refuse(place, error)
            else:
                self._advance(end)
                return place, value
