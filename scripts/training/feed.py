"""A run's data on its devices: batches to train on, and the loss on what is held out."""

import contextlib
import dataclasses
import datetime
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data import loading
from jshard.data.chats.template import ANSWER, QUESTION, load_template
from jshard.data.dataset import Dataset, mix
from jshard.data.reader import Reader
from jshard.data.sources.schema import Schema, parse_columns
from jshard.data.tokens.tokenizer import Tokenizer, for_model, load_tokenizer
from jshard.scripts.commands.preview import print_examples
from jshard.scripts.flags import JobFlags
from jshard.scripts.job import Job
from jshard.scripts.recipe import default_tokenizer, model_config
from jshard.scripts.training import record
from jshard.scripts.training.flags import TrainFlags
from jshard.step.batch import needed_rows, shard_needed_rows
from jshard.trainer.record import begun_with
from jshard.utils.defaults import is_given
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog

_READING_THREADS, _BATCHES_AHEAD = 4, 8
_VALIDATION_SEQUENCES = 1024


@dataclasses.dataclass(frozen=True)
class Data:
    training: Dataset
    validation: Dataset | None
    batch: int
    epochs: int | None
    notes: dict[str, Any]  # what the run's record keeps, for a resume, generation and export

    @property
    def steps(self) -> int | None:
        return self.training.steps(self.batch, self.epochs) if self.epochs else None

    @property
    def summary(self) -> dict[str, int]:
        return {"sequences": len(self.training), **self.training.counts}


def read_data(job: Job, run: TrainFlags) -> Data:
    """Process 0 tokenizes. The others find its cache or, if they cannot see it, make their own."""
    if run.epochs and is_given(run.steps):
        raise ShardingError("Give --epochs or --steps, but not both.")
    version, date = processes.on_first(lambda: _as_begun(run))
    reader = _reader(job.flags, run, job.config.vocabulary, version)
    reader = dataclasses.replace(reader, date=datetime.date.fromisoformat(date))
    data = functools.cache(lambda: _read(job, run, reader))

    def digests() -> str:
        return " ".join(x.digest for x in (data().training, data().validation) if x)

    processes.on_first(digests)
    if len(set(processes.on_each(digests))) > 1:
        raise ShardingError("The hosts read different data. Give them all the same files.")
    return data()


def preview(flags: JobFlags, run: TrainFlags, as_json: bool) -> None:
    """It needs no device and no weights, and reads little more than it prints."""
    reader = _reader(flags, run, model_config(flags, run.tokenizer).vocabulary, _as_begun(run)[0])
    print_examples(reader, run.data or (), run.preview, flags.seq, as_json)


def markup(flags: JobFlags, run: TrainFlags) -> Iterator[int]:
    """The special tokens that the data will have. Nothing is loaded until one is asked for."""
    with contextlib.suppress(ShardingError):  # Its data may need no tokenizer, or no template.
        tokenizer = load_tokenizer(run.tokenizer or default_tokenizer(flags))
        end = tokenizer.end_of_text if run.end_of_text is None else run.end_of_text
        yield from [] if end is None else [end]
        template = load_template(tokenizer, run.chat_template)
        yield from tokenizer.added.keys() & template.encode([QUESTION, ANSWER])


def _as_begun(run: TrainFlags) -> tuple[int, str]:
    """The version of the record that the run began with, and its template's "today"."""
    before = (record.read_record(run.out.expanduser()) if run.out else None) or {}
    version = begun_with(before)
    return version, before.get("notes", {}).get("date") or datetime.date.today().isoformat()


def _reader(flags: JobFlags, run: TrainFlags, vocabulary: int, version: int) -> Reader:
    source, is_old = run.tokenizer or default_tokenizer(flags), version == 1

    def tokenizer() -> Tokenizer:
        return for_model(load_tokenizer(source, file_alone=is_old), vocabulary, run.end_of_text)

    how = Schema(run.field, parse_columns(run.column or ()), version <= 2 and not run.column)
    options = run.data_format, how, run.data_cache, run.chat_template
    return Reader(vocabulary, tokenizer, *options, by_name=is_old)


def _read(job: Job, run: TrainFlags, reader: Reader) -> Data:
    if reader.by_name:
        log("An earlier jshard began this run, so its data is read and tokenized as it was then.")
    weights, patterns = run.weights, run.data or []
    sources = [reader.find([x]) for x in patterns] if weights else [reader.find(patterns)]
    held = reader.find(run.validation_data or (), "validation")
    trained = [file for source in sources for file in source]
    loading.require_use(reader, [*trained, *held])
    has_only_chats = trained and all(file.has_chats for file in (*trained, *held))
    if has_only_chats and run.end_of_text is not None and run.chat_template != "plain":
        raise ShardingError("--end-of-text ends documents. A chat ends as its template says.")
    separator = None
    if job.flags.mask_documents:
        separator = loading.separator(reader, trained and [*trained, *held], run.end_of_text)

    training = mix(
        [loading.load(reader, x, job.seq, separator, run.held_out) for x in sources], weights
    )
    validation = loading.load(reader, held, job.seq, separator) if held else training.held_out
    template = reader.template if any(x.needs_template for x in (*trained, *held)) else None
    ends = training.ends if run.end_of_text is None else (*training.ends, run.end_of_text)
    notes = {
        "ends": list(dict.fromkeys(ends)),
        "chat_template": dict(template.sources) if template and run.chat_template else None,
        "date": template and template.shown_date,
    }
    if trained:
        reader.cache.trim()
    data = Data(training, validation, job.batch, run.epochs, notes)
    _describe(data, run.steps)
    return data


def _describe(data: Data, steps: int) -> None:
    training, counts = data.training, data.training.counts
    passes = f"{steps * data.batch / len(training):.2f} passes over them"
    if data.epochs:
        passes = f"{data.epochs} pass{'es' * (data.epochs > 1)} over them in {data.steps:,} steps"
    elif training.weights:
        shares = zip(training.weights, training.sources, strict=True)
        each = (f"{steps * data.batch * share / len(source):.2f}" for share, source in shares)
        passes = f"{', '.join(each)} passes over the sources"
    held = f", and validates on {len(data.validation):,} other sequences" if data.validation else ""
    log(f"Read {counts['tokens']:,} tokens from {training.name}; the run makes {passes}{held}.")
    if data.epochs and (left := counts.get("tokens_left_over")):
        log(f"The last {left:,} tokens fill no sequence of {training.seq}, and are left out.")


def sharded_batches(job: Job, data: Data, seed: int, position: int) -> Iterator[Any]:
    rows, options = needed_rows(job.batch, job.plan), {"seed": seed, "position": position}
    batches = data.training.rows_of_batches(job.batch, rows, epochs=data.epochs, **options)
    return (shard_needed_rows(batch, job.batch, job.plan) for batch in _read_ahead(batches))


def _read_ahead(batches: Any) -> Any:
    import grain

    return batches.to_iter_dataset(grain.ReadOptions(_READING_THREADS, _BATCHES_AHEAD))


class Validation:
    def __init__(self, job: Job, dataset: Dataset, limit: int | None) -> None:
        self._plan, self._batch = job.plan, job.batch // job.plan.microbatches
        limit = limit or (None if dataset.has_chats else _VALIDATION_SEQUENCES)
        rows = needed_rows(self._batch, job.plan)
        self._batches = dataset.rows_of_validation(self._batch, rows, limit)
        loss = jshard.apply(jshard.models.loss, job.plan)
        self._loss = jax.jit(loss, compiler_options=jshard.compiler_options(job.plan))

    def __call__(self, params: Any) -> dict[str, float]:
        total, count = 0.0, 0.0
        for batch in _read_ahead(self._batches):
            mean = self._loss(params, shard_needed_rows(batch, self._batch, self._plan))
            mean = getattr(mean, "metrics", {}).get("cross_entropy", mean)  # with no router's terms
            total, count = total + float(mean.total), count + float(mean.count)
            watchdog.note_progress()
        loss = total / max(1, count)
        perplexity = math.exp(loss) if loss < math.log(1e300) else math.inf
        return {"validation_loss": loss, "validation_perplexity": perplexity}
