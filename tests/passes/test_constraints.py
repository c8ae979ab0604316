"""Keys that reach an unmodified model's activations through a weight, in a plain rule table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.ir.tracing import trace
from jshard.passes.constraints import weight_uses
from jshard.sharding.scope import following
from jshard.step.objective import FlatLoss
from tests.helpers import assert_matches_plain_run, random

MESH, TX = jshard.make_mesh(replica=2, data=2, model=2), optax.sgd(0.1)
PARAMS = {
    "a": random(6, 10),
    "layers": {"up": random(2, 10, 14) / 4, "down": random(2, 14, 10) / 4},
}
X = random(8, 6)
AXIS_NAMES = ("in", "out", "in_grad", "out_grad")
ODD = P("model", None)


def features(params, x):
    @jax.checkpoint
    def block(x, layer):
        return jnp.tanh(jnp.tanh(x @ layer["up"]) @ layer["down"]), None

    return jax.lax.scan(block, x @ params["a"], params["layers"])[0]


def loss(params, x):
    return jnp.mean(features(params, x) ** 2)


def plan_with(rules=None, overrides=None, **options):
    return jshard.make_plan(PARAMS, MESH, rules, overrides, stacked="layers/*", **options)


def pinned_shapes(plan, spec=ODD):
    """The shapes that the step's jaxpr constrains to `spec`."""

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)

    step = jshard.make_train_step(loss, TX, plan)
    jaxpr = jax.make_jaxpr(step)(jshard.abstract_state(PARAMS, TX, plan), X)
    pins = (e for e in equations(jaxpr) if e.primitive.name == "sharding_constraint")
    return [
        e.outvars[0].aval.shape
        for e in pins
        if e.params["sharding"].spec == plan.axes.sharding(spec).spec
    ]


@pytest.mark.parametrize(
    ("key", "shapes"),
    [
        ("layers/*/up:in", [(8, 10)] * 2),  # Remat runs the matmul again.
        ("layers/*/up:out", [(8, 14)] * 2),
        ("**/up:in_grad", [(8, 10)]),
        ("**/up:out_grad", [(8, 14)]),
        ("a:out_grad", [(8, 10)]),
        ("a:grad", [(6, 10)]),
        ("@batch/*", [(8, 6)]),
    ],
)
def test_each_key_pins_its_own_array(key, shapes):
    assert pinned_shapes(plan_with({key: ODD})) == shapes


def test_data_includes_replica_the_first_match_wins_and_a_weights_pattern_matches_none():
    plan = plan_with({"**": P(), "**:out": ODD}, {"a:out": P("data", "model")})
    assert pinned_shapes(plan, P(("replica", "data"), "model")) == [(8, 10)]
    assert sorted(set(pinned_shapes(plan))) == [(8, 10), (8, 14)]
    assert {p.source for p in plan.placements} == {"rule **"}


def test_a_rule_that_does_not_divide_is_dropped_and_an_override_is_refused():
    table = {"a:out": P("model", "data")}
    assert pinned_shapes(plan_with(table), P("model", "replica")) == [(8, 10)]
    with pytest.raises(jshard.ShardingError, match=r"does not divide the array at a:out.*10 % 4"):
        pinned_shapes(plan_with({}, table))


def test_pins_change_no_result():
    overrides = {f"**/{name}:{role}": ODD for name in ("a", "up") for role in (*AXIS_NAMES, "grad")}
    plan = plan_with({"**/down": P(None, "model")}, overrides, microbatches=2, zero=1)
    assert_matches_plain_run(loss, PARAMS, TX, [X, X + 1], plan)


def test_apply_follows_them():
    product = jshard.apply(
        lambda params, x: x @ params["a"], plan_with({"a:out": P(None, "model")})
    )
    assert jax.jit(product)(PARAMS, X).addressable_shards[0].data.shape == (8, 5)


def test_a_head_that_takes_its_gradients_early_has_the_same_roles():
    def create():
        return jshard.models.create("llama-tiny", layers=1)

    plan = jshard.make_plan(create, MESH)
    leaves = [jax.ShapeDtypeStruct(p.shape, p.dtype) for p in plan.placements]
    batch = {"tokens": jax.ShapeDtypeStruct((4, 8), jnp.int32)}
    with following(plan):
        gradients = FlatLoss(jshard.models.loss, plan, plan.structure, plan.statics).gradients
        program = trace(gradients, leaves, batch, None, None).program(is_final=True)
    head = plan.positions["lm_head/kernel"]
    sites = [site for site in weight_uses(program, plan, plan.trained) if site.weight == head]
    widths = {(site.role, site.value.shape[-1]) for site in sites}
    assert widths == {("in", 128), ("out", 256), ("out_grad", 256), ("in_grad", 128)}


def test_an_empty_dimension_is_never_split():
    params = {"up": np.zeros((8, 0), np.float32), "gain": np.ones(8, np.float32)}
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), {"up": P(None, "model")})
    assert not any(plan.shardings["up"].spec)
