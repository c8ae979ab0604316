"""Put a new operation in a program, and clear away what that leaves unused."""

from jshard.ir.program import Checkpoint, Loop, Op, Program, Value


def assign(program: Program, new: Op) -> None:
    """`new` makes its outputs from now on. It may read values of the bodies round this one."""
    outputs, position = set(new.outputs), len(program.ops)
    for i, op in enumerate(program.ops):
        if not outputs.isdisjoint(op.outputs):
            op.outputs = [Value(x.shape, x.dtype) if x in outputs else x for x in op.outputs]
            position = i + 1
    program.ops.insert(position, new)


def tidy(program: Program) -> list[Value]:
    """Order the operations, and drop the dead ones. It returns what is read from outside."""
    needed, kept = dict.fromkeys(program.outputs), []
    for op in reversed(_ordered(program.ops)):
        if op.has_effects or any(x in needed for x in op.outputs):
            if isinstance(op.run, Loop | Checkpoint):
                _tidy_body(op, op.run, needed)
            kept.append(op)
            needed.update(dict.fromkeys(op.inputs))
    program.ops = kept[::-1]
    made = {*program.inputs, *program.constants, *(x for op in kept for x in op.outputs)}
    return [x for x in needed if x not in made]


def _tidy_body(op: Op, run: Loop | Checkpoint, needed: dict[Value, None]) -> None:
    body, carries = run.body, run.carry_count if isinstance(run, Loop) else 0
    kept = [i for i, x in enumerate(op.outputs) if i < carries or x in needed]
    op.outputs, body.outputs = ([xs[i] for i in kept] for xs in (op.outputs, body.outputs))
    outside = tidy(body)
    read = {*body.outputs, *(x for inner in body.ops for x in inner.inputs)}
    count = run.constant_count if isinstance(run, Loop) else len(op.inputs)
    kept = [i for i, x in enumerate(body.inputs) if i >= count or x in read]
    op.inputs, body.inputs = ([*outside, *(xs[i] for i in kept)] for xs in (op.inputs, body.inputs))
    if isinstance(run, Loop):
        run.constant_count = len(outside) + sum(i < count for i in kept)


def _ordered(ops: list[Op]) -> list[Op]:
    """As they are, but that each comes after those that it reads."""
    producers = {x: op for op in ops for x in op.outputs}
    placed: dict[Op, None] = {}
    waiting = ops[::-1]
    while waiting:
        missing = (producers[x] for x in waiting[-1].inputs if x in producers)
        if first := [op for op in missing if op not in placed]:
            waiting += first[::-1]
        else:
            placed.setdefault(waiting.pop())
    return list(placed)
