"""Scan a stack whose layers need not all take the same step."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.marks import cut_into_ranges
from jshard.nn.layer_state import Written, write
from jshard.utils.trees import PyTree

Step = Callable[[Any, PyTree], tuple[Any, Written]]

_LONGEST_PERIOD = 16


def scan_layers(steps: Sequence[Step], layers: PyTree, x: Any) -> Any:
    """`steps` has one for each layer. Those that are the same function share a loop."""
    scans = list(_scans(steps))
    ranges = [each for scan in scans for each in scan]
    stacks, structure = jax.tree.flatten(layers)
    cut = zip(*(_cut(stack, ranges) for stack in stacks), strict=True)
    parts = {
        each: jax.tree.unflatten(structure, own) for each, own in zip(ranges, cut, strict=True)
    }
    written = []
    for scan in scans:
        period = functools.partial(_period, [steps[each.start] for each in scan])
        x, own = jax.lax.scan(period, x, [parts[each] for each in scan])
        written += own
    write(layers, jax.tree.map(functools.partial(_joined, ranges), *written))
    return x


def _scans(steps: Sequence[Step]) -> Iterator[list[range]]:
    """For each scan in turn, the layers that fill each place in its period."""
    start = 0
    while start < len(steps):
        # A longer period unrolls more layers, so it must repeat and cover more.
        covered = {n: _covered(steps[start:], n) for n in range(1, _LONGEST_PERIOD + 1)}
        repeating = [n for n, count in covered.items() if n == 1 or count >= 2 * n]
        period = max(repeating, key=covered.__getitem__)
        stop = start + covered[period]
        yield [range(start + i, stop, period) for i in range(period)]
        start = stop


def _covered(steps: Sequence[Step], period: int) -> int:
    """How many layers are in whole repeats of the first `period`."""
    alike = itertools.takewhile(lambda i: steps[i] is steps[i % period], range(len(steps)))
    return sum(1 for _ in alike) // period * period


def _period(steps: list[Step], x: Any, layers: list[PyTree]) -> tuple[Any, list[Written]]:
    written = []
    for step, layer in zip(steps, layers, strict=True):
        x, own = step(x, layer)
        written.append(own)
    return x, written


def _cut(stack: jax.Array, ranges: list[range]) -> Sequence[jax.Array]:
    if len(ranges) == 1:
        return [stack]
    if all(each.step == 1 for each in ranges):
        return jax.lax.split(stack, list(map(len, ranges)))
    return cut_into_ranges(stack, ranges)


def _joined(ranges: list[range], *parts: jax.Array) -> jax.Array:
    if len(parts) == 1:
        return parts[0]
    return jnp.concatenate(parts)[np.argsort(np.concatenate(ranges))]
