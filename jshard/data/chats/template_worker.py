"""The process that renders chat templates. It is run by its path, and imports nothing of jshard.

Jinja's sandbox keeps a template from files and the environment, but not from a loop that never
ends or a string that fills the memory. So the kernel limits this process's time and memory. Each
line of input is a request in JSON, and gets one line back.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS = 5, 2**30, 2**23


@functools.lru_cache(16)
def _compiled(source: str) -> Any:
    """With the settings, filters and functions that transformers gives a template."""
    from jinja2 import TemplateError, ext, nodes, sandbox

    class Generation(ext.Extension):
        """Some templates mark the assistant's text with this block, which changes no output."""

        tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(
        x: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        return json.dumps(
            x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


def _render(
    request: dict[str, Any], count: int, add_generation_prompt: bool, since: str, skipped: list[int]
) -> str:
    """The first `count` messages, from where the text has `since`, or else from its start."""
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # The signal kills, even inside a C loop.
    now = datetime.datetime.fromisoformat(request["date"])
    variables = request["variables"] | {
        "messages": request["messages"][: skipped[0]] + request["messages"][skipped[1] : count],
        "add_generation_prompt": add_generation_prompt,
        "strftime_now": lambda pattern: now.strftime(pattern),
    }
    pieces, size = [], 0
    for piece in _compiled(request["source"]).generate(variables):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_CHARACTERS:
            raise OverflowError(f"its text is over the limit of {MAX_CHARACTERS:,} characters")
    text = "".join(pieces)
    return text[max(0, text.rfind(since)) :] if since else text


def _answer(line: bytes) -> str:
    try:
        request = json.loads(line)
        return json.dumps({"texts": [_render(request, *view) for view in request["views"]]})
    except MemoryError:
        reason = f"it needs more than the limit of {MAX_MEMORY >> 20:,} MiB of memory"
    except RecursionError:
        reason = f"it recurses past the limit of {sys.getrecursionlimit():,} calls"
    except Exception as error:
        where = f" (line {error.lineno} of the template)" if hasattr(error, "lineno") else ""
        reason = f"{str(error)[:500] or type(error).__name__}{where}"
    return json.dumps({"error": reason})


def _serve() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    limit = MAX_MEMORY if most == resource.RLIM_INFINITY else min(most, MAX_MEMORY)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        print(_answer(line), flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
