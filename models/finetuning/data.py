"""The data that the flags describe, read once for all hosts."""

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

from jshard import ShardingError
from jshard.data import Dataset, load_template
from jshard.data.chats.template import ANSWER, QUESTION
from jshard.data.course import BatchSizes
from jshard.data.sources.schema import parse_columns
from jshard.data.tokens.tokenizer import as_tokenizer
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import Job
from jshard.models.finetuning.objectives import make_objective
from jshard.models.finetuning.recipe import Start, make_recipe, tokenizer_of_adapter
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.trainer.record import Record, begun_with
from jshard.utils.log import log
from jshard.utils.runtime import processes


def read_data(job: Job, run: TrainFlags, before: Record | None = None) -> Dataset:
    """Process 0 tokenizes. The others find its cache or, if they cannot see it, make their own."""
    options = _options(job.flags, run, job.recipe.start, job.config.vocabulary, before)
    today = processes.on_first(lambda: options["date"].isoformat())
    options |= {"date": datetime.date.fromisoformat(today), "weights": run.weights}
    options |= {"held_out": run.held_out, "validation_data": run.validation_data}
    read = functools.cache(lambda: job.objective.read(run.data or None, seq=job.seq, **options))

    def digests() -> str:
        return " ".join(x.digest for x in (read(), read().held_out) if x)

    processes.on_first(digests)
    if len(set(processes.on_each(digests))) > 1:
        raise ShardingError("The hosts read different data. Give them all the same files.")
    data = read()
    has_only_chats = all(own.has_only_chats for own in (data, data.held_out) if own)
    if has_only_chats and run.end_of_text is not None and run.chat_template != "plain":
        raise ShardingError("--end-of-text ends documents. A chat ends as its template says.")
    if job.flags.from_scratch and not run.tokenizer and data.notes.get("tokenizer") == "bytes":
        log(f"{job.flags.model} has no tokenizer, so each byte is a token. Or give --tokenizer.")
    _describe(data, job.batch, run)
    return data


def preview(
    flags: JobFlags, run: TrainFlags, start: Start, before: Record | None
) -> list[dict[str, Any]]:
    """It needs no device and no weights."""
    config = make_recipe(flags, "float32", start, tokenizer=run.tokenizer).config
    options = _options(flags, run, start, config.vocabulary, before)
    return make_objective(flags, config).preview(run.data or (), run.preview, **options)


def markup(flags: JobFlags, run: TrainFlags, start: Start) -> Iterator[int]:
    """The special tokens that the data will have. Nothing is loaded until one is asked for."""
    with contextlib.suppress(ShardingError):  # Its data may need no tokenizer, or no template.
        tokenizer = as_tokenizer(_tokenizer(flags, run, start))
        end = tokenizer.end_of_text if run.end_of_text is None else run.end_of_text
        yield from [] if end is None else [end]
        template = load_template(tokenizer, run.chat_template)
        yield from tokenizer.added.keys() & template.encode([QUESTION, ANSWER])


def _tokenizer(flags: JobFlags, run: TrainFlags, start: Start) -> Any:
    return run.tokenizer or tokenizer_of_adapter(flags.adapter) or start.tokenizer()


def _options(
    flags: JobFlags, run: TrainFlags, start: Start, vocabulary: int, before: Record | None
) -> dict[str, Any]:
    began = (before or {}).get("notes", {}).get("date")  # It stays a template's "today".
    return {
        "tokenizer": _tokenizer(flags, run, start),
        "vocabulary": vocabulary,
        "format": run.data_format,
        "field": run.field,
        "columns": parse_columns(run.column or ()),
        "chat_template": run.chat_template,
        "end_of_text": run.end_of_text,
        "cache": run.data_cache,
        "date": datetime.date.fromisoformat(began) if began else datetime.date.today(),
        "run_version": begun_with(before),
    }


def _describe(data: Dataset, batch: int, run: TrainFlags) -> None:
    taken = BatchSizes(batch, run.ramp).before(run.steps)
    passes = f"{taken / len(data):.2f} passes over them"
    if run.epochs:
        steps = data.steps(batch, run.epochs)
        passes = f"{run.epochs} pass{'es' * (run.epochs > 1)} over them in {steps:,} steps"
    elif data.weights and not run.data_weights_at:
        shares = zip(data.weights, data.sources, strict=True)
        each = (f"{taken * share / len(source):.2f}" for share, source in shares)
        passes = f"{', '.join(each)} passes over the sources"
    held = f", and validates on {len(data.held_out):,} other sequences" if data.held_out else ""
    log(f"Read {data.counts['tokens']:,} tokens from {data.name}; the run makes {passes}{held}.")
    if run.epochs and (left := data.counts.get("tokens_left_over")):
        log(f"The last {left:,} tokens fill no sequence of {data.seq}, and are left out.")
