"""Where a profile's time went, by kernel."""

import collections
import gzip
import json
import re
from pathlib import Path
from typing import Any

# The first that matches a kernel's name. The others are XLA's own fusions.
_KINDS = {
    "attention": re.compile(r"sdpa|fmha|flash|cudnn", re.I),
    "collectives": re.compile(r"nccl|^all.(reduce|gather|to.all)|^reduce.scatter", re.I),
    "matmuls": re.compile(r"nvjet|gemm|cutlass|cublas|^dot", re.I),
    "copies": re.compile(r"^mem(cpy|set)", re.I),
}
_NUMBERED = re.compile(r"(?<=fusion)_\d+$|\.\d+$")
_SHOWN = 25

Event = dict[str, Any]


def read_kernels(path: Path) -> list[Event]:
    """Those of the first GPU's streams, or with no GPU, the operations that XLA ran on the CPU."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    def named(kind: str, start: str) -> list[Event]:
        return [x for x in events if x.get("name") == kind and x["args"]["name"].startswith(start)]

    timed = [x for x in events if x.get("ph") == "X" and x.get("dur")]
    if not (gpus := [x["pid"] for x in named("process_name", "/device:GPU")]):
        return [x for x in timed if "hlo_op" in x.get("args", {})]
    # A GPU's other tracks, such as its steps and modules, cover the same time again.
    streams = {(x["pid"], x["tid"]) for x in named("thread_name", "Stream")}
    return [x for x in timed if x["pid"] == min(gpus) and (x["pid"], x["tid"]) in streams]


def summarize(kernels: list[Event]) -> list[str]:
    by_kind, by_name = collections.defaultdict(list), collections.defaultdict(list)
    start, busy = min(x["ts"] for x in kernels), 0.0
    end = start
    for kernel in sorted(kernels, key=lambda x: x["ts"]):
        name, stop = kernel["name"], kernel["ts"] + kernel["dur"]
        kind = next((kind for kind, words in _KINDS.items() if words.search(name)), "the rest")
        by_kind[kind].append(kernel["dur"])
        by_name[_NUMBERED.sub("", name)].append(kernel["dur"])
        busy += max(0, stop - max(end, kernel["ts"]))
        end = max(end, stop)
    total = sum(kernel["dur"] for kernel in kernels)

    def table(title: str, groups: dict[str, list[float]]) -> list[str]:
        longest = sorted(groups.items(), key=lambda item: -sum(item[1]))[:_SHOWN]
        return [f"{'ms':>9} {'share':>6} {'calls':>6}  {title}"] + [
            f"{sum(times) / 1e3:9.2f} {sum(times) / total:6.1%} {len(times):6}  {name[:90]}"
            for name, times in longest
        ]

    idle = 1 - busy / (end - start)
    span = f"The traced steps took {(end - start) / 1e3:.1f} ms, and no kernel ran for {idle:.1%}."
    return [span, *table("kind", by_kind), *table("kernel", by_name)]
