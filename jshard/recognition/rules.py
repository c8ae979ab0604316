"""A plan's rules for activations describe the model as it is written, and they come first."""

import jax

from jshard.ir.program import Op
from jshard.recognition.graph import Graph, converted
from jshard.recognition.notes import NearMiss
from jshard.sharding.layout import ModelLayout
from jshard.utils.errors import ShardingError
from jshard.utils.patterns import matches


def check_rules(graph: Graph, plan: ModelLayout, matmul: Op, new: Op) -> None:
    """Refuse a replacement whose arrays they would not fit."""
    rules = [rule for rule in plan.activations if rule.kind != "solver"]
    # The operations of `jshard.nn` keep a batch and a sequence apart, which this matmul had joined.
    flat = [x for x in rules if x.role not in ("", "grad") and len(x.spec) == 2]
    for x in new.inputs if flat and len(matmul.outputs[0].shape) == 2 else ():
        p = graph.weights.get(graph.view(x, converted).source)
        if p and any(matches(rule.weight_pattern, p.path, stacked=p.stacked) for rule in flat):
            raise NearMiss("rule")
    if any(not rule.role and not rule.is_input for rule in rules):
        try:
            jax.eval_shape(lambda *arrays: new.run(*arrays), *(x.abstract for x in new.inputs))
        except ShardingError:  # The model has "@heads" or "@logits" for an array of another shape.
            raise NearMiss("rule") from None
