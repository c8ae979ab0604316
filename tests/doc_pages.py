"""The manual's pages and their code blocks. docs/development.md describes the marks."""

import ast
import dataclasses
import importlib
import inspect
import re
import shlex
from pathlib import Path

import typer

from jshard.scripts.main import app
from tests.helpers import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
MARKERS = ("cuda", "hub")  # Blocks that need one of these run under the pytest marker of its name.
NEVER_RUN = ("gpu", "large-download")

_FENCE = re.compile(r"^((?:<!--.*-->\n+)*)( *)```(\w*).*\n((?:.*\n)*?) *```$", re.MULTILINE)
_MARK = re.compile(rf"run|file: [\w.-]+|needs: (?:{'|'.join(MARKERS + NEVER_RUN)})")


@dataclasses.dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    marks: dict[str, str]

    @property
    def needs(self):
        return self.marks.get("needs")

    @property
    def is_runnable(self):
        return "file" in self.marks or "run" in self.marks or self.language == "python"


def read_blocks(text):
    blocks = []
    for found in _FENCE.finditer(text):
        comments, indent, language, code = found.groups()
        marks = re.findall(r"<!-- *(.*?) *-->", comments)
        assert all(map(_MARK.fullmatch, marks)), f"Unknown mark in {marks}"
        line, code = text.count("\n", 0, found.start(4)), re.sub(f"(?m)^{indent}", "", code)
        blocks.append(Block(line, language, code, dict(x.partition(": ")[::2] for x in marks)))
    return blocks


def jshard_commands(script):
    """The arguments of each jshard command in a shell script, whatever starts it."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"(jshard|run\.py) ", line):
            continue
        lexer = shlex.shlex(re.sub(r"\$\{?\w+\}?", "1", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split, arguments = True, None
        for word in [*lexer, ";"]:
            if arguments is None:
                arguments = [] if word in ("jshard", "run.py") else None
            elif word and set(word) <= set(lexer.punctuation_chars):
                if arguments and arguments[0] != "test":
                    yield arguments
                arguments = None
            else:
                arguments.append(word)


def check_flags(arguments):
    """Parse a command's flags, and its --config file if that exists, without running it."""
    name, *flags = arguments
    if "--help" in arguments:
        return
    if "--config" in flags and not Path(flags[(at := flags.index("--config")) + 1]).exists():
        del flags[at : at + 2]
    typer.main.get_command(app).commands[name].make_context(name, flags)


def check_calls(code):
    """For code that cannot run here: each `jshard.x.y(...)` exists and takes those arguments."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and re.fullmatch(r"jshard(\.\w+)+", ast.unparse(node.func)):
            module, _, name = ast.unparse(node.func).rpartition(".")
            function = getattr(importlib.import_module(module), name)
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            if isinstance(function, type) and issubclass(function, Exception):
                continue  # These have no signature, and take anything.
            inspect.signature(function).bind_partial(*node.args, **keywords)
