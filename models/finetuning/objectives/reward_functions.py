"""The user's rewards, called as TRL calls them."""

import asyncio
import copy
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from jshard import ShardingError
from jshard.data.prompts import Prompt
from jshard.data.sources.records import shown
from jshard.utils.runtime import watchdog
from jshard.utils.user_files import load_callable

_LARGEST = 1e18  # Its square is still a float32.


class RewardFunctions:
    def __init__(self, entries: Sequence[str]) -> None:
        if not entries:
            raise ShardingError("--objective grpo needs --reward FILE.py:FUNCTION.")
        self._functions = [(entry, load_callable("--reward", entry)) for entry in entries]

    def __call__(
        self, prompt: Prompt, texts: Sequence[str], tokens: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        """For each of a prompt's completions, each function's reward, or NaN if it gave None."""
        is_text = isinstance(prompt.given, str)
        arguments = {name: [x] * len(texts) for name, x in prompt.columns.items()} | {
            "prompts": [prompt.given] * len(texts),
            "completions": [x if is_text else [{"role": "assistant", "content": x}] for x in texts],
            "completion_ids": list(tokens),
        }
        found = []
        for entry, function in self._functions:
            what = f"The reward {entry}, on the prompt at {prompt.place},"
            try:
                with watchdog.waiting_for(what):
                    given = _called(function, arguments)
            except (Exception, SystemExit) as error:
                raise ShardingError(f"{what} failed:\n{traceback.format_exc(-3)}") from error
            found.append(_as_numbers(given, len(texts), what))
        rewards = [list(own) for own in zip(*found, strict=True)]
        if any(all(map(math.isnan, own)) for own in rewards):
            raise ShardingError(f"Every reward gave None for the prompt at {prompt.place}.")
        return rewards


def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """With all the arguments, or with those that it names if it takes no others."""
    parameters = inspect.signature(function).parameters
    if all(x.kind != x.VAR_KEYWORD for x in parameters.values()):
        arguments = {name: x for name, x in arguments.items() if name in parameters}
    given = function(**copy.deepcopy(arguments))
    if inspect.iscoroutine(given):
        return asyncio.run_coroutine_threadsafe(given, _event_loop()).result()
    return given


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client's connections belong to the loop that made them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _as_numbers(given: Any, count: int, what: str) -> list[float]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, list | tuple) or len(listed) != count:
        raise ShardingError(
            f"{what} gave {shown(listed)} for {count} completions. Give a list of {count} numbers."
        )
    numbers = [x.tolist() if hasattr(x, "tolist") else x for x in listed]
    for x in numbers:
        if x is not None and not (isinstance(x, int | float) and abs(x) < _LARGEST):
            raise ShardingError(
                f"{what} gave {shown(x)}. Give a finite number, or None if it does not apply."
            )
    return [math.nan if x is None else float(x) for x in numbers]
