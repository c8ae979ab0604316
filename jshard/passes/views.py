"""Operations that only re-read a weight. They are done again after each gather, and not kept."""

from collections.abc import Collection, Mapping

from jshard.ir.primitives import IDENTITIES, VIEWS
from jshard.ir.program import Loop, Op, Program, Value, single
from jshard.passes.layer_ranges import LAYER_RANGE
from jshard.passes.signature import Signature
from jshard.utils.partition_specs import Dims, dims_of

Views = Mapping[Value, Op]  # by their results
# A matmul's parameter: the axes that split each pair of dimensions that it contracts.
SPLIT_SUMS = "split_sums"


def follow_weights(program: Program, signature: Signature) -> Program:
    """Tell the operations that use weights of the weights' layouts."""
    program, weights = program.copy(), signature.weights
    splits = [tuple(map(w.axes.wide, dims_of(w.used, len(w.shape)))) for w in weights]
    _follow(program, dict(zip(program.inputs, splits, strict=False)))
    return program


def _follow(program: Program, splits: dict[Value, Dims]) -> None:
    for op in program.ops:
        if op.name == "sharding_constraint" and op.inputs[0] in splits:
            # A Linen box constrains its weight when it is opened, which would fight the plan.
            op.name, op.run = "alias", lambda x: [x]
        if op.name == "dot_general":
            contracted = zip(op.inputs, op.params["dimension_numbers"][0], strict=True)
            sums = {
                k: splits[x][dim]
                for x, dims in contracted
                if x in splits
                for k, dim in enumerate(dims)
                if splits[x][dim]
            }
            op.is_unreduced, op.params = bool(sums), {**op.params, SPLIT_SUMS: sums}
        elif op.name == "mul" and (own := splits.get(op.inputs[0])):  # Integers by their scales.
            if op.outputs[0].shape == op.inputs[0].shape:
                splits[op.outputs[0]] = own
        elif op.name == "concatenate" and (own := splits.get(op.inputs[0])):
            if not own[op.params["dimension"]]:  # A weight with more rows or columns beside it.
                splits[op.outputs[0]] = own
        elif op.name in ("barrier", "convert_element_type", LAYER_RANGE, *IDENTITIES) or isinstance(
            op.run, Loop
        ):
            inner = op.run.body.inputs if isinstance(op.run, Loop) else op.outputs
            for x, y in zip(op.inputs, inner, strict=True):
                if x in splits:
                    splits[y] = splits[x][len(x.shape) - len(y.shape) :]
            if isinstance(op.run, Loop):
                _follow(op.run.body, splits)


def lift_views(program: Program, weights: Collection[Value]) -> Views:
    """Take the views of `weights` out of `program`."""
    views: dict[Value, Op] = {}
    kept = []
    for op in program.ops:
        is_weight = [x in weights or x in views for x in op.inputs]
        if op.name in VIEWS and is_weight == [True]:
            views[op.outputs[0]] = op
            continue
        if op.name == "barrier" and any(is_weight):  # Remat's fence would hold them gathered.
            pairs = list(zip(op.inputs, op.outputs, is_weight, strict=True))
            for x, y, flag in pairs:
                if flag and x is not y:
                    views[y] = single("alias", [x], y, lambda x: x)
            op.inputs = [x for x, _, flag in pairs if not flag]
            op.outputs = [y for _, y, flag in pairs if not flag]
        kept.append(op)
    program.ops = kept
    return views


def origin(value: Value, views: Views) -> tuple[Value, list[Op]]:
    """The value that `value` is a view of, and the operations that lead from it."""
    steps: list[Op] = []
    while value in views:
        steps.insert(0, views[value])
        value = views[value].inputs[0]
    return value, steps
