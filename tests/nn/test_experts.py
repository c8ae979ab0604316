import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
import jshard.nn
from tests.helpers import assert_close, plain_run, random, sharded_run, share

RULES = {
    "**/gate": P("expert", None, "model"),
    "**/up": P("expert", None, "model"),
    "**/down": P("expert", "model", None),
}


def mixture(experts=8, width=8, wide=16, seed=0):
    shapes = {
        "router": (width, experts),
        "gate": (experts, width, wide),
        "up": (experts, width, wide),
        "down": (experts, wide, width),
    }
    return {
        name: random(*shape, seed=4 * seed + i, scale=0.3)
        for i, (name, shape) in enumerate(shapes.items())
    }


def every_expert(x, router, gate, up, down, top_k, normalize=True, kept=lambda chosen: chosen):
    """The definition: all the experts on all the tokens, and the balancing loss and z-loss."""
    probabilities = jax.nn.softmax(x @ router)
    chosen = jax.nn.one_hot(jax.lax.top_k(x @ router, top_k)[1], len(gate)).sum(-2)
    weights = probabilities * chosen
    weights /= weights.sum(-1, keepdims=True) if normalize else 1
    widen = functools.partial(jnp.einsum, "...d,edf->...ef", x)
    hidden = jax.nn.silu(widen(gate)) * widen(up)
    y = jnp.einsum("...ef,efd,...e->...d", hidden, down, weights * kept(chosen))
    shares, means = (a.reshape(-1, len(gate)).mean(0) for a in (chosen, probabilities))
    return y, len(gate) * shares @ means + jnp.mean(jax.nn.logsumexp(x @ router, -1) ** 2)


def routed(x, *weights, **options):
    y, routing = jshard.nn.experts(x, *weights, **options)
    return y, routing.balancing_loss() + routing.z_loss()


def loss_with(operation, top_k=2, **options):
    def block(layer, carry):
        x, extra = carry
        weights = (layer[name] for name in ("router", "gate", "up", "down"))
        y, more = operation(x, *weights, top_k=top_k, **options)
        return x + y, extra + more

    def loss(params, batch):
        x, extra = jshard.run_layers(block, params["layers"], (batch["x"], 0.0))
        return jnp.mean((x - batch["y"]) ** 2) + 0.01 * extra

    return loss


def batches(rows, seq):
    """With even routing, with all tokens alike, and with half of the examples alike."""
    x, y = random(rows, seq, 8), random(rows, seq, 8, seed=1)
    alike = x[0, 0] + 0.01 * x
    return [{"x": each, "y": y} for each in (x, alike, np.concatenate([x[::2], alike[1::2]]))]


def assert_trains_as_defined(sizes, rows, seq, params=None, options=None, **settings):
    params, tx, options = params or {"layers": [mixture()]}, optax.sgd(0.3), options or {}
    mesh = jshard.make_mesh(**sizes, devices=jax.devices()[: np.prod([*sizes.values()])])
    plan = jshard.make_plan(params, mesh, RULES, **settings)
    losses, state = sharded_run(loss_with(routed, **options), params, tx, batches(rows, seq), plan)
    expected, weights = plain_run(
        loss_with(every_expert, **options), params, tx, batches(rows, seq)
    )
    np.testing.assert_allclose(losses, expected, atol=1e-5, rtol=0)
    assert_close(state.params, weights)
    return state.params


def test_experts_split_over_all_devices_train_as_defined_under_any_routing():
    params = assert_trains_as_defined({"expert": 8}, 8, 128)  # That is enough rows for four chunks.
    assert share(params["layers"][0]["gate"]) == 8


def test_experts_compose_with_zero_tensor_parallelism_and_scan():
    stack = {"layers": jax.tree.map(lambda *xs: np.stack(xs), mixture(), mixture(seed=1))}
    sizes = {"data": 2, "expert": 2, "model": 2}
    params = assert_trains_as_defined(sizes, 4, 32, stack, stacked="layers/**", remat="full")
    assert share(params["layers"]["down"]) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "rows", "seq", "wide", "options", "settings"),
    [
        ({"data": 1}, 2, 32, 16, {"top_k": 1, "normalize": False}, {}),
        ({"data": 4, "model": 2}, 4, 7, 16, {"top_k": 3}, {}),  # The sequence does not divide.
        ({"replica": 2, "expert": 2, "model": 2}, 4, 16, 5, {}, {"zero": 1}),  # Nor the width.
        ({"data": 2, "expert": 4}, 8, 2, 16, {}, {"zero": 0}),  # Fewer choices than experts.
    ],
)
def test_awkward_shapes_train_as_defined(sizes, rows, seq, wide, options, settings):
    params = {"layers": [mixture(wide=wide)]}
    assert_trains_as_defined(sizes, rows, seq, params, options, **settings)


@pytest.mark.parametrize("is_gated", [True, False])
def test_a_callers_routing_with_biases_lora_and_a_shared_expert(is_gated):
    """Most tokens want expert 0, some name it twice, and some name none."""
    rng, plain = np.random.default_rng(0), mixture(4)
    indices = rng.choice([0, 0, 0, 1, 3, -1, 4], (4, 16, 3))

    def stack(kernel):
        experts, inputs, outputs = kernel.shape
        lora = random(experts, inputs, 2, scale=0.3), random(experts, 2, outputs, scale=0.3)
        return jshard.nn.ExpertMatrix(kernel, kernel[:, 0], lora)

    names = ["gate", "up", "down"][not is_gated :]
    params = {name: stack(plain[name]) for name in names}
    params |= {"shared": [plain[name][0] for name in names], "x": random(4, 16, 8)}
    params["weights"] = random(4, 16, 3, scale=0.3)

    def hidden(*wide):
        return jnp.tanh(wide[0]) * (wide[1] + 1) if is_gated else jax.nn.relu(wide[0]) ** 2

    def ours(p):
        options = {"gating" if is_gated else "activation": hidden}
        options["shared"] = p["shared"] if is_gated else [None, *p["shared"]]
        return jshard.nn.routed_experts(
            p["x"], indices, p["weights"], p.get("gate"), p["up"], p["down"], **options
        )

    def defined(p):
        def each(x, m):
            return jnp.einsum("bsed,edf->bsef", x, m.kernel + m.lora[0] @ m.lora[1]) + m.bias

        every = each(hidden(*(each(p["x"][:, :, None], p[x]) for x in names[:-1])), p["down"])
        y = jnp.einsum("bsed,bske,bsk->bsd", every, jax.nn.one_hot(indices, 4), p["weights"])
        return y + hidden(*(p["x"] @ m for m in p["shared"][:-1])) @ p["shared"][-1]

    def with_gradients(call):
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(call(p)).mean()))(params)

    plan = jshard.make_plan(params, jshard.make_mesh(data=2, expert=2, model=2), zero=0)
    assert_close(with_gradients(jshard.apply(ours, plan)), with_gradients(defined), atol=2e-6)


def test_a_sigmoid_router_chooses_by_bias_within_its_best_groups():
    scores = np.float32([[0.9, 0.1, 0.6, 0.5, 0.2, 0.2]])
    logits, options = np.log(scores / (1 - scores)), {"top_k": 2, "score": "sigmoid", "groups": 3}
    indices, weights, _ = jshard.nn.route(logits, **options)
    assert_close((indices, weights), (np.array([[2, 3]]), scores[:, 2:4] / 1.1))
    indices, weights, _ = jshard.nn.route(
        logits, bias=np.float32([0, 0, 0, 0, 0, 0.8]), normalize=False, **options
    )
    assert_close((indices, weights), (np.array([[5, 4]]), scores[:, 4:]))


def test_arithmetic_follows_the_experts_used():
    def flops(experts):
        call = jax.jit(lambda x, w: jshard.nn.experts(x, **w, top_k=2)[0])
        shapes = jax.eval_shape(lambda: (jnp.zeros((4096, 256)), mixture(experts, 256, 256)))
        return call.lower(*shapes).cost_analysis()["flops"]  # This counts one round of overflow.

    assert 1 < flops(32) / (4096 * 2 * 3 * 2 * 256 * 256) < 1.3


def test_a_capacity_drops_the_later_tokens_of_each_example_on_any_mesh():
    weights, x = mixture(), batches(4, 16)[2]["x"]
    expected = every_expert(x, **weights, top_k=2, kept=lambda c: c.cumsum(1) <= 6)[0]
    assert not np.any(expected[-1, 6:])
    plan = jshard.make_plan(weights, jshard.make_mesh(expert=4, model=2), RULES)

    def call(weights, x):
        return jshard.nn.experts(x, **weights, top_k=2, capacity=1.5)[0]

    for run in (call, jshard.apply(call, plan)):
        np.testing.assert_allclose(jax.jit(run)(weights, x), expected, atol=1e-5)


def test_padding_goes_to_no_expert_and_the_router_is_float32():
    weights, x = jax.tree.map(jnp.bfloat16, (mixture(), random(12, 8)))
    call = jax.jit(lambda x: jshard.nn.experts(x, **weights, top_k=2, mask=np.arange(12) < 9))
    y, routing = call(x)
    wide, losses = every_expert(**jax.tree.map(np.float32, {"x": x[:9], **weights}), top_k=2)
    assert y.dtype == jnp.bfloat16
    assert not y[9:].any()
    assert routing.choices.sum() == 18
    np.testing.assert_allclose(np.float32(y[:9]), wide, atol=0.02)
    np.testing.assert_allclose(routing.balancing_loss() + routing.z_loss(), losses, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 7}, "top_k=7 is more than the 6 experts"),
        ({"down": np.zeros((6, 8, 16), "float32")}, r"down must be \[experts, expert_width"),
        ({"capacity": 0}, "capacity=0 must be a positive number"),
        ({}, "expert=4 does not divide the 6 experts"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    plan = jshard.make_plan(mixture(6), jshard.make_mesh(data=2, expert=4))
    call = jshard.apply(lambda w, x: jshard.nn.experts(x, **{**w, "top_k": 2, **changes}), plan)
    with pytest.raises(jshard.ShardingError, match=message):
        jax.eval_shape(call, mixture(6), random(8, 4, 8))
