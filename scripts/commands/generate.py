"""`jshard generate`."""

import dataclasses
import functools
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
from typer import Option

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.models.finetuning.compile_cache import CompileCache, use_compile_cache
from jshard.models.finetuning.flags import AsJson, Dtype, TpPath
from jshard.models.generation.generate import default_stop
from jshard.models.generation.prompts import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_MAX_TOKENS,
    read_prompts,
)
from jshard.models.generation.sampling import make_sampling
from jshard.models.hub.special_tokens import Vocabularies
from jshard.scripts.commands.inspect import check_writable
from jshard.scripts.commands.prompt_file import Asked, as_lines, read_prompt_file
from jshard.scripts.commands.saved_model import ModelFlags, SavedModel, find_model
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.sharding.mesh import describe_sizes
from jshard.utils.files import disk
from jshard.utils.files.settings import read_settings_text
from jshard.utils.log import log
from jshard.utils.runtime import processes

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_LINE = 2**24
_ROWS, _BATCHES_A_PART = 64, 16
_PASSED_ON = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "tp")

Answer = Callable[[list[Any]], list[str]]  # It prints what it gives.


@dataclasses.dataclass(frozen=True)
class TextFlags:
    prompts: Annotated[
        list[str] | None, Option("--prompt", help="The text to continue. Repeat it for a batch.")
    ] = None
    prompt_file: Annotated[
        str | None,
        Option(
            "--prompts", metavar="FILE", help="Records, or a prompt a line. It writes JSON Lines."
        ),
    ] = None
    field: Annotated[str | None, Option(help="Which field of a record is its prompt.")] = None
    out: Annotated[
        Path | None, Option(dir_okay=False, help="A new file for the JSON Lines. Default: stdout.")
    ] = None
    samples: Annotated[
        int, Option(min=1, max=2**12, help="Texts for each prompt. Several are JSON Lines.")
    ] = 1
    batch: Annotated[
        int | None, Option(min=1, help=f"Texts to write at once. Default with --prompts: {_ROWS}.")
    ] = None
    chat: Annotated[
        bool,
        Option("--chat", help="Answer the prompt as a user's turn. With none, converse on stdin."),
    ] = False
    system: Annotated[str | None, Option(help="The chat's system prompt.")] = None
    tools: Annotated[Path | None, Option(help="A JSON file with a list of the chat's tools.")] = (
        None
    )
    template_argument: Annotated[
        list[str] | None,
        Option(metavar="NAME=JSON", help="For the chat template: enable_thinking=false."),
    ] = None
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="LoRA in PEFT's format, to put on the model.")
    ] = None
    max_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help=f"The most new tokens. Default: {DEFAULT_MAX_TOKENS}, or {DEFAULT_ANSWER_TOKENS} "
            "with --chat.",
        ),
    ] = None
    tp: TpPath = "compiler"
    temperature: Annotated[float | None, Option(help="Default: greedy, or 1 with a filter.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None
    repetition_penalty: Annotated[
        float | None, Option(help="As in transformers; 1 for none. Default: the checkpoint's.")
    ] = None
    seed: Annotated[int, Option(help="Of the draws.")] = 0
    stop: Annotated[list[str] | None, Option(help="A text to stop at.")] = None
    stop_token: Annotated[list[int] | None, Option(min=0, help="A token to stop at.")] = None
    stop_at_end: Annotated[bool, Option(help="Stop at the model's end-of-text token.")] = True
    dtype: Annotated[
        Dtype | None, Option(help="The compute dtype. Default: the card's, or float32 on a CPU.")
    ] = None
    compile_cache: CompileCache = None


def generate_command(
    flags: ModelFlags, text: TextFlags, hosts: HostFlags, as_json: AsJson = False
) -> None:
    """Continue a text or answer a chat, on one device or on many."""
    has_prompts = text.prompts or text.prompt_file
    if not has_prompts and not text.chat:
        raise ShardingError(
            "There is no prompt. Give one with --prompt TEXT or --prompts FILE, or use --chat."
        )
    if text.prompts and text.prompt_file:
        raise ShardingError("Give --prompt or --prompts, but not both.")
    if text.field and not text.prompt_file:
        raise ShardingError("--field names a field of the records in --prompts. Give that too.")
    if not has_prompts and (text.samples > 1 or text.out):
        raise ShardingError("A conversation has no --samples or --out. Give --prompt or --prompts.")
    if text.out and text.out.exists():
        raise ShardingError(f"{text.out} exists. Give --out a new file, or delete that one.")
    check_writable(text.out)
    asked = read_prompt_file(text.prompt_file, text.field) if text.prompt_file else []
    text = dataclasses.replace(
        text, chat=text.chat or any(isinstance(x.given, list) for x in asked)
    )
    variables = _template_variables(text)
    if not text.chat and (text.system is not None or flags.chat_template or variables):
        raise ShardingError(
            "--system and --chat-template are for chats, as tools and a template's arguments are. "
            "Add --chat."
        )
    if not text.chat and (own := [x for x in asked if len(x.chat) + len(x.chat["messages"]) > 2]):
        raise ShardingError(f"{own[0].place} has a system prompt, tools or the like. Add --chat.")
    if not has_prompts and (hosts.processes or 1) > 1 and not hosts.coordinator:
        raise ShardingError("The processes that --processes starts have no stdin. Give --prompt.")
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        saved = find_model(flags, axis="model", zero=0, dtype=text.dtype, adapter=text.adapter)
        try:
            _generate(saved, text, asked, variables, as_json)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ShardingError(
                f"Out of memory: {error}\nTry more devices on --mesh model=, or fewer or shorter "
                "texts."
            ) from error


def _generate(
    saved: SavedModel, text: TextFlags, asked: list[Asked], variables: dict[str, Any], as_json: bool
) -> None:
    tokenizer, plan = saved.load_tokenizer(), saved.job.plan
    if tokenizer is None:
        raise ShardingError(f"No tokenizer is known for {saved.name}. Name one with --tokenizer.")
    template = (saved.given_template(tokenizer) or load_template(tokenizer)) if text.chat else None
    opening = [] if text.system is None else [{"role": "system", "content": text.system}]
    prompts: list[Any] = [[*opening, _by_user(x)] if template else x for x in text.prompts or ()]
    prompts += [_with_system(x.chat, opening) if template else x.given for x in asked]

    # Mistakes are found before the weights are read.
    first = prompts or [[*opening, _by_user("Hi")]]
    names = [x.place for x in asked] or None
    config = saved.job.config
    _, count = read_prompts(first, tokenizer, template, config, text.max_tokens, variables, names)
    make_sampling(text.temperature, text.top_k, text.top_p, text.seed)
    options = {name: getattr(text, name) for name in _PASSED_ON}
    options |= {"stop": _stops(text, saved, tokenizer, template), "chat_template": template}
    options |= {"tokenizer": tokenizer, "template_arguments": variables, "batch": text.batch}
    use_compile_cache(text.compile_cache, plan.axes.device)
    log(f"Running {saved.name} on {describe_sizes(dict(plan.mesh.shape))}, {plan.compute_dtype}.")
    model = saved.read(plan.compute_dtype)

    def answer(prompts: list[Any]) -> list[str]:
        is_streamed, started = not as_json and len(prompts) == 1, time.perf_counter()
        stream = (lambda _, piece: _show(piece)) if is_streamed else None
        texts = jshard.models.generate(model, prompts, plan, stream=stream, **options)
        if as_json:
            facts = {"model": saved.name, "tp": text.tp, "seconds": time.perf_counter() - started}
            _show(json.dumps({"text": texts[0], "texts": texts, **facts}) + "\n")
        elif is_streamed:
            _show("\n")
        else:
            _show("\n".join(f"--- prompt {i}\n{each}" for i, each in enumerate(texts)) + "\n")
        return texts

    if asked or text.samples > 1 or text.out:
        options |= {"samples": text.samples, "batch": text.batch or _ROWS, "max_tokens": count}
        sample = functools.partial(jshard.models.sample, model, plan=plan)
        size = -(-_BATCHES_A_PART * options["batch"] // text.samples)
        given = [x.given for x in asked] or text.prompts or []
        for start in range(0, len(prompts), size):
            found = enumerate(sample(prompts[start : start + size], first=start, **options), start)
            _write("".join(as_lines(i, given[i], own) for i, own in found), text.out)
    elif prompts:
        answer(prompts)
    else:
        _converse(answer, opening)


def _template_variables(text: TextFlags) -> dict[str, Any]:
    found = {}
    for argument in text.template_argument or ():
        name, sign, value = argument.partition("=")
        if not (sign and name.isidentifier()):
            raise ShardingError(f"--template-argument {argument} must be NAME=VALUE.")
        try:
            found[name] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except (ValueError, RecursionError):
            found[name] = value
    if text.tools:
        try:
            found["tools"] = tools = json.loads(read_settings_text(text.tools, _MAX_LINE))
        except (OSError, ValueError, RecursionError) as error:
            raise ShardingError(f"Cannot read the tools in {text.tools}: {error}.") from error
        if not isinstance(tools, list) or not all(isinstance(x, dict) for x in tools):
            raise ShardingError(f"{text.tools} must hold a list, with an object for each tool.")
    return found


def _with_system(chat: dict[str, Any], opening: list[dict[str, str]]) -> dict[str, Any]:
    """A record's own system prompt wins."""
    has_own = chat["messages"][0]["role"] == "system"
    return chat if has_own else chat | {"messages": [*opening, *chat["messages"]]}


def _write(lines: str, out: Path | None) -> None:
    def append() -> None:
        with disk.explained(f"write {out}"), open(out or "", "a", encoding="utf-8") as file:
            file.write(lines)

    if out:
        processes.on_first(append)
    else:
        _show(lines)


def _by_user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _converse(answer: Answer, messages: list[dict[str, str]]) -> None:
    for line in _lines():
        messages = [*messages, _by_user(line)]
        messages = [*messages, {"role": "assistant", "content": answer([messages])[0]}]


def _lines() -> Iterator[str]:
    """Those of process 0's stdin that are not blank, on every process."""

    def read() -> str:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            return sys.stdin.readline(_MAX_LINE)
        except UnicodeDecodeError as error:
            raise ShardingError(f"stdin is not {error.encoding} text. Give it as that.") from error

    while line := processes.on_first(read):
        if line.strip():
            yield line.rstrip("\r\n")


def _stops(
    flags: TextFlags, saved: SavedModel, tokenizer: Tokenizer, template: ChatTemplate | None
) -> list[int | str]:
    tokens = list(flags.stop_token or ())
    if flags.stop_at_end:
        tokens += Vocabularies(saved.source, tokenizer).ends(saved.ends(tokenizer))
        tokens += default_stop(tokenizer, template)
    for text in flags.stop or ():
        if not text:
            raise ShardingError("--stop is empty. Give it a text, or leave it out.")
        found = tokenizer.encode(text, add_special_tokens=False)
        tokens += found if len(found) == 1 else []  # An end token is never shown as text.
    # With no token at all, the default ones would come back.
    return [*(tokens or [saved.job.config.vocabulary]), *(flags.stop or ())]


def _show(text: str) -> None:
    """A model's text must not steer a terminal. A pipe gets it as it is."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
    if processes.is_first():
        print(text, end="", flush=True)
