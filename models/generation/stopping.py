"""Tokens as text while they come, and where each text ends."""

from collections.abc import Callable, Collection, Iterator, Sequence

from jshard.models.generation.decoding import Drawn
from jshard.models.generation.sampling import NOT_FINITE
from jshard.utils.errors import ShardingError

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


def until_tokens(
    steps: Iterator[list[Drawn]],
    ends: Collection[int],
    going: set[int],
    kept: Sequence[list[Drawn]],
) -> Iterator[tuple[int, int]]:
    """Each text's number and tokens, while it is in `going`, from which the reader may take it.

    `kept` gets them too, with the token that ends each text.
    """
    for drawn in (each for several in steps for each in several if each.number in going):
        if drawn.token == NOT_FINITE:
            raise ShardingError(
                "The model's logits are not finite. In float16 that is usually an overflow: "
                "use bfloat16 or float32. Otherwise its weights are damaged."
            )
        kept[drawn.number].append(drawn)
        if drawn.token in ends:
            going.remove(drawn.number)
        else:
            yield drawn.number, drawn.token


def until_texts(
    tokens: Iterator[tuple[int, int]],
    streams: Sequence[TextStream],
    ends: Collection[str],
    going: set[int],
) -> Iterator[tuple[int, str]]:
    """Text that may be the start of an end is held back until that is known."""
    held = dict.fromkeys(range(len(streams)), "")

    def released(index: int, more: str, is_last: bool) -> str:
        text = held.pop(index) + more
        if places := [text.index(end) for end in ends if end in text]:
            going.discard(index)
            return text[: min(places)]
        open_ends = (i for i in range(len(text)) if any(x.startswith(text[i:]) for x in ends))
        cut = len(text) if is_last else next(open_ends, len(text))
        held[index] = text[cut:]
        return text[:cut]

    for index, token in tokens:
        if text := released(index, streams[index].add(token), False):
            yield index, text
    for index in list(held):
        if text := released(index, streams[index].flush(), True):
            yield index, text
