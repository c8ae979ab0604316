"""A line now and then while files are read for the first time."""

import itertools
import time
from collections.abc import Sequence

from jshard.data.sources.files import DataFile
from jshard.utils.log import log
from jshard.utils.text import format_bytes

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, files: Sequence[DataFile]) -> None:
        *before, self._total = itertools.accumulate((file.size for file in files), initial=0)
        self._before = dict(zip(files, before, strict=True))
        self._next_line = 0.0

    def show(self, file: DataFile, done: int) -> None:
        if time.monotonic() >= self._next_line and self._total:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            verb = "Checking" if file.has_tokens else "Tokenizing"
            share = (self._before[file] + done) / self._total
            log(f"{verb} {file.name}: {share:.0%} of {format_bytes(self._total)} in all.")
