"""`jshard.models.generate` and `jshard.models.sample`."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

import jshard
from jshard import ShardingError
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import Tokenizer, as_tokenizer
from jshard.models.creation import rules
from jshard.models.generation.decoding import Drawn, Work, new_tokens
from jshard.models.generation.programs import weights_for_generation
from jshard.models.generation.prompts import is_chat, read_prompts
from jshard.models.generation.sampling import Sampling, make_sampling
from jshard.models.generation.settings import penalties_of
from jshard.models.generation.stopping import TextStream, until_texts, until_tokens
from jshard.models.layers.decoder import Decoder
from jshard.sharding.plan.stages import without_pipeline
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import require_count
from jshard.utils.runtime import watchdog


@dataclasses.dataclass(frozen=True)
class Completion:
    """One text that a model wrote.

    Attributes:
      text: without the prompt or what ended it. None if the prompt was tokens.
      tokens: all that were drawn, with the one that ended it.
      log_probs: each token's, before any temperature, filter or penalty.
      finish: why it ended: "end" at a token, "stop" at a text, or "length".
    """

    text: str | None
    tokens: list[int]
    log_probs: list[float]
    finish: Literal["end", "stop", "length"]


def generate(
    model: Decoder, prompts: str | Sequence[Any], plan: jshard.Plan | None = None, **options: Any
) -> Any:
    """What follows each prompt, without the prompt: text for a text or a chat, else tokens.

    The arguments are those of `sample`, but for `samples`. One prompt gives one result.
    """
    if "samples" in options:
        raise ShardingError("generate writes one text for each prompt. For more, call sample.")
    is_one = isinstance(prompts, str) or is_chat(prompts)
    found = [x for [x] in sample(model, [prompts] if is_one else prompts, plan, **options)]
    results = [
        x.tokens[: -1 if x.finish == "end" else None] if x.text is None else x.text for x in found
    ]
    return results[0] if is_one else results


@no_mesh()
def sample(
    model: Decoder,
    prompts: Sequence[Any],
    plan: jshard.Plan | None = None,
    *,
    samples: int = 1,
    batch: int | None = None,
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
    chat_template: str | os.PathLike[str] | ChatTemplate | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    stop: Iterable[int | str] | None = None,
    tp: str = "compiler",
    stream: Callable[[int, Any], None] | None = None,
    tools: Sequence[Any] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    first: int = 0,
) -> list[list[Completion]]:
    """For each prompt, `samples` completions, with their tokens and log-probabilities.

    Args:
      model: from `create` or `load`, or a train state's `params`. It is not changed.
      prompts: texts, chats or lists of tokens, of any lengths. A chat is a list of dicts with
        `role` and `content`, and gets the assistant's next turn. A dict with that list as its
        `messages` may have `tools` and arguments for the template of its own.
      plan: the layout and the compute dtype. By default the family's rules, on the mesh that the
        weights are on and in their own dtype.
      samples: how many texts go on from each prompt, which is computed once.
      batch: how many texts are written at once; by default, all. When one ends, the next prompt
        takes its place.
      tokenizer: for texts, a hub name, a folder, a tokenizer.json, "bytes" or a loaded one. A model
        that was loaded from a run has that run's.
      chat_template: a Jinja file, or a folder or hub name with one. By default the tokenizer's.
      max_tokens: the most new tokens for a prompt. By default 64, or 512 for a chat, or what the
        context has room for.
      temperature, top_k, top_p: applied in this order. With none of them, it is greedy.
      repetition_penalty: as in transformers. By default the checkpoint's.
      seed: the same one gives the same draws, on any mesh.
      stop: tokens and texts that end a text, and are left out. Unless it has tokens or is empty,
        so does the tokenizer's end of text, and for a chat the template's end of turn.
      tp: "compiler" or "manual": who writes tensor parallelism's collectives.
      stream: called as `stream(index, piece)` with each new token, or piece of text, as it comes.
        The index counts every sample.
      tools, template_arguments: for the chat template, such as `{"enable_thinking": False}`.
      first: how many prompts came before these, so that a long list draws alike in any parts.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(
            f"Generation takes one of jshard's models, not a {type(model).__name__}."
        )
    if tokenizer is not None:
        tokenizer = as_tokenizer(tokenizer)
    if tokenizer is None and (own := model.origin.tokenizer):
        tokenizer = dataclasses.replace(own, ends=(*model.origin.ends, *own.ends))
    require_count("samples", samples)
    if batch is not None:
        require_count("batch", batch)
    given = [prompts] if isinstance(prompts, str) else list(prompts)
    variables, template = (
        {**({"tools": tools} if tools else {}), **(template_arguments or {})},
        None,
    )
    if given and is_chat(given[0]):
        template = _template(chat_template, tokenizer)
        tokenizer = tokenizer or template.tokenizer
    elif chat_template is not None or variables:
        name = "A tool or a template's argument" if variables else "chat_template="
        raise ShardingError(f"{name} is for chats: lists of dicts with role and content.")
    encoded, count = read_prompts(given, tokenizer, template, model.config, max_tokens, variables)
    source = model.origin.source or (tokenizer.folder if tokenizer else None)
    penalties = penalties_of(source, repetition_penalty)
    sampling = make_sampling(temperature, top_k, top_p, seed, penalties)
    is_text = isinstance(given[0], str) or template is not None
    ends, end_texts = _ends(stop, default_stop(tokenizer, template), is_text)
    plan = without_pipeline(plan or _default_plan(model))
    plan.axes.require_devices()
    work = Work(encoded, count, samples, batch, first * samples)
    # An answer is a text of its own, and does not go on from the template's last word.
    reading = Ending(ends, end_texts, tokenizer if is_text else None, not template)
    return complete(model, plan, tp, work, sampling, reading, stream)


_ARGUMENTS = [x for x in inspect.signature(sample).parameters.values() if x.name != "samples"]
generate.__dict__["__signature__"] = inspect.Signature(_ARGUMENTS)  # for `help`


class Ending(NamedTuple):
    """Where a text ends, and how its tokens are read."""

    tokens: Collection[int]
    texts: Collection[str]
    tokenizer: Tokenizer | None
    continues_prompt: bool


def complete(
    model: Decoder,
    plan: jshard.Plan,
    tp: str,
    work: Work,
    sampling: Sampling,
    ending: Ending,
    stream: Callable[[int, Any], None] | None = None,
) -> list[list[Completion]]:
    numbers = range(len(work.prompts) * work.samples)
    going, kept, written = set(numbers), [list[Drawn]() for _ in numbers], [[""] for _ in numbers]
    steps = new_tokens(weights_for_generation(model, plan), plan, tp, work, sampling, going)
    pieces: Iterator[tuple[int, Any]] = until_tokens(steps, ending.tokens, going, kept)
    if ending.tokenizer:
        before = [
            work.prompts[i // work.samples] if ending.continues_prompt else [] for i in numbers
        ]
        decode = _with_markup(ending.tokenizer)
        pieces = until_texts(pieces, [TextStream(decode, x) for x in before], ending.texts, going)
    for number, piece in pieces:
        watchdog.note_progress()
        written[number].append(piece)
        if stream:
            stream(number, piece)

    def completion(number: int) -> Completion:
        _, tokens, log_probs = map(list, zip(*kept[number], strict=True))
        finish: Any = "length" if number in going else "stop"
        text = "".join(written[number]) if ending.tokenizer else None
        return Completion(text, tokens, log_probs, "end" if tokens[-1] in ending.tokens else finish)

    return [list(map(completion, numbers[i : i + work.samples])) for i in numbers[:: work.samples]]


def default_stop(tokenizer: Tokenizer | None, template: ChatTemplate | None) -> list[int]:
    """A tokenizer that comes with no list of its own stops at what training puts after a text."""
    if tokenizer is None:
        return []
    own = tokenizer.ends or ([tokenizer.end_of_text] if tokenizer.backend else [])
    return [x for x in (*own, template and template.end_of_turn) if isinstance(x, int)]


def _ends(stop: Any, default: list[int], is_text: bool) -> tuple[set[int], list[str]]:
    given = [stop] if isinstance(stop, str) else default if stop is None else list(stop)
    texts = [x for x in given if isinstance(x, str)]
    if texts and not (is_text and all(texts)):
        raise ShardingError("A text in stop= must not be empty, and needs prompts that are text.")
    tokens = {int(x) for x in given if not isinstance(x, str)}
    return tokens or set(default if texts else ()), texts


def _with_markup(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """A model's `<think>` is part of what it wrote. Its start, end and padding are not."""
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    named = {tokenizer.named.get(role) for role in roles}
    by_name = (token for token, text in tokenizer.added.items() if text in named)
    hidden = {
        *by_name,
        *tokenizer.ends,
        *tokenizer.start,
        tokenizer.end_of_text,
    } & tokenizer.special
    return lambda tokens: tokenizer.decode([x for x in tokens if x not in hidden], False)


def _template(given: Any, tokenizer: Tokenizer | None) -> ChatTemplate:
    if isinstance(given, ChatTemplate):
        return given
    if tokenizer is None:
        raise ShardingError("A chat needs tokenizer=: a hub name or a folder.")
    return load_template(tokenizer, given)


def _default_plan(model: Decoder) -> jshard.Plan:
    sharding = getattr(jax.tree.leaves(model)[0], "sharding", None)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    # Arrays made while some other mesh was current are on that, each device holding all of them.
    if sharding and mesh and "data" not in mesh.shape and sharding.is_fully_replicated:
        mesh = None
    own = mesh if isinstance(mesh, Mesh) else jshard.make_mesh()
    return jshard.make_plan(model, own, rules(model), zero=0)
