"""Scan a stack whose layers need not all take the same step."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.marks import cut_into_ranges
from jshard.nn.layer_state import Written, write
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree

Step = Callable[[Any, PyTree], tuple[Any, Written]]

_LONGEST_PERIOD = 16


def scan_layers(
    steps: Sequence[Step], stacks: Mapping[Hashable, PyTree], order: Sequence[Hashable], x: Any
) -> tuple[Any, PyTree]:
    """Each layer has a step, and is the next of the stack that `order` names.

    Those that are alike in both share a loop. It gives the carry and the layers' `aux`.
    """
    scans = list(_scans(list(zip(steps, order, strict=True))))
    every = [each for scan in scans for each in scan]
    of_stack = {name: [each for each in every if order[each.start] == name] for name in stacks}
    parts: dict[range, PyTree] = {}
    for name, own in of_stack.items():
        arrays, structure = jax.tree.flatten(stacks[name])
        cut = zip(*(_cut(array, _in_stack(own, order)) for array in arrays), strict=True)
        parts |= zip(own, map(structure.unflatten, cut), strict=True)  # type: ignore[attr-defined]
    written: dict[range, Written] = {}
    for scan in scans:
        period = functools.partial(_period, [steps[each.start] for each in scan])
        x, found = jax.lax.scan(period, x, [parts[each] for each in scan])
        written |= zip(scan, found, strict=True)
    for name, own in of_stack.items():
        changes = (written[each]._replace(aux=None) for each in own)
        write(stacks[name], jax.tree.map(functools.partial(_joined, own), *changes))
    return x, joined_aux(
        functools.partial(_joined, every), [written[each].aux for each in every], 1
    )


def joined_aux(join: Callable[..., jax.Array], each: list[PyTree], leading: int = 0) -> PyTree:
    """`leading` dimensions count layers, and may differ."""
    forms = {
        (jax.tree.structure(x), *(jnp.shape(y)[leading:] for y in jax.tree.leaves(x))) for x in each
    }
    if len(forms) > 1:
        raise ShardingError(
            "With has_aux=True, every layer must return arrays of the same shapes. Have a layer "
            "with nothing to report return zeros."
        )
    return jax.tree.map(join, *each)


def _in_stack(ranges: list[range], order: Sequence[Hashable]) -> list[range]:
    """The same layers, counted within their own stack."""
    name = order[ranges[0].start]
    places = np.cumsum([each == name for each in order]) - 1
    found = []
    for each in ranges:
        first, last = int(places[each[0]]), int(places[each[-1]])
        found.append(range(first, last + 1, max(1, (last - first) // max(1, len(each) - 1))))
    return found


def _scans(steps: Sequence[Hashable]) -> Iterator[list[range]]:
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


def _covered(steps: Sequence[Hashable], period: int) -> int:
    """How many layers are in whole repeats of the first `period`."""
    alike = itertools.takewhile(lambda i: steps[i] == steps[i % period], range(len(steps)))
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
