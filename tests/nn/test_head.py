import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.nn import cross_entropy
from tests.helpers import assert_close, assert_matches_plain_run, plain_run, random, sharded_run

VOCABULARY = 29


def case(length, is_table, reduction="sum"):
    targets = np.random.default_rng(0).integers(0, VOCABULARY, (3, length))
    head, cotangents = random(8, 32), random(3, length, seed=1)

    def chunked(x, head, weights):
        options = {"vocabulary": VOCABULARY, "tied": is_table, "reduction": reduction}
        losses = cross_entropy(x, head, targets, weights, **options)
        return (losses * cotangents).sum() if reduction == "none" else losses

    def whole(x, head, weights):
        logits = (x @ (head.T if is_table else head))[..., :VOCABULARY]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights
        total = (losses * cotangents).sum() if reduction == "none" else losses.sum()
        return total / weights.sum() if reduction == "mean" else total

    return chunked, whole, (random(3, length, 8), head.T if is_table else head, random(3, length))


@pytest.mark.parametrize(
    ("length", "is_table", "reduction"),
    [
        (1, False, "sum"),
        (8, True, "sum"),
        (11, False, "sum"),
        (8, False, "mean"),
        (11, True, "none"),
    ],
)
def test_value_and_gradients_are_those_of_the_whole_logits(length, is_table, reduction):
    *losses, args = case(length, is_table, reduction)
    found, expected = (
        jax.jit(lambda *args, f=f: (f(*args), jax.value_and_grad(f, (0, 1, 2))(*args)))(*args)
        for f in losses
    )
    assert_close(found, expected, atol=2e-5)


def test_forward_mode_and_second_derivatives():
    *losses, args = case(8, False)
    found, expected = (
        jax.jit(lambda args, f=f: jax.jvp(jax.value_and_grad(f, (0, 1)), args, args))(args)
        for f in losses
    )
    assert_close(found, expected, atol=1e-4)


@pytest.mark.parametrize(("trained", "matmuls"), [((0, 1), 3), (0, 2)], ids=["trained", "frozen"])
def test_the_logits_are_made_once_and_never_whole(trained, matmuls):
    chunked, _, args = case(8, False)
    text = str(jax.make_jaxpr(jax.value_and_grad(chunked, trained))(*args))
    assert text.count("dot_general") == matmuls
    assert "[3,2,32]" in text
    assert "3,8,32]" not in text
    assert "4,3,2,32]" not in text


def test_logits_far_from_zero_stay_finite():
    x, head = jnp.ones((1, 4, 1)), jnp.array([[-500.0, -300.0, 0.0]])
    targets, weights = np.array([[0, 1, 1, 1]]), jnp.ones((1, 4))
    total, by_head = jax.value_and_grad(
        lambda head: cross_entropy(x, head, targets, weights, vocabulary=2, reduction="sum")
    )(head)
    assert total == 200
    np.testing.assert_allclose(by_head, [[-1, 1, 0]])


def test_only_a_weight_of_zero_excuses_a_target_outside_the_vocabulary():
    loss = jax.jit(lambda w: cross_entropy(np.zeros((2, 3)), random(3, 5), np.array([-100, 4]), w))
    assert loss(np.array([False, True])) == pytest.approx(np.log(5))
    assert loss(np.array([False, False])) == 0
    assert np.isnan(loss(np.array([True, True])))


@pytest.mark.parametrize("form", ["each", "vmap"])
def test_a_split_head_trains_as_on_one_device(form):
    def loss_fn(params, batch):
        x, head = jnp.tanh(batch["x"] @ params["w"]), params["head"]
        if form == "vmap":
            return jax.vmap(cross_entropy, (0, None, 0))(x, head, batch["y"]).mean()
        return (cross_entropy(x, head, batch["y"], reduction="none") * jnp.arange(8) / 8).mean()

    params = {"w": random(8, 8), "head": random(8, 32)}
    batch = {"x": random(4, 8, 8), "y": np.arange(32).reshape(4, 8)}
    plan = jshard.make_plan(
        params, jshard.make_mesh(data=2, model=4), {"head": jax.P(None, "model")}
    )
    assert_matches_plain_run(loss_fn, params, optax.sgd(0.5), [batch] * 2, plan)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(3)}, "x must be"),
        ({"head": np.ones((5, 3))}, "tied=True"),
        ({"targets": np.zeros((2, 3), int)}, r"must have the shape \(2, 4\)"),
        ({"weights": np.ones(4)}, r"weights \(4,\)"),
        ({"targets": np.zeros((2, 4))}, "integers"),
        ({"vocabulary": 6}, "more than the head's 5"),
        ({"reduction": "max"}, "not one of"),
    ],
)
def test_mistakes_are_named(changes, message):
    given = {"x": np.ones((2, 4, 3)), "head": np.ones((3, 5)), "targets": np.zeros((2, 4), int)}
    with pytest.raises(jshard.ShardingError, match=message):
        cross_entropy(**given | changes)


@pytest.mark.parametrize(("reduction", "is_manual"), [("mean", False), ("none", True)])
def test_a_soft_cap_and_a_z_loss(reduction, is_manual):
    params, weights = {"x": random(4, 12, 8), "head": random(8, 16)}, np.abs(random(4, 12))
    targets = np.random.default_rng(0).integers(0, 13, (4, 12))

    def ours(p):
        options = {"reduction": reduction, "vocabulary": 13, "soft_cap": 2.0, "z_loss": 0.3}
        losses = jshard.nn.cross_entropy(p["x"], p["head"], targets, weights, **options)
        return losses if reduction == "mean" else losses.sum() / weights.sum()

    def defined(p):
        logits = 2 * jnp.tanh(p["x"] @ p["head"][:, :13] / 2)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return jnp.average(losses + 0.3 * jax.nn.logsumexp(logits, -1) ** 2, weights=weights)

    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), {"head": P(None, "model")})
    call = jshard.apply(jshard.manual.by_hand(ours) if is_manual else ours, plan)
    assert_close(*(jax.jit(jax.value_and_grad(x))(params) for x in (call, defined)))


@pytest.mark.parametrize(
    ("sizes", "reduction"), [({"data": 4, "model": 2}, "sum"), ({"data": 2, "context": 4}, "none")]
)
def test_a_sparse_head_gives_the_same_and_skips_what_has_no_targets(sizes, reduction):
    params = {"x": random(8, 48, 16), "head": random(16, 64)}
    rng = np.random.default_rng(0)
    batch = {"y": rng.integers(0, 64, (8, 48)), "w": (rng.random((8, 48)) < 0.15) * random(8, 48)}
    rules = {"head": jax.P(None, "model"), "@residual": jax.P("data", "model", None)}
    plan = jshard.make_plan(params, jshard.make_mesh(**sizes), rules)

    def loss(params, batch, sparse=True):
        given = params["x"], params["head"], batch["y"], batch["w"]
        found = jshard.nn.cross_entropy(*given, reduction=reduction, sparse=sparse)
        return (found * (np.arange(48) / 48 if found.ndim else 1)).sum()

    tx = optax.sgd(0.1)
    losses, state = sharded_run(loss, params, tx, [batch] * 2, plan)
    assert_close((losses, state.params), plain_run(loss, params, tx, [batch] * 2), 2e-4)

    # The last position is no target, and sorts last. Its NaN shows whether the head read it.
    batch["w"][:, -1], params["x"][-1, -1] = 0, np.nan
    for sparse in True, False:
        run = jax.jit(jshard.apply(functools.partial(loss, sparse=sparse), plan))
        assert np.isfinite(run(params, batch)) == sparse


def test_a_sparse_head_has_second_derivatives():
    params, targets, weights = {"x": random(2, 8, 4)}, np.ones((2, 8), int), np.eye(2, 8)
    plan = jshard.make_plan(params, jshard.make_mesh(devices=jax.devices()[:1]))

    def penalty(sparse, params, _):
        def loss(x):
            return jshard.nn.cross_entropy(x, random(4, 6), targets, weights, sparse=sparse)

        return jnp.square(jax.grad(loss)(params["x"])).sum()

    given = params, optax.sgd(1.0), [np.ones(2)], plan
    assert_close(*(sharded_run(functools.partial(penalty, x), *given) for x in (True, False)))


def test_a_pipelines_sparse_head_runs_as_long_as_any_stage_has_targets():
    params = {"layers": random(2, 16, 16) / 4, "head": random(16, 64)}
    rng, shares = np.random.default_rng(0), np.repeat([0.02, 0.4, 0.4, 0.02], 2)[:, None]
    batch = {"x": random(8, 48, 16), "y": rng.integers(0, 64, (8, 48))}
    batch |= {"w": rng.random((8, 48)) < shares, "fault": np.zeros((8, 48, 1), np.float32)}
    batch["w"][:, -1] = False
    mesh, rules = jshard.make_mesh(stage=2, data=2, model=2), {"head": P(None, "model")}
    plan = jshard.make_plan(params, mesh, rules, microbatches=4, stacked="layers")

    def loss(params, batch):
        x = jshard.run_layers(lambda w, x: x + jnp.tanh(x @ w), params["layers"], batch["x"])
        given = x + batch["fault"], params["head"], batch["y"], batch["w"]
        return jshard.Mean(cross_entropy(*given, reduction="sum", sparse=True), batch["w"].sum())

    expected = plain_run(lambda *given: loss(*given).value, params, optax.sgd(0.1), [batch] * 2)
    batch["fault"][:, -1] = np.nan  # It sorts last, so the head never reads it.
    losses, state = sharded_run(loss, params, optax.sgd(0.1), [batch] * 2, plan)
    assert_close((losses, state.params), expected)
