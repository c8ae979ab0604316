"""Run a compiled GPU program on all its ranks at once, with its indices and without its data.

It finds what a CPU never shows, since the CPU's compiler and runtime make none of these choices:

- a slice whose annotation, which the runtime copies by, is not where its index points
- a read of an unfilled array where nothing has been written
- a collective that only some ranks of its group reach, so that their orders differ
- copies of the state that can come to differ, since some kernels add up in no fixed order
"""

import collections
import dataclasses
import json
import re

import jax
import numpy as np

from jshard.hardware.compile_only import STAND_IN_SCOPE
from jshard.inspection.compiled.collectives import device_groups, kind_of
from jshard.inspection.compiled.hlo import Module
from jshard.utils.partition_specs import axes_in
from tests.audit import values
from tests.audit.values import Data, Known, Unfilled, common, leaves, numbered, window

_PASS_ON = ("opt-barrier", "copy", "copy-start", "add-dependency")
_CALLS = ("fusion", "fusion-start", "async-start", "call")
_MOST_ITERATIONS = 10_000


class Audit:
    def __init__(self, hlo, ranks, shardings=None):
        """With no `shardings`, every argument is taken to differ between all ranks."""
        self.faults = {}  # the first of each instruction's
        self.checked = collections.Counter()  # so that a test can tell that it saw something
        self._module, self._ranks = Module(hlo), ranks
        self._same, self._distinct = (0,) * ranks, tuple(range(ranks))
        self._iterations = []  # of the loops that it is in, or None where that is not known
        self._paths = self._same  # Ranks with one label have taken the same branches.
        assert not self._module.unread
        entry = self._module.entry
        count = sum(x.opcode == "parameter" for x in entry.instructions)
        labels = [*map(_labels_of, shardings)] if shardings else [self._distinct] * count
        assert len(labels) == count
        given = [*map(Data, labels)]
        results = self._run(entry, given)
        self._read(entry.root, results)
        donated = re.findall(r"\{(\d+)\}: \((\d+), \{\}", hlo.partition("\n")[0])
        for result, parameter in (map(int, pair) for pair in donated):
            before = given[parameter].labels
            self.checked["replicas"] += before != self._distinct
            if common(before, _element(results, result).labels) != before:
                self._fault("replicas", entry.parameter(parameter), "its copies can come to differ")

    @classmethod
    def of(cls, compiled):
        shardings = jax.tree.leaves(compiled.input_shardings)
        return cls(compiled.as_text(), shardings[0].mesh.size, shardings)

    @property
    def kinds(self):
        return {kind for kind, _ in self.faults}

    def _fault(self, kind, x, problem):
        self.faults.setdefault((kind, x.name), f"{problem}, at {x.op_name}")

    def _run(self, computation, arguments):
        held = {}
        for x in computation.instructions:
            if x.opcode == "parameter":
                held[x] = arguments[int(x.arguments)]
            else:
                held[x] = self._value(x, [held[y] for y in x.operands])
        return held[computation.root]

    def _value(self, x, operands):
        opcode = x.opcode
        if opcode == "tuple":
            return tuple(operands)
        if opcode == "get-tuple-element":
            return _element(operands[0], int(x.find(r"index=(\d+)")))
        if opcode in _PASS_ON or opcode.endswith(("-done", "-update")):
            return operands[0]
        if opcode in _CALLS:
            return self._run(self._module.called(x)[0], operands)
        if opcode == "while":
            return self._loop(x, operands[0])
        if opcode == "conditional":
            return self._branch(x, operands)
        if x.target == "AllocateBuffer":
            self.checked["unfilled"] += 1
            return Unfilled(self._same, np.zeros(x.arrays[0].shape, bool))
        if "dynamic_slice_config" in x.attributes:
            self._check_annotation(x, operands)
        if operands and isinstance(operands[0], Unfilled) and (part := self._in_part(x, operands)):
            return part
        self._read(x, tuple(operands))
        if kind_of(x):
            return self._collective(x, operands)
        if all(isinstance(y, Known) for y in operands) and values.can_be_known(x):
            return values.compute(x, operands, self._ranks) or self._data(operands)
        return Data(self._distinct) if _has_no_fixed_order(x) else self._data(operands)

    def _data(self, operands):
        return Data(common(self._same, *{y.labels for y in leaves(tuple(operands))}))

    def _read(self, x, value):
        if any(isinstance(y, Unfilled) for y in leaves(value)):
            self._fault("unfilled", x, "it reads an array that is not all written")

    def _in_part(self, x, operands):
        """The result of an instruction that reads or writes only a part of an unfilled array."""
        buffer, source = operands[0], x.operands[0].arrays[0]
        if x.opcode == "bitcast":
            is_written = values.bitcast(buffer.is_written, source, x.arrays[0])
            return dataclasses.replace(buffer, is_written=is_written)
        labels = self._data(operands).labels
        if x.opcode == "slice":
            return Data(labels) if buffer.is_written[values.static_window(x)].all() else None
        if not x.opcode.startswith("dynamic-") or not (windows := _windows(x, operands)):
            return None
        if x.opcode == "dynamic-slice":
            return Data(labels) if all(buffer.is_written[w].all() for w in windows) else None
        self._read(x, operands[1])
        is_written = buffer.is_written.copy()
        is_written[windows[0]] |= all(w == windows[0] for w in windows)
        return Data(labels) if is_written.all() else Unfilled(labels, is_written)

    def _check_annotation(self, x, operands):
        text = x.attributes.partition("backend_config=")[2]
        config = json.JSONDecoder().raw_decode(text)[0]["dynamic_slice_config"]
        line, array = config.get("linear", config), x.operands[0].arrays[0]
        loops = self._iterations[::-1][int(config.get("loop_index", 0)) :]
        iteration = loops[0] if int(line["byte_stride"]) or "table" in config else 0
        if iteration is None or not (windows := _windows(x, operands)):
            return self._fault("slice", x, "it has an offset, but its index is not known")
        offset = int(line["byte_offset"]) + int(line["byte_stride"]) * iteration
        if "table" in config:
            offset = int(config["table"]["offsets"][iteration])
        order = values.minor_to_major(array)
        strides = np.cumprod([array.bits, *(array.shape[i] for i in order)])
        self.checked["slice"] += 1
        self.checked["host slice"] += array.is_on_host
        for own in windows:
            meant = sum(own[i].start * n for i, n in zip(order, strides, strict=False)) // 8
            if offset != meant:
                self._fault("slice", x, f"iteration {iteration} copies at {offset}, not {meant}")

    def _collective(self, x, operands):
        groups, kind = device_groups(x, self._ranks), kind_of(x)
        self.checked["collective"] += 1
        self.checked["collective under data"] += None in self._iterations
        if any(len({self._paths[rank] for rank in group}) > 1 for group in groups):
            self._fault("order", x, "only some ranks of a group may reach it")

        def sent(operand):
            labels, keys = operand.labels, [None] * self._ranks
            for group in groups:
                for place, rank in enumerate(group):
                    own = None if kind in ("all-reduce", "all-gather") else place
                    if kind != "collective-permute":
                        keys[rank] = own, tuple(labels[member] for member in group)
                    elif place:
                        keys[rank] = labels[group[0]]
            return Data(numbered(tuple(keys)))

        results = tuple(map(sent, leaves(tuple(operands))))
        return results if len(results) > 1 else results[0]

    def _loop(self, x, state):
        [body], condition = self._module.called(x), self._module.condition(x)
        for iteration in range(_MOST_ITERATIONS):
            goes_on = self._run(condition, [state])
            if not isinstance(goes_on, Known) or goes_on.labels != self._same:
                return self._unknown_loop(body, condition, state)
            if not goes_on.array[0]:
                if x.trip_count not in (None, iteration):
                    self._fault("slice", x, f"it runs {x.trip_count} times, not {iteration}")
                return state
            self._iterations.append(iteration)
            state = self._run(body, [state])
            self._iterations.pop()
        raise AssertionError(f"{x.name} does not end.")

    def _unknown_loop(self, body, condition, state):
        """Run it until one more iteration would teach nothing."""
        paths, before = self._paths, None
        self._iterations.append(None)
        while before != (before := [(type(y), y.labels) for y in leaves(state)]):
            decisions = self._run(condition, [state]).labels
            self._paths = common(paths, decisions)
            state = _either(state, self._run(body, [state]), decisions)
        self._iterations.pop()
        self._paths = paths
        return state

    def _branch(self, x, operands):
        (choice, *given), paths, result = operands, self._paths, None
        self._paths = common(paths, choice.labels)
        for branch, operand in zip(self._module.called(x), given, strict=True):
            own = self._run(branch, [operand])
            result = own if result is None else _either(result, own, choice.labels)
        self._paths = paths
        return result


def _labels_of(sharding):
    mesh = sharding.mesh
    places = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    split = (tuple(places[name].flat) for name in axes_in(sharding.spec))
    return common((0,) * mesh.size, *split)


def _element(value, index):
    return value[index] if isinstance(value, tuple) else value


def _windows(x, operands):
    """The part that a dynamic slice or update touches on each rank, if that is known."""
    whole, is_update = x.operands[0].arrays[0].shape, x.opcode == "dynamic-update-slice"
    sizes = (x.operands[1] if is_update else x).arrays[0].shape
    ranks, starts = len(operands[0].labels), []
    for index, size, n in zip(operands[1 + is_update :], sizes, whole, strict=True):
        if size < n and not isinstance(index, Known):
            return None
        starts.append(index.array if size < n else [0] * ranks)
    return [window(own, sizes, whole) for own in zip(*starts, strict=True)]


def _either(x, y, decisions):
    """What is known of an array that is `x` or `y`, as each rank decides."""
    if x is y:
        return x
    if isinstance(x, tuple) or isinstance(y, tuple):
        count = len(x if isinstance(x, tuple) else y)
        return tuple(_either(_element(x, i), _element(y, i), decisions) for i in range(count))
    if isinstance(x, Known) and isinstance(y, Known) and np.array_equal(x.array, y.array):
        return x
    labels = common(x.labels, y.labels, decisions)
    if masks := [z.is_written for z in (x, y) if isinstance(z, Unfilled)]:
        return Unfilled(labels, np.logical_and.reduce(masks))
    return Data(labels)


def _has_no_fixed_order(x):
    """Sums of floats by atomic additions."""
    if x.opcode == "scatter":
        return x.arrays[0].dtype[0] in "bf" and "unique_indices=true" not in x.attributes
    return "Backward" in x.target or (bool(x.target) and f"{STAND_IN_SCOPE}_backward" in x.op_name)


def fp8_accumulations(hlo):
    """For each FP8 matmul: whether it reads a gradient, and whether it accumulates in full."""
    computations = Module(hlo).computations.values()
    for x in (x for c in computations for x in c.instructions if x.target.endswith("$f8")):
        reads_gradient = any(y.arrays[0].dtype == "f8e5m2" for y in x.operands[:2])
        yield reads_gradient, "HIGHEST" in x.find(r'"operand_precision":\[(.*?)\]')
