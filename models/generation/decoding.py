"""The host's side of generation: shapes that recur, and rows that pass from prompt to prompt."""

import collections
import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jshard
from jshard.models.generation.programs import TOKENS_A_CALL, Texts, programs_for
from jshard.models.generation.sampling import Sampling
from jshard.models.layers.decoder import Decoder

_SHORTEST_PREFILL, _FEWEST_SLOTS = 32, 128
# The tokens that each data shard prefills at once: at most, and while other rows wait for it.
_FIRST_PREFILL, _LATER_PREFILL = 2**14, 2**10


def prefill_length(tokens: int, context: int) -> int:
    return min(_power_of_two(max(tokens, _SHORTEST_PREFILL)), context)


def slots_for(tokens: int, context: int) -> int:
    return min(_power_of_two(max(tokens, _FEWEST_SLOTS)), context)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Drawn(NamedTuple):
    number: int  # of the text
    token: int
    log_prob: float


@dataclasses.dataclass(frozen=True)
class Work:
    """Sample `j` of prompt `i` is the text `i * samples + j`."""

    prompts: Sequence[Sequence[int]]
    count: int  # the most new tokens
    samples: int = 1
    rows: int | None = None  # how many texts are written at once; by default, all
    first: int = 0  # It is added to the texts' numbers, for their draws.
    longest: int | None = None  # With this, every prompt is padded as for one so long.


@dataclasses.dataclass(frozen=True)
class _Request:
    prompt: Sequence[int]
    numbers: Sequence[int]  # of the texts that go on from it
    made: int  # how many of its tokens are new ones already
    count: int


class Shapes(NamedTuple):
    """What the programs are compiled for."""

    rows: int
    prompts: int  # in a prefill
    length: int
    texts: int  # that a prefill starts

    @classmethod
    def of(cls, work: Work, shards: int, longest: int, context: int) -> "Shapes":
        def even(count: int) -> int:
            return -(-count // shards) * shards

        total, length = len(work.prompts) * work.samples, prefill_length(longest, context)
        rows = even(max(min(work.rows or total, total), work.samples))
        tokens = shards * (_FIRST_PREFILL if total <= rows else _LATER_PREFILL)
        prompts = even(min(rows // work.samples, max(1, tokens // length)))
        return cls(rows, prompts, length, min(rows, prompts * work.samples))


def new_tokens(
    model: Decoder,
    plan: jshard.Plan,
    tp: str,
    work: Work,
    sampling: Sampling,
    going: Container[int],
) -> Iterator[list[Drawn]]:
    """Each text's tokens in order, a few at a time. One that leaves `going` gives up its row."""
    stages = [model.config.stages_of_generation(len(x), work.count) for x in work.prompts]
    by_length = sorted(range(len(stages)), key=lambda i: len(work.prompts[i]))
    configs = list(dict.fromkeys(config for i in by_length for config, _ in stages[i]))
    written: dict[int, list[int]] = collections.defaultdict(list)
    for config in configs:
        staged, requests = jax.tree.map(lambda x: x, model), []
        staged.config = config
        for i in reversed(by_length):
            prompt, count = work.prompts[i], dict(stages[i]).get(config, 0)
            numbers = [n for n in range(i * work.samples, (i + 1) * work.samples) if n in going]
            if count and stages[i][0][0] == config:
                requests.append(_Request(prompt, numbers, 0, count))
            elif count:
                own = ((n, written[n]) for n in numbers)
                requests += [_Request([*prompt, *x], [n], len(x), count) for n, x in own]
        requests.sort(key=lambda request: -len(request.prompt))
        for drawn in _Rows(staged, plan, tp, work, sampling, going).run(requests):
            for number, token, _ in drawn if len(configs) > 1 else ():
                written[number].append(token)
            yield drawn


@dataclasses.dataclass
class _Text:
    number: int
    length: int
    left: int  # tokens to make


class _Rows:
    def __init__(
        self,
        model: Decoder,
        plan: jshard.Plan,
        tp: str,
        work: Work,
        sampling: Sampling,
        going: Container[int],
    ) -> None:
        self._model, self._work, self._sampling, self._going = model, work, sampling, going
        self._programs, self._shards = programs_for(plan, tp), plan.axes.batch_shards
        self._context, self._slots = model.config.context, 0
        self._count = Shapes.of(work, self._shards, 1, self._context).rows
        self._texts: dict[int, _Text] = {}  # by row
        self._state: Any = None

    def run(self, requests: Sequence[_Request]) -> Iterator[list[Drawn]]:
        """`requests` has the longest first, so that those of one prefill are alike."""
        waiting, work, unread = collections.deque(requests), self._work, None
        if requests and (work.longest or self._count < len(work.prompts) * work.samples):
            longest = max(len(x.prompt) + x.count for x in requests)
            self._make_room(work.longest + work.count - 1 if work.longest else longest - 1)
        while waiting or self._texts:
            while waiting and len(waiting[0].numbers) <= self._count - len(self._texts):
                yield _read(*self._start(waiting))
                self._free_rows()
            # Tokens are read only once the next are queued, so that the devices never wait.
            unread, earlier = self._decode() if self._texts else None, unread
            if earlier:
                yield _read(*earlier)
            self._free_rows()
        if unread:
            yield _read(*unread)

    def _start(self, waiting: collections.deque[_Request]) -> Any:
        longest = max(self._work.longest or 0, len(waiting[0].prompt))
        shapes = Shapes.of(self._work, self._shards, longest, self._context)
        free = [row for row in range(self._count) if row not in self._texts][: shapes.texts]
        prompts = np.zeros((shapes.prompts, shapes.length), np.int32)
        lengths, texts = np.ones(shapes.prompts, np.int32), np.zeros((3, shapes.texts), np.int32)
        rows, started = np.full(shapes.texts, self._count, np.int32), list[_Text]()
        for i in range(shapes.prompts):
            if not waiting or len(started) + len(waiting[0].numbers) > len(free):
                break
            prompt, numbers, made, count = vars(waiting.popleft()).values()
            prompts[i, : len(prompt)], lengths[i] = prompt, len(prompt)
            for number in numbers:
                texts[:, len(started)] = i, self._work.first + number, made
                rows[len(started)] = row = free[len(started)]
                self._texts[row] = _Text(number, len(prompt) + 1, count - 1)
                started.append(self._texts[row])
        self._make_room(max(shapes.length, self._needed_slots()))
        given = self._model, prompts, lengths, self._sampling, self._slots, Texts(*texts)
        caches, cursor = new = self._programs.prefill(*given)
        if self._state is None and shapes.texts == self._count:
            self._state = new
        else:
            old = self._state or self._programs.blank(new, self._count)
            self._state = self._programs.seat(old, (caches, cursor), rows)
        owners = {i: (text.number, 1) for i, text in enumerate(started)}
        return owners, cursor.tokens, cursor.log_probs

    def _decode(self) -> Any:
        self._make_room(self._needed_slots())
        *state, (tokens, log_probs) = self._programs.decode(
            self._model, *self._state, self._sampling
        )
        self._state, owners = tuple(state), {}
        for row, text in self._texts.items():
            owners[row] = text.number, (count := min(TOKENS_A_CALL, text.left))
            text.length, text.left = text.length + count, text.left - count
        return owners, tokens, log_probs

    def _needed_slots(self) -> int:
        return max(
            (x.length + min(TOKENS_A_CALL, x.left) - 1 for x in self._texts.values()), default=1
        )

    def _make_room(self, tokens: int) -> None:
        if (slots := slots_for(tokens, self._context)) <= self._slots:
            return
        self._slots = slots
        if self._state:
            self._state = self._programs.grow(self._state[0], slots), self._state[1]

    def _free_rows(self) -> None:
        texts = self._texts.items()
        self._texts = {row: x for row, x in texts if x.left and x.number in self._going}


def _read(owners: dict[int, tuple[int, int]], tokens: Any, log_probs: Any) -> list[Drawn]:
    """`owners` has each row's text, and how many of the row's tokens that takes."""
    steps = zip(np.atleast_2d(tokens).tolist(), np.atleast_2d(log_probs).tolist(), strict=True)
    return [
        Drawn(number, own[row], likelihoods[row])
        for step, (own, likelihoods) in enumerate(steps)
        for row, (number, count) in owners.items()
        if step < count
    ]
