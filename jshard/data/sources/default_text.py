"""The text that a run with no data trains on."""

import io
from pydoc_data.topics import topics
from typing import TextIO

DEFAULT_NAME = "Python's help topics"


def default_text() -> TextIO:
    return io.StringIO("\n".join(topics.values()))
