"""Carry out the keys that reach an activation through a weight, like `"**/o/kernel:out"`."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.ir.primitives import IDENTITIES
from jshard.ir.program import Op, Program, Value
from jshard.ir.weight_uses import WeightUse, find_weight_uses
from jshard.passes.signature import Signature
from jshard.sharding.plan import Plan
from jshard.sharding.rules import Rule
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.patterns import matches


def has_weight_constraints(plan: Plan) -> bool:
    return any(rule.role for rule in plan.activations)


def weight_uses(program: Program, plan: Plan, gradients: Sequence[int]) -> list[WeightUse]:
    """`program` takes the leaves first, and first gives the gradients of those in `gradients`."""
    weights = {x: i for i, x in enumerate(program.inputs[: len(plan.placements)])}
    return find_weight_uses(program, weights, dict(zip(program.outputs, gradients, strict=False)))


def rules_by_weight(plan: Plan) -> dict[tuple[int, str], list[Rule]]:
    """For a leaf's position and a role, the keys that address it, in order."""
    found = collections.defaultdict(list)
    for rule in plan.activations:
        for p in plan.placements if rule.role else ():
            if matches(rule.weight_pattern, p.path, stacked=p.stacked):
                found[plan.positions[p.tied_to or p.path], rule.role].append(rule)
    return dict(found)


def add_constraints(program: Program, signature: Signature) -> Program:
    """Add a sharding constraint for each array that the plan's keys address."""
    plan, gradients = signature.plan, signature.gradients
    if not has_weight_constraints(plan):
        return program
    program, rules = program.copy(), rules_by_weight(plan)
    chosen: dict[Op, list[tuple[WeightUse, Rule, PartitionSpec]]] = collections.defaultdict(list)
    misfits: dict[Rule, tuple[str, tuple[int, ...]]] = {}
    for use in weight_uses(program, plan, gradients):
        shape = use.value.shape
        name = f"the array at {plan.placements[use.weight].path}:{use.role}"
        # One weight may serve operations of different ranks, as a tied embedding does.
        for rule in rules.get((use.weight, use.role), ()):
            if len(rule.spec) in (0, len(shape)):
                chosen[use.op].append((use, rule, rule.fit(name, shape, plan.axes)[0]))
                break
            misfits[rule] = name, shape
    used = {rule for constraints in chosen.values() for _, rule, _ in constraints}
    for rule, (name, shape) in misfits.items():
        if rule not in used and rule.kind != "solver":
            rule.fit(name, shape, plan.axes)  # This raises, with the ranks.

    for body in dict.fromkeys(constraints[0][0].program for constraints in chosen.values()):
        _insert(body, chosen, plan)
    for output, i in enumerate(gradients):
        if (i, "grad") in rules:
            _constrain_gradient(program, output, rules[i, "grad"][0], plan, i)
    return program


def _insert(
    program: Program, chosen: dict[Op, list[tuple[WeightUse, Rule, PartitionSpec]]], plan: Plan
) -> None:
    added: dict[int, list[Op]] = collections.defaultdict(list)
    copies: dict[tuple[Value, PartitionSpec], Value] = {}  # One reshard serves all its readers.
    named: dict[Value, Any] = {}  # the layouts that the model's own constraints give
    for position, op in enumerate(program.ops):
        if op.name == "sharding_constraint":
            named[op.outputs[0]] = op.params["sharding"]
        elif op.name in IDENTITIES and op.inputs[0] in named:
            named[op.outputs[0]] = named[op.inputs[0]]
        for use, rule, spec in chosen.get(op, ()):
            old = use.value
            new = Value(old.shape, old.dtype)
            if use.is_result:
                op.outputs[use.slot] = new
                added[position + 1].insert(0, _constraint(new, old, rule, spec, plan))
                continue
            if copies.setdefault((old, spec), new) is new:
                is_change = old in named and named[old].spec != plan.axes.sharding(spec).spec
                added[position].append(_constraint(old, new, rule, spec, plan, apart=is_change))
            op.inputs[use.slot] = copies[old, spec]
    program.insert(added)


def _constrain_gradient(
    program: Program, output: int, rule: Rule, plan: Plan, position: int
) -> None:
    p = plan.placements[position]
    layer = rule.fit(f"the gradient of {p.path}", p.shape[p.stacked :], plan.axes)[0]
    spec = spec_of([*[()] * p.stacked, *dims_of(layer)])
    # ZeRO's own sum starts in the used layout and ends in the stored one, and is hidden.
    if plan.axes.sharding(spec) not in map(plan.axes.sharding, (p.used, p.stored)):
        old = program.outputs[output]
        program.outputs[output] = Value(old.shape, old.dtype)
        program.ops.append(_constraint(old, program.outputs[output], rule, spec, plan))
        program.ops[-1].name = "gradient_constraint"  # ZeRO drops a plain constraint on a gradient.


def _constraint(
    source: Value,
    target: Value,
    rule: Rule,
    spec: PartitionSpec,
    plan: Plan,
    *,
    apart: bool = False,
) -> Op:
    """Given two constraints in a row, Shardy gives the array's later readers the second.

    If a scan saves the array, its whole stack is resharded in every iteration, unless `apart`.
    """

    def constrain(x: jax.Array) -> list[jax.Array]:
        return [plan.axes.constrain(jax.lax.optimization_barrier(x) if apart else x, spec)]

    params = {"sharding": plan.axes.sharding(spec), "rule": rule}
    return Op("sharding_constraint", [source], [target], constrain, params)
