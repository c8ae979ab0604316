"""When nothing fits: the least memory that would, and what to change."""

import dataclasses
import time
from collections.abc import Callable, Iterator

import jax

from jshard.sharding.plan.notes import narrower_weights
from jshard.solver.search.estimate import price
from jshard.solver.search.request import Priced, Request
from jshard.utils.errors import ShardingError
from jshard.utils.text import format_bytes


def no_fit(least: Priced, asked: Request, deadline: Callable[[], float]) -> ShardingError:
    """`least` is the answer that needs the least memory."""
    kinds = least.memory
    held = ", ".join(
        f"{kind.replace('_', ' ')} {format_bytes(n)}" for kind, n in kinds.items() if n
    )
    remat = least.outline.remat
    peak = least.peak
    lines = [
        f"No plan fits in {format_bytes(asked.memory)} ({asked.memory:,} bytes) on each device. "
        f"The least memory that would do is {format_bytes(peak)} (memory={peak})"
        f"{f', with remat={remat!r}' if remat else ''}: {held}."
    ]
    if least.gap is None or time.monotonic() > deadline():
        lines.append("That is the least that was found; a longer time_limit might find less.")
    if culprits := _conflicting_overrides(least.request, deadline):
        lines.append(
            f"These overrides conflict with the limit, and a plan fits without them: "
            f"{', '.join(culprits)}."
        )
    narrower = narrower_weights(least.outline, lambda name, value: f"{name}={value!r}")
    lines.append(f"To need less: {'; '.join(_changes(least, asked, kinds))}.{narrower}")
    return ShardingError("\n".join(lines))


def _conflicting_overrides(request: Request, deadline: Callable[[], float]) -> list[str]:
    """Overrides that are enough to drop. Each is put back in turn, if a plan still fits with it."""

    def fits(kept: list[str]) -> bool:
        overrides = {key: spec for key, spec in request.overrides.items() if key in kept}
        return price(dataclasses.replace(request, overrides=overrides), deadline).fits

    if not request.overrides or not fits([]):
        return []
    kept: list[str] = []
    for key in request.overrides:
        if time.monotonic() < deadline() and fits([*kept, key]):
            kept.append(key)
    return [f"{key} = {spec}" for key, spec in request.overrides.items() if key not in kept]


def _changes(least: Priced, asked: Request, kinds: dict[str, int]) -> Iterator[str]:
    plan = least.outline
    batch_size = max((x.shape[0] for x in jax.tree.leaves(asked.batch) if x.shape), default=1)
    each = batch_size // plan.axes.batch_shards
    if plan.zero < 3 and plan.axes.storage:
        yield f"use zero=3 rather than {plan.zero}"
    if kinds["activations"] * 10 > least.peak - asked.memory:
        if each > plan.microbatches:
            yield f"raise microbatches from {plan.microbatches}, as far as {each}"
        if asked.settings.get("remat") not in (None, "full"):
            yield "leave remat to the solver"
        elif plan.remat is None:
            yield "recompute activations, with jshard.run_layers or jax.checkpoint"
        yield "use a smaller batch or shorter sequences"
    if plan.compute_dtype is None or plan.compute_dtype.itemsize > 2:
        yield "use compute_dtype='bfloat16'"
    if replicas := plan.axes.wide(plan.axes.replicas):
        yield f"move devices from {replicas[0]} to {plan.axes.batch[-1]}"
    yield "use more devices"
