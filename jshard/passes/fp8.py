"""FP8 matmuls, as a rewrite of the traced gradient, so that they serve any model unmodified."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.primitives import BARRIERS, IDENTITIES, VIEWS, is_linear
from jshard.ir.program import Loop, Op, Program, Value, single
from jshard.passes.dead_code import drop_dead_code
from jshard.passes.fallbacks import fallback
from jshard.passes.layer_ranges import LAYER_RANGE, name_layer_ranges
from jshard.passes.magnitudes import find_largest
from jshard.passes.quantizing import BACKWARD, FORWARD, largest_of, quantize, restore
from jshard.passes.signature import Signature
from jshard.passes.views import follow_weights

_ROUNDINGS = ("convert_element_type", "reduce_precision")


def quantize_matmuls(program: Program, signature: Signature) -> Program:
    """In a train step, use FP8 for the matmuls that read a marked weight or make its gradient."""
    weights, trained = signature.weights, signature.gradients
    chosen = {x for x, weight in zip(program.inputs, weights, strict=False) if weight.fp8}
    if not chosen or not trained:
        return program
    program, cotangents = program.copy(), set(program.inputs[-signature.cotangents :])
    gradients = {x for x, i in zip(program.outputs, trained, strict=False) if weights[i].fp8}
    _spread(program, cotangents)
    _spread(program, chosen, through=VIEWS)
    largest = {}
    for x, weight in zip(program.inputs, weights, strict=False):
        if weight.largest is not None:
            largest[x] = Value(weight.largest.shape)
            program.constants[largest[x]] = weight.largest
    _follow_largest(program, largest)
    _rewrite(program, chosen, gradients, cotangents, largest)
    return program


def can_come_in_fp8(program: Program, signature: Signature) -> list[int]:
    """The marked weights that nothing but matmuls read, layer by layer."""
    program = drop_dead_code(program, signature)
    program = follow_weights(name_layer_ranges(program, signature), signature)
    chosen = {
        x: (i, weight.is_stack)
        for i, (x, weight) in enumerate(zip(program.inputs, signature.weights, strict=False))
        if weight.fp8 and not weight.is_small
    }
    return sorted({i for i, _ in chosen.values()} - _read_otherwise(program, dict(chosen)))


def _read_otherwise(program: Program, weights: dict[Value, tuple[int, bool]]) -> set[int]:
    """`weights` has each one's position, and whether it is still a stack."""
    found = set()
    for op in program.ops:
        for slot, x in enumerate(op.inputs):
            if x not in weights:
                continue
            i, is_stack = weights[x]
            is_view = op.name in VIEWS and op.name not in _ROUNDINGS
            if isinstance(loop := op.run, Loop) and slot < loop.constant_count:
                weights[loop.body.inputs[slot]] = i, is_stack
            elif isinstance(loop, Loop) and slot >= loop.first_stack and is_stack:
                weights[loop.body.inputs[slot]] = i, False
            elif op.name in BARRIERS:
                weights[op.outputs[slot]] = i, is_stack
            elif is_view and (not is_stack or op.name in (LAYER_RANGE, *IDENTITIES)):
                weights[op.outputs[0]] = i, is_stack
            elif op.name != "dot_general" or is_stack:
                found.add(i)
        if isinstance(op.run, Loop):
            found |= _read_otherwise(op.run.body, weights)
    return found | {weights[x][0] for x in program.outputs if x in weights}


def _follow_largest(program: Program, largest: dict[Value, Value]) -> None:
    """Bring each quantized weight's largest magnitude to all of its views, in loops too."""
    added: dict[int, list[Op]] = collections.defaultdict(list)
    for position, op in enumerate(program.ops):
        known = [(slot, largest[x]) for slot, x in enumerate(op.inputs) if x in largest]
        if isinstance(loop := op.run, Loop):
            constants, stacks = list[tuple[Value, Value]](), list[tuple[Value, Value]]()
            for slot, outer in known:
                inner = largest[loop.body.inputs[slot]] = Value()
                (constants if slot < loop.constant_count else stacks).append((outer, inner))
            for side, values in enumerate((op.inputs, loop.body.inputs)):
                values[:] = [*(x[side] for x in constants), *values, *(x[side] for x in stacks)]
            loop.constant_count += len(constants)
            _follow_largest(loop.body, largest)
        elif op.name == LAYER_RANGE and known:
            part = largest[op.outputs[0]] = Value(op.outputs[0].shape[:1])
            added[position].append(Op("slice", [known[0][1]], [part], op.run))
        elif op.name != "dot_general":
            largest.update((op.outputs[slot], x) for slot, x in known)
    program.insert(added)


def _spread(program: Program, marked: set[Value], through: Collection[str] | None = None) -> None:
    """Mark what is computed from marked values, by any operation or only by those in `through`."""

    def copy(sources: Sequence[Value], targets: Sequence[Value]) -> None:
        marked.update(y for x, y in zip(sources, targets, strict=False) if x in marked)

    for op in program.ops:
        if isinstance(loop := op.run, Loop):
            copy(op.inputs, loop.body.inputs)
            count = -1
            while count != len(marked):
                count = len(marked)
                _spread(loop.body, marked, through)
                copy(loop.body.outputs, loop.body.inputs[loop.constant_count : loop.first_stack])
            copy(loop.body.outputs, op.outputs)
        elif op.name in BARRIERS:
            copy(op.inputs, op.outputs)
        elif (through is None or op.name in through) and not marked.isdisjoint(op.inputs):
            marked.update(op.outputs)


def _rewrite(
    program: Program,
    weights: set[Value],
    gradients: set[Value],
    cotangents: set[Value],
    largest: Mapping[Value, Value],
) -> None:
    for op in reversed(program.ops):
        if isinstance(loop := op.run, Loop):
            pairs = zip(op.outputs, loop.body.outputs, strict=True)
            gradients.update([inner for outer, inner in pairs if outer in gradients])
            _rewrite(loop.body, weights, gradients, cotangents, largest)
        elif is_linear(op) and op.outputs[0] in gradients:
            gradients.update(op.inputs)

    def is_chosen(op: Op) -> bool:
        is_marked = not weights.isdisjoint(op.inputs) or not gradients.isdisjoint(op.outputs)
        return op.name == "dot_general" and is_marked

    # An activation is quantized once for all its matmuls, and only that copy is kept.
    copies = {x: [x, top] for x, top in largest.items()}
    added: dict[int, list[Op]] = collections.defaultdict(list)

    def quantized(x: Value, position: int) -> list[Value]:
        narrow, top, dtype = Value(x.shape), Value(), BACKWARD if x in cotangents else FORWARD
        run = functools.partial(quantize, dtype=dtype)
        added[position] += find_largest([x], [top]), single("quantize", [x, top], narrow, run)
        return [narrow, top]

    # Ahead of its gather, each device quantizes only its own part, and half the bytes travel.
    for position, gather, aliases in _gathers_for(program, is_chosen):
        assert gather.collective
        size = gather.collective.bytes / gather.inputs[0].itemsize
        gather.collective = gather.collective._replace(bytes=size)
        gather.inputs[0], top = quantized(gather.inputs[0], position)
        copies.update((x, [x, top]) for x in aliases)
    for position, op in enumerate(program.ops):
        if not is_chosen(op):
            continue
        for x in op.inputs:
            if x not in weights and x not in copies:
                copies[x] = quantized(x, position)
        op.run = functools.partial(_matmul, op.params, [x not in copies for x in op.inputs])
        tops = [copies[x][1] for x in op.inputs if x in copies]
        op.inputs = [*(copies[x][0] if x in copies else x for x in op.inputs), *tops]
    program.insert(added)


def _gathers_for(
    program: Program, is_reader: Callable[[Op], bool]
) -> Iterator[tuple[int, Op, set[Value]]]:
    """Tensor parallelism's gathers that nothing else reads, with each result's other names."""
    needed, readers = set(program.outputs), collections.defaultdict(list)
    for op in reversed(program.ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            for x in op.inputs:
                readers[x].append(op)
    for position, gather in enumerate(program.ops):
        if gather.name != "tensor_gather" or not jnp.issubdtype(
            gather.inputs[0].dtype, jnp.floating
        ):
            continue
        aliases, others = [*gather.outputs], []
        for x in aliases:
            aliases += [op.outputs[0] for op in readers[x] if op.name in IDENTITIES]
            others += [op for op in readers[x] if op.name not in IDENTITIES]
        if others and all(map(is_reader, others)) and set(aliases).isdisjoint(program.outputs):
            yield position, gather, set(aliases)


def _quantize(dtype: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    largest = largest_of(x)
    return quantize(x, largest, dtype), largest


def _matmul(params: Any, is_weight: Sequence[bool], *inputs: jax.Array) -> list[jax.Array]:
    """Takes two operands, then the largest magnitude of each that is quantized already."""
    given = iter(inputs[2:])
    operands = [
        _quantize(FORWARD, x) if flag else (x, next(given))
        for x, flag in zip(inputs, is_weight, strict=False)
    ]
    if any(jnp.iscomplexobj(x) for x, _ in operands):
        with fallback("complex"):
            left, right = (
                x if jnp.iscomplexobj(x) else restore(x, top, jnp.float32) for x, top in operands
            )
            params = {**params, "out_sharding": None}
            return [jax.lax.dot_general(left, right, **params)]
    dtype = params["preferred_element_type"] or operands[0][1].dtype
    wide = dtype if dtype == jnp.bfloat16 else jnp.float32  # float16 cannot hold the scales.
    # XLA turns this pattern into one FP8 kernel of cuBLAS, and needs no FP8 hardware to run it.
    left, right = (restore(x, top, wide) for x, top in operands)
    # By default that kernel accumulates with fewer bits, which is safe only in the forward pass.
    precision = "highest" if any(x.dtype == BACKWARD for x, _ in operands) else "default"
    return [jax.lax.dot_general(left, right, params["dimension_numbers"], precision).astype(dtype)]
