"""Text from tokens as they come."""

from collections.abc import Callable, Sequence

_LOOK_BACK, _LONGEST_WAIT = 8, 16


class TextStream:
    """A token's text depends on those before it, and a character may span several."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._told = list(prompt[-_LOOK_BACK:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._new_text()
        is_whole = not text.endswith("\N{REPLACEMENT CHARACTER}")
        return self.flush() if is_whole or len(self._held) >= _LONGEST_WAIT else ""

    def flush(self) -> str:
        text = self._new_text()
        self._told, self._held = [*self._told, *self._held][-_LOOK_BACK:], []
        return text

    def _new_text(self) -> str:
        while self._decode(self._told).startswith("\N{REPLACEMENT CHARACTER}"):
            del self._told[0]  # The end of a character, which would spoil the bytes after it.
        return self._decode([*self._told, *self._held])[len(self._decode(self._told)) :]
