"""`jshard eval`."""

import dataclasses
import datetime
import json
from typing import Annotated, Any

from typer import Option

from jshard import ShardingError
from jshard.data.sources.dataset_folder import Split
from jshard.data.sources.schema import parse_columns
from jshard.models.finetuning.compile_cache import CompileCache, use_compile_cache
from jshard.models.finetuning.flags import AsJson, JobFlags
from jshard.models.finetuning.objectives import Setting
from jshard.models.finetuning.parsing import some_flags
from jshard.models.finetuning.train_flags import DataFlags
from jshard.scripts.commands.saved_model import ModelFlags, SavedModel, find_model
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.trainer.reporting.metrics import for_json, on_host
from jshard.utils.log import log
from jshard.utils.runtime import processes
from jshard.utils.text import format_table

_OF_OBJECTIVES = ("objective", "max_tokens", "reward", "group", "temperature", "sample_batch")
_OF_STEP = ("batch", "seq", "mask_documents", "scan", "dtype", "zero", "adapter")
EvalFlags: Any = some_flags(JobFlags, (*_OF_STEP, *_OF_OBJECTIVES))
ReadingFlags: Any = some_flags(
    DataFlags, ("data", "data_format", "field", "column", "data_cache", "end_of_text")
)


@dataclasses.dataclass(frozen=True)
class ScopeFlags:
    split: Annotated[Split, Option(help="Which files of a dataset's folder to read.")] = "train"
    limit: Annotated[
        int | None, Option(min=1, help="Read only this many sequences, evenly spread.")
    ] = None
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Of GRPO's samples.")] = 0
    compile_cache: CompileCache = None


def eval_command(
    flags: ModelFlags,
    reading: ReadingFlags,
    job: EvalFlags,
    scope: ScopeFlags,
    hosts: HostFlags,
    as_json: AsJson = False,
) -> None:
    """Measure a model's loss, perplexity and accuracy on some data, or its reward."""
    if not reading.data:
        raise ShardingError("There is nothing to evaluate on. Give --data.")
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        given = {name: x for name, x in vars(job).items() if x is not False}
        saved = find_model(flags, axis="data", **given)
        found = _evaluate(saved, reading, scope)
        if processes.is_first():
            rows = [[name, _shown(x)] for name, x in found.items()]
            print(json.dumps(for_json(found)) if as_json else format_table(rows, right={1}))


def _evaluate(saved: SavedModel, reading: Any, scope: ScopeFlags) -> dict[str, Any]:
    job, notes = saved.job, saved.run.record.get("notes", {}) if saved.run else {}
    today = processes.on_first(lambda: notes.get("date") or datetime.date.today().isoformat())
    data = job.objective.read(
        reading.data,
        seq=job.seq,
        split=scope.split,
        tokenizer=saved.load_tokenizer() or saved.source or "bytes",
        vocabulary=job.config.vocabulary,
        format=reading.data_format,
        field=reading.field,
        columns=parse_columns(reading.column or ()),
        chat_template=saved.flags.chat_template,
        end_of_text=reading.end_of_text,
        cache=reading.data_cache,
        date=datetime.date.fromisoformat(today),
        run_version=None,
    )
    if len(set(processes.gather(data.digest))) > 1:
        raise ShardingError("The hosts read different data. Give them all the same files.")
    if left := data.counts.get("tokens_left_over"):
        log(f"The last {left:,} tokens fill no sequence of {job.seq}, and are left out.")
    use_compile_cache(scope.compile_cache, job.plan.axes.device)
    model = saved.read(job.plan.compute_dtype)
    setting = Setting(job.plan, job.batch, lambda: model, scope.seed, None, scope.limit)
    found = on_host(job.objective.evaluation(data, setting)(model))
    sequences = min(scope.limit or len(data), len(data))
    return {"model": saved.name, "seq": job.seq, "sequences": sequences, **found}


def _shown(value: Any) -> str:
    return f"{value:,.4f}" if isinstance(value, float) else str(value)
