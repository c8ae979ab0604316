"""From a Plan back to a short table of rules."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from jax.sharding import PartitionSpec

from jshard.sharding.axes import BATCH_KEY
from jshard.sharding.layout import ModelLayout, Placement
from jshard.sharding.specs import one_layer, split_over_data
from jshard.utils.partition_specs import axes_in, spec_of, without
from jshard.utils.patterns import fold, in_any_stack, matches

T = TypeVar("T")


def summarize(by_path: Mapping[str, T], placements: Sequence[Placement]) -> dict[str, T]:
    """`by_path` with one pattern for all the layers, wherever they agree."""
    stacked = {p.path for p in placements if p.stacked}
    stack = "/".join(_shared_start([path.split("/")[:-1] for path in stacked]))
    table: dict[str, T] = {}
    covered: set[str] = set()
    tried: set[str] = set()
    for path, value in by_path.items():
        if path in covered:
            continue
        patterns = [fold(path), re.sub(r"\d+(?=/)", "*", path, count=1)]
        if path in stacked:  # So written, it serves the same model unrolled.
            rest = in_any_stack(path.removeprefix(stack))
            patterns = [f"{stack}/*{rest}"] if stack else []
        for pattern in (p for p in patterns if p != path and p not in tried):
            tried.add(pattern)
            last = pattern.rpartition("*")[2]
            found = [
                x for x in by_path if x.endswith(last) and matches(pattern, x, stacked=x in stacked)
            ]
            if (len(found) > 1 or path in stacked) and all(by_path[x] == value for x in found):
                table[pattern] = value
                covered.update(found)
                break
        else:
            table[path] = value
    return table


def _shared_start(paths: list[list[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [same[0] for same in itertools.takewhile(lambda xs: len(set(xs)) == 1, columns)]


def rules_of(plan: ModelLayout) -> tuple[dict[str, PartitionSpec], list[str]]:
    """The overrides that make `plan` again, with its settings, and the patterns for `no_zero`."""
    specs, exempt = {}, {}
    for p in plan.placements:
        both = p.used, without(p.stored, plan.axes.stages)
        used, stored = (one_layer(s) if p.stacked else s for s in both)
        shape = p.shape[p.stacked :]
        is_spread = plan.zero >= 1 if p.trainable else plan.zero == 3 and len(shape) >= 2
        is_usual = stored == (split_over_data(shape, used, plan.axes) if is_spread else used)
        specs[p.path] = used if is_usual else stored
        exempt[p.path] = not is_usual and axes_in(stored) == axes_in(used)
    table = summarize(specs, plan.placements)
    if plan.axes.like_data:
        table = {BATCH_KEY: spec_of([plan.axes.batch]), **table}
    for rule in plan.activations:
        table.setdefault(rule.pattern, rule.spec)
    return table, [key for key, flag in summarize(exempt, plan.placements).items() if flag]
