"""`jshard generate`."""

import dataclasses
import json
import re
import sys
import time
from typing import Annotated

import jax
from typer import Option

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.codec import Codec, load_codec
from jshard.models.generation.generate import DEFAULT_MAX_TOKENS, read_prompts
from jshard.models.generation.sampling import make_sampling
from jshard.scripts.compile_cache import CompileCache, use_compile_cache
from jshard.scripts.flags import AsJson, Dtype, TpPath
from jshard.scripts.launching import rank_or_launch
from jshard.scripts.saved_model import ModelFlags, find_model
from jshard.scripts.training.flags import HostFlags
from jshard.scripts.training.hosts import joined
from jshard.sharding.mesh import describe_sizes
from jshard.utils import processes
from jshard.utils.log import log

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclasses.dataclass(frozen=True)
class TextFlags:
    prompts: Annotated[
        list[str] | None, Option("--prompt", help="The text to continue. Repeat it for a batch.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=1, help=f"The most new tokens. Default: {DEFAULT_MAX_TOKENS}.")
    ] = None
    tp: TpPath = "compiler"
    temperature: Annotated[float | None, Option(help="Default: greedy, or 1 with a filter.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None
    seed: Annotated[int, Option(help="Of the draws.")] = 0
    stop: Annotated[list[str] | None, Option(help="The text of a token to stop at.")] = None
    stop_token: Annotated[list[int] | None, Option(min=0, help="A token to stop at.")] = None
    stop_at_end: Annotated[bool, Option(help="Stop at the model's end-of-text token.")] = True
    dtype: Annotated[
        Dtype | None, Option(help="The compute dtype. Default: bfloat16 on a GPU, else float32.")
    ] = None
    compile_cache: CompileCache = None


def generate_command(
    flags: ModelFlags, text: TextFlags, hosts: HostFlags, as_json: AsJson = False
) -> None:
    """Continue a text, on one device or on many."""
    if not text.prompts:
        raise ShardingError("There is no prompt. Give one with --prompt TEXT.")
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        _generate(flags, text, text.prompts, as_json)


def _generate(flags: ModelFlags, text: TextFlags, prompts: list[str], as_json: bool) -> None:
    saved = find_model(flags, axis="model", zero=0, dtype=text.dtype)
    job, source = saved.job, saved.tokenizer or saved.source
    if source is None:
        raise ShardingError(f"{flags.model} was trained on tokens. Name their --tokenizer.")
    codec, plan = load_codec(source), job.plan
    # Mistakes are found before the weights are read.
    read_prompts(prompts, codec, job.config, text.max_tokens)
    make_sampling(text.temperature, text.top_k, text.top_p, text.seed)
    stop = _stop_tokens(text, codec)
    use_compile_cache(text.compile_cache, plan.axes.device)
    log(f"Running {flags.model} on {describe_sizes(dict(plan.mesh.shape))}, {plan.compute_dtype}.")

    is_streamed, started = not as_json and len(prompts) == 1, time.perf_counter()
    try:
        texts = jshard.models.generate(
            saved.read(plan.compute_dtype),
            prompts,
            plan,
            tokenizer=source,
            stop=stop,
            stream=(lambda _, piece: _show(piece)) if is_streamed else None,
            **{
                x: getattr(text, x)
                for x in ("max_tokens", "temperature", "top_k", "top_p", "seed", "tp")
            },
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ShardingError(
            f"Out of memory: {error}\nTry more devices on --mesh model=, or fewer or shorter texts."
        ) from error
    if as_json:
        facts = {"model": flags.model, "tp": text.tp, "seconds": time.perf_counter() - started}
        _show(json.dumps({"text": texts[0], "texts": texts, **facts}) + "\n")
    elif is_streamed:
        _show("\n")
    else:
        _show("\n".join(f"--- prompt {i}\n{each}" for i, each in enumerate(texts)) + "\n")


def _stop_tokens(flags: TextFlags, codec: Codec) -> list[int]:
    tokens = [*(codec.ends if flags.stop_at_end else ()), *(flags.stop_token or ())]
    for text in flags.stop or ():
        found = codec.encode(text, add_special_tokens=False)
        if len(found) != 1:
            raise ShardingError(
                f"--stop {text!r} is {len(found)} tokens, {found}, and must be one. Give a shorter "
                "text, or a number with --stop-token."
            )
        tokens += found
    return tokens


def _show(text: str) -> None:
    """A model's text must not steer a terminal. A pipe gets it as it is."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
    if processes.is_first():
        print(text, end="", flush=True)
