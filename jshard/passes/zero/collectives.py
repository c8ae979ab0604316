"""The passes that add ZeRO's collectives: every gradient's sum, and every weight's gathers."""

from jshard.ir.batch_dims import find_batch_dims
from jshard.ir.program import Program
from jshard.passes.scheduling.work import Prices
from jshard.passes.signature import Signature
from jshard.passes.stacks import allocate_stacks
from jshard.passes.zero.gathers import place_gathers
from jshard.passes.zero.reductions import place_reductions
from jshard.passes.zero.zeros import delay_zeros


def gather_weights(program: Program, signature: Signature) -> Program:
    program, plan, weights = program.copy(), signature.plan, signature.weights
    handed_back: dict[int, int] = {}
    if signature.gradients:
        # NNX's transforms hand frozen weights back as they came, which must not gather them.
        leaves = zip(program.inputs, plan.placements, strict=False)
        frozen = {x: i for i, (x, p) in enumerate(leaves) if not p.trainable}
        handed_back = {k: frozen[x] for k, x in enumerate(program.outputs) if x in frozen}
        program.outputs = [x for x in program.outputs if x not in frozen]
    program.outputs += [program.inputs[i] for i in signature.returned]
    stored = {i: weight for i, weight in enumerate(weights) if i not in signature.fetched}
    place_gathers(program, stored, Prices.of(plan.axes) if plan.overlap else None)
    for position, i in handed_back.items():
        program.outputs.insert(position, program.inputs[i])
    return program


def sum_gradients(program: Program, signature: Signature) -> Program:
    if not signature.gradients:
        return program
    program, plan, weights = program.copy(), signature.plan, signature.weights
    batch = program.inputs[len(weights) :][: signature.batch_arrays]
    batch += program.inputs[len(program.inputs) - signature.cotangents :]
    dims = find_batch_dims(program, batch, plan.axes.sequence, plan.axes.sequence_shards)
    gradients = dict(enumerate(weights[i] for i in signature.gradients))
    once_a_step = plan.microbatches > 1 and plan.zero < 2
    late = {i for i, weight in gradients.items() if once_a_step or weight.is_small}
    partial = place_reductions(program, gradients, dims, late)
    program.partial_outputs = frozenset(partial)
    delay_zeros(program)
    allocate_stacks(program, dims, plan.axes)
    return program
