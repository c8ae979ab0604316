"""Blocks that hold others: scans, branches, loops, remat and custom derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

import jshard
from tests.generated.builder import wide
from tests.generated.layers import matrix


def _stacked(b, lengths=(0, 1, 2, 2, 3, 4)):
    length = b.pick("length", lengths)
    with b.stacking(length) as names:
        body = b.sequence()
    return length, names, body


def _scan_options(b):
    return {"reverse": b.flag("reverse"), "unroll": b.pick("unroll", [1, 1, 1, 2, True])}


def scan_over_stacks(b):
    options, use = _scan_options(b), b.pick("use", ["once"] * 3 + ["twice", "flipped", "outputs"])
    length, names, body = _stacked(b)

    def run(p, x):
        def step(x, layer):
            return body({**p, **layer}, x), x if use == "outputs" else None

        stacks = {name: p[name][::-1] if use == "flipped" else p[name] for name in names}
        for _ in range(1 + (use == "twice")):
            x, outputs = lax.scan(step, x, stacks, length, **options)
        return x if outputs is None else x + outputs.sum(0) / 4

    return run


def indexed_stacks(b):
    how = b.pick("how", ["unrolled", "fori_loop"])
    length, names, body = _stacked(b, (1, 2, 2))

    def run(p, x):
        def step(i, x):
            return body({**p, **{name: p[name][i] for name in names}}, x)

        return lax.fori_loop(0, length, step, x, unroll=how == "unrolled")

    return run


def run_layers(b):
    is_list, is_independent = b.flag("list"), b.flag("independent_rows")
    outer, b.traits = b.traits, set()
    length, names, body = _stacked(b, (1, 2, 2, 3))
    is_independent &= b.traits.isdisjoint({"coupled"})
    b.traits |= outer | {"layers"}

    def run(p, x):
        def block(layer, x):
            return body({**p, **layer}, x)

        stacks = {"index": jnp.arange(length), **{name: p[name] for name in names}}
        layers = [{name: w[i] for name, w in stacks.items()} for i in range(length)]
        if b.is_sharded:
            layers = layers if is_list else stacks
            return jshard.run_layers(block, layers, x, independent_rows=is_independent)
        for layer in layers:
            x = block(layer, x)
        return x

    return run


def scan_with_constants(b):
    options, length, body = _scan_options(b), b.pick("length", [1, 2, 3]), b.sequence()
    return lambda p, x: lax.scan(lambda x, _: (body(p, x), None), x, None, length, **options)[0]


def scan_with_carried_weight(b):
    changes = {"kept": lambda w, x: w, "decayed": lambda w, x: w / 2, "turned": lambda w, x: w.T}
    changes["learned"] = lambda w, x: w + jnp.einsum("rli,rlj->ij", x, x) / x.size
    change, options = changes[b.pick("change", list(changes))], _scan_options(b)
    w, body = matrix(b), b.sequence((0, 1))
    b.traits.add("coupled")

    def run(p, x):
        def step(carry, _):
            return (change(*carry), body(p, jnp.tanh(carry[1] @ carry[0]))), None

        return lax.scan(step, (w(p), x), None, 3, **options)[0][1]

    return run


def recurrent(b):
    """A scan along the sequence, or along the batch itself."""
    axis, options, w, u = b.pick("axis", [0, 1, 1]), _scan_options(b), matrix(b), matrix(b)
    b.traits.add("coupled")

    def run(p, x):
        def step(state, inputs):
            state = jnp.tanh(state[None] @ w(p) + inputs[None] @ u(p))[0]
            return state, state

        x = x.swapaxes(0, axis)
        return lax.scan(step, jnp.zeros_like(x[0]), x, **options)[1].swapaxes(0, axis)

    return run


def ensemble(b):
    _, names, body = _stacked(b, (2, 4))

    def run(p, x):
        members = {"index": jnp.arange(len(p[names[0]]) if names else 2)}
        members |= {name: p[name] for name in names}
        return jax.vmap(lambda member: body({**p, **member}, x))(members).mean(0)

    return run


def branches(b):
    count, offset = b.pick("count", [2, 2, 3]), b.pick("offset", [0, 1, 2])
    bodies = [b.sequence((0, 1, 1)) for _ in range(count)]

    def run(p, x):
        index = (p["ids"].sum() + offset) % count
        return lax.switch(index, bodies, p, x) if count > 2 else lax.cond(index, *bodies, p, x)

    return run


def while_loop(b):
    """It has no reverse derivative, so it gives a target."""
    body = b.sequence((1,))

    def run(p, x):
        p, start = lax.stop_gradient((p, x))
        _, y = lax.while_loop(
            lambda carry: carry[0] < 1 + p["ids"].sum() % 2,
            lambda carry: (carry[0] + 1, body(p, carry[1])),
            (0, start),
        )
        return x * jnp.cos(y)

    return run


def remat(b):
    policy = b.pick("policy", ["nothing_saveable", "dots_saveable", "everything_saveable"])
    prevent_cse, body = b.flag("prevent_cse"), b.sequence()
    saves = getattr(jax.checkpoint_policies, policy)

    def if_real(primitive, *operands, **params):  # JAX fails to save a complex array.
        is_complex = any(x.dtype == jnp.complex64 for x in operands) or primitive.name == "complex"
        is_complex |= params.get("new_dtype") == jnp.complex64
        return not is_complex and saves(primitive, *operands, **params)

    return jax.checkpoint(body, policy=if_real, prevent_cse=prevent_cse)


def jitted(b):
    return jax.jit(b.sequence())


def residual(b):
    gate, body = b.weight(), b.sequence()
    return lambda p, x: x + wide(p[gate]) * body(p, x)


def custom_vjp(b):
    """Its gradient is not its function's, so to lose the rule would show."""
    rules = {"halved": lambda g: g / 2, "shifted": lambda g: g + 2**-6}
    rules["squashed"] = lambda g: jnp.tanh(8 * g) / 8
    rule, body = rules[b.pick("rule", list(rules))], b.sequence((1,))
    b.traits.add("coupled")

    def backward(inputs, cotangent):
        gradients = jax.vjp(body, *inputs)[1](cotangent)
        return jax.tree.map(lambda g: None if g.dtype == jax.dtypes.float0 else rule(g), gradients)

    function = jax.custom_vjp(lambda p, x: body(p, x))
    function.defvjp(lambda p, x: (body(p, x), (p, x)), backward)
    return lambda p, x: function(jax.tree.map(_widened, p), x)


def _widened(x):
    return wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def custom_jvp(b):
    before = len(b.lines)
    body = b.sequence((1,))
    if any("custom_vjp" in line for line in b.lines[before:]):  # It has no forward derivative.
        return body

    def rule(primals, tangents):
        y, tangent = jax.jvp(body, primals, tangents)
        return y, tangent * jnp.cos(y)

    function = jax.custom_jvp(lambda p, x: body(p, x))
    function.defjvp(rule)
    return function


def gradient_penalty(b):
    """The program takes a gradient of its own."""
    w, is_of_weight = matrix(b), b.flag("of_weight")
    b.traits.add("coupled")

    def run(p, x):
        dx, dw = jax.grad(lambda x, w: jnp.sin(x @ w).sum(), (0, 1))(x, w(p))
        return jnp.tanh(x @ (w(p) - dw / x.size)) if is_of_weight else x + dx

    return run


NESTING = [scan_over_stacks] * 4 + [run_layers, scan_with_constants, remat, branches] * 2
NESTING += [indexed_stacks, scan_with_carried_weight, recurrent, ensemble, while_loop, jitted]
NESTING += [residual, custom_vjp, custom_jvp, gradient_penalty]
