"""Keep arrays out of the layouts that XLA partitions wrongly.

- A matmul's result may be split by the axis that it sums over. On every supported jax, XLA then
  takes the other devices to be in one order in the operands and the result (see its
  `PartitionDotGroupOnContracting`). They are not if an operand is split by `data` and the result by
  `replica` and `data`, and rows change places. So `data` never splits an operand without `replica`,
  and among three axes, those that share a dimension come in the mesh's order.
- XLA aborts, on jax 0.12.1, where a batch's axis moves to a dimension that another axis splits
  too, if neither's size divides the other's. It may also if there are more devices than elements.
- On jax 0.12.1, XLA refuses a `cond` whose branches end in constraints that differ.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jshard.ir.program import Loop, Program, Value
from jshard.ir.substitution import Substitution, inside
from jshard.passes.signature import Signature
from jshard.passes.zero.prefetch import USED
from jshard.sharding.axes import Axes

_CONSTRAINT = "sharding_constraint"


def mend_constraints(program: Program, signature: Signature) -> Program:
    """Those that the model writes, and those of the plan's rules."""
    axes, program = signature.plan.axes, program.copy()
    substitution = Substitution({_CONSTRAINT: functools.partial(_constrain, axes)})
    in_branches = Substitution({_CONSTRAINT: functools.partial(_constrain_before_barrier, axes)})
    for op in program.walk():
        if op.name == _CONSTRAINT:
            if safe := _safer(axes, op.params["sharding"], op.inputs[0].shape):
                op.params = {**op.params, "sharding": safe}
                op.run = functools.partial(_constrain_all, safe)
        elif isinstance(op.run, Loop):
            continue
        elif _constrains_in_branch(op.name, op.params):
            op.run = in_branches(op.run)
        elif _holds_unsafe(axes, op.name, op.params):
            op.run = substitution(op.run)
    return program


def hold_gathered_weights(program: Program, signature: Signature) -> Program:
    """Past a barrier, XLA would give a weight ZeRO's layout again to suit its gradient."""
    if not signature.plan.axes.can_misplace_rows:
        return program
    axes, program = signature.plan.axes, program.copy()
    _hold(program, axes, {program.inputs[i]: signature.weights[i].used for i in signature.fetched})
    return program


def _hold(program: Program, axes: Axes, layouts: dict[Value, PartitionSpec]) -> None:
    for op in program.ops:
        known = {i: layouts[x] for i, x in enumerate(op.inputs) if x in layouts}
        for x in op.outputs:
            layouts.pop(x, None)
        if isinstance(op.run, Loop):
            inner = {
                op.run.body.inputs[i]: x for i, x in known.items() if i < op.run.constant_count
            }
            _hold(op.run.body, axes, inner)
        elif USED in op.params:
            layouts[op.outputs[0]] = op.params[USED]
        elif op.name == "barrier" and known:
            layouts.update((op.outputs[i], spec) for i, spec in known.items())
            op.run = functools.partial(_held, op.run, axes, known)


def _held(run: Any, axes: Axes, specs: Mapping[int, PartitionSpec], *arrays: Any) -> list[Any]:
    return [axes.constrain(x, specs[i]) if i in specs else x for i, x in enumerate(run(*arrays))]


def _constrains_in_branch(name: str, params: Mapping[str, Any], is_in_branch: bool = False) -> bool:
    return (is_in_branch and name == _CONSTRAINT) or any(
        _constrains_in_branch(x.primitive.name, x.params, is_in_branch or name == "cond")
        for x in inside(name, params)
    )


def _holds_unsafe(axes: Axes, name: str, params: Mapping[str, Any]) -> bool:
    return any(
        _safer(axes, x.params["sharding"], getattr(x.invars[0].aval, "shape", ()))
        if x.primitive.name == _CONSTRAINT
        else _holds_unsafe(axes, x.primitive.name, x.params)
        for x in inside(name, params)
    )


def _constrain(axes: Axes, params: Mapping[str, Any], x: jax.Array) -> jax.Array:
    given = params["sharding"]
    return jax.lax.with_sharding_constraint(x, _safer(axes, given, x.shape) or given)


def _constrain_before_barrier(axes: Axes, params: Mapping[str, Any], x: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(_constrain(axes, params, x))


def _constrain_all(sharding: NamedSharding, x: jax.Array) -> list[jax.Array]:
    return [jax.lax.with_sharding_constraint(x, sharding)]


def _safer(axes: Axes, sharding: Any, shape: Sequence[int]) -> NamedSharding | None:
    """None if it is safe."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != axes.mesh.shape:
        return None
    free = PartitionSpec.UNCONSTRAINED
    given = [() if x in (None, free) else (x,) if isinstance(x, str) else x for x in sharding.spec]
    lacking = [x for x in axes.wide(axes.replicas) if all(x not in names for names in given)]
    entries = list(sharding.spec)
    order = axes.wide(axes.mesh.axis_names)
    for i, names in enumerate(given):
        ordered = tuple(x for x in order if x in names)
        if len(order) > 2 and axes.wide(names) != ordered:
            entries[i] = names = ordered
        if lacking and axes.data in axes.wide(names) and axes.can_misplace_rows:
            names = tuple(x for name in names for x in [*lacking * (name == axes.data), name])
            entries[i] = names if shape[i] % axes.size(names) == 0 else None
        sizes = itertools.combinations(sorted(axes.size([x]) for x in names), 2)
        if i and any(larger % smaller for smaller, larger in sizes):
            names = tuple(x for x in names if x not in axes.batch)
            entries[i] = names or None
        if 0 < shape[i] < axes.size(names):
            entries[i] = None
    is_safe = entries == list(sharding.spec)
    return None if is_safe else sharding.update(spec=PartitionSpec(*entries))
