"""What a part's output says: whether the part did its work, its figures, and a few lines."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from . import trace

TRACE = "trace.json.gz"
PEER_TARGET, FP8_TARGET, DECODING_TARGET = 1.05, 1.3, 0.8
_MATMUL = re.compile(r" = (\w+)\[[^=]* dot\(")
_CUDNN_ATTENTION = 'custom_call_target="__cudnn$fmha'


class Output(NamedTuple):
    stdout: str
    scratch: Path  # the part's own folder
    out: Path
    is_rehearsal: bool


class Findings(NamedTuple):
    is_ok: bool  # A target that is missed is a result, and no failure.
    lines: list[str]
    figures: Any = None


def of_imports(output: Output) -> Findings:
    found = json.loads(output.stdout.splitlines()[-1])
    lines = [f"Cannot import {name}. {error}" for name, error in found["errors"].items()]
    return Findings(not lines, lines or [f"All {found['modules']} modules import."], found)


def of_check(output: Output) -> Findings:
    found = json.loads(output.stdout)
    lines = [
        f"{'ok' if x['ok'] else 'FAILED'}  {x['name']}: {x['detail']}" for x in found["checks"]
    ]
    return Findings(found["ok"], lines, found)


def of_tests(output: Output) -> Findings:
    lines = output.stdout.strip().splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return Findings(not failures, [*failures, lines[-1]])


def compiled_path(dump: Path) -> dict[str, int]:
    """What XLA was given and what it made, by its own dump of the largest program: the step."""
    given = max(dump.glob("*before_optimizations.txt"), key=lambda path: path.stat().st_size)
    (made,) = dump.glob(given.name.replace("before_optimizations", "*after_optimizations"))
    dtypes = _MATMUL.findall(given.read_text())
    return {
        "matmuls": len(dtypes),
        "bfloat16_matmuls": dtypes.count("bf16"),
        "cudnn_attention_calls": made.read_text().count(_CUDNN_ATTENTION),
    }


def of_training(output: Output) -> Findings:
    run, path = json.loads(output.stdout), compiled_path(output.scratch / "dump")
    # A few, such as the head's gradient, sum in float32.
    is_bfloat16 = 2 * path["bfloat16_matmuls"] > path["matmuls"]
    is_tuned = is_bfloat16 and (path["cudnn_attention_calls"] > 0 or output.is_rehearsal)
    has_learned = run["loss"] is not None and run["loss"] < run["first_loss"]
    lines = [
        f"{run['model']}, {run['batch']} x {run['seq']}: {run['tokens_per_s']:,.0f} tokens/s"
        + (f", MFU {run['mfu']:.1%}." if run["mfu"] else "."),
        f"The loss went from {run['first_loss']} to {run['loss']} in {run['steps']} steps.",
        f"{path['bfloat16_matmuls']} of the step's {path['matmuls']} matmuls give bfloat16, and it "
        f"calls cuDNN attention {path['cudnn_attention_calls']} times.",
        *([] if is_tuned else ["That is not the tuned path: bfloat16 with cuDNN attention."]),
    ]
    return Findings(is_tuned and has_learned, lines, {**run, **path})


def of_benchmark(output: Output) -> Findings:
    """From its file, which holds the contenders that finished even if the part was cut short."""
    (path,) = output.scratch.glob("*.json")
    record = json.loads(path.read_bytes())
    rows, table = record["rows"], output.stdout.splitlines()
    lines = table or [f"{x['case']['name']}: {x['tokens_per_s']} tokens/s" for x in rows]
    for row in (x for x in rows if not x["case"]["is_baseline"] and x["tokens_per_s"]):
        for peer in (x for x in rows if x["case"]["is_baseline"] and x["tokens_per_s"]):
            ratio = row["tokens_per_s"] / peer["tokens_per_s"]
            lines.append(f"{row['case']['name']} is {ratio:.3f}x {peer['case']['name']}.")
    is_on_gpu = record["hardware"]["platform"] == "gpu"
    if is_on_gpu:
        lines.append(_verdict(rows, is_whole=bool(table)))
    is_ok = all(x["status"] == "ok" for x in rows) and (is_on_gpu or output.is_rehearsal)
    return Findings(is_ok, lines, record)


def _verdict(rows: list[Any], is_whole: bool) -> str:
    ours = next((row for row in rows if not row["case"]["is_baseline"]), None)
    if ours and ours["case"]["contender"] == "decode":
        what, value, target = "of copy bandwidth", ours["copy_share"], DECODING_TARGET
    else:
        is_fp8 = rows[0]["case"]["part"] == "fp8"
        what, target = ("x bfloat16", FP8_TARGET) if is_fp8 else ("x the faster peer", PEER_TARGET)
        value = ours["speedup"] if ours and is_whole else None  # A faster one may have been next.
    if value is None:
        return f"Target of {target} {what}: unknown, since a contender did not finish."
    return f"Target of {target} {what}: {'met' if value >= target else 'MISSED'}, at {value:.3f}."


def of_profile(output: Output) -> Findings:
    (path,) = output.scratch.rglob("perfetto_trace.json.gz")
    shutil.copy(path, output.out / TRACE)
    if not (kernels := trace.read_kernels(path)):
        return Findings(False, ["The trace has no kernels. Look in the log for CUPTI's errors."])
    return Findings(True, trace.summarize(kernels))
