"""A run's data on its devices: batches to train on, and the loss on what is held out."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.batches import Sequences, training_batches, validation_batches
from jshard.data.corpus import Corpus, Reader
from jshard.data.tokenizer import open_tokenizer
from jshard.scripts.job import Job
from jshard.scripts.training.flags import TrainFlags
from jshard.training.batch import needed_rows, shard_needed_rows
from jshard.utils import processes
from jshard.utils.log import log


@dataclasses.dataclass(frozen=True)
class Data:
    training: Sequences
    validation: Sequences | None


def read_data(job: Job, run: TrainFlags) -> Data:
    """Process 0 tokenizes. The others find its cache or, if they cannot see it, make their own."""
    data = functools.cache(lambda: _read(job, run))

    def digests() -> str:
        return " ".join(x.tokens.digest for x in (data().training, data().validation) if x)

    processes.on_first(digests)
    if len(set(processes.on_each(digests))) > 1:
        raise ShardingError("The hosts read different data. Give them all the same files.")
    return data()


def _read(job: Job, run: TrainFlags) -> Data:
    source = run.tokenizer or ("bytes" if job.is_preset else job.flags.model)
    vocabulary = job.config.vocabulary
    tokenizer = functools.cache(lambda: open_tokenizer(source, run.end_of_text, vocabulary))
    reader = Reader(vocabulary, tokenizer, run.data_format, run.field, run.data_cache)
    corpus = reader.read(run.data or ())
    has_text = tokenizer.cache_info().currsize > 0
    separator = run.end_of_text if run.mask_documents else None
    # Files of tokens did not come from the tokenizer that a preset falls back on.
    if run.mask_documents and separator is None and (has_text or source != "bytes"):
        separator = tokenizer().end_of_text
    if run.mask_documents and separator is None:
        raise ShardingError("--mask-documents needs the token that ends one: give --end-of-text.")
    if has_text and tokenizer().end_of_text is None:
        log(f"{source} has no end-of-text token, so documents run together. See --end-of-text.")

    training, validation = _sequences(corpus, job.seq, separator), None
    if run.validation_data:
        validation = _sequences(reader.read(run.validation_data), job.seq, separator)
    elif run.held_out:
        training, validation = training.split(math.ceil(run.held_out * len(training)))
        if not training:
            raise ShardingError(
                f"{corpus.name} has {len(corpus):,} tokens, too few for --held-out and one "
                f"sequence of {job.seq} to train on. Give more data, or a smaller --seq."
            )
    held = f", and validates on {len(validation):,} other sequences" if validation else ""
    log(
        f"Read {len(corpus):,} tokens from {corpus.name}; the run makes "
        f"{run.steps * job.batch / len(training):.2f} passes over them{held}."
    )
    return Data(training, validation)


def _sequences(corpus: Corpus, seq: int, separator: int | None) -> Sequences:
    if len(corpus) < seq:
        raise ShardingError(
            f"The data in {corpus.name} has {len(corpus)} tokens, fewer than one sequence of "
            f"{seq}. Give more data, or a smaller --seq."
        )
    return Sequences(corpus, seq, range(len(corpus) // seq), separator)


def batch_shapes(job: Job, data: Data) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(data.training.batch([0]), job.batch_shapes["tokens"])


def sharded_batches(job: Job, data: Data, seed: int, position: int) -> Iterator[Any]:
    rows = needed_rows(job.batch, job.plan)
    batches = training_batches(data.training, job.batch, seed=seed, position=position, rows=rows)
    return (shard_needed_rows(batch, job.batch, job.plan) for batch in batches)


class Validation:
    def __init__(self, job: Job, sequences: Sequences, limit: int) -> None:
        self._plan, self._sequences, self._limit = job.plan, sequences, limit
        self._batch = job.batch // job.plan.microbatches
        loss = jshard.apply(jshard.models.loss, job.plan)
        self._loss = jax.jit(loss, compiler_options=jshard.compiler_options(job.plan))

    def __call__(self, params: Any) -> dict[str, float]:
        plan, size = self._plan, self._batch
        rows, total, count = needed_rows(size, plan), 0.0, 0.0
        for batch in validation_batches(self._sequences, size, limit=self._limit, rows=rows):
            mean = self._loss(params, shard_needed_rows(batch, size, plan))
            total, count = total + float(mean.total), count + float(mean.count)
        loss = total / max(1, count)
        perplexity = math.exp(loss) if loss < math.log(1e300) else math.inf
        return {"validation_loss": loss, "validation_perplexity": perplexity}
