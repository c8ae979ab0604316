"""Requests to the process that renders chat templates, which is started when first needed."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from jshard.data.chats import template_worker


class TemplateError(Exception):
    """Why a template gave no text."""


class _Sandbox:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def _forget(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def render(self, request: dict[str, Any]) -> list[str]:
        line = json.dumps(request).encode() + b"\n"
        with self._lock:
            try:
                answer = json.loads(self._ask(line))
            except BaseException:  # After an interrupt, its next line would answer this request.
                self._stop()
                raise
        if "error" in answer:
            raise TemplateError(answer["error"])
        return answer["texts"]

    def _ask(self, line: bytes) -> bytes:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-I", template_worker.__file__, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
            start_new_session=True,  # Ctrl-C is for the parent, and this ends when its input does.
        )
        process: Any = self._process
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(line)
            process.stdin.flush()
        if answer := process.stdout.readline():
            return answer
        if process.wait() == -signal.SIGPROF:
            raise TemplateError(f"it ran past the limit of {template_worker.MAX_SECONDS} seconds")
        raise TemplateError(f"the process that rendered it ended with status {process.returncode}")


render = _Sandbox().render
