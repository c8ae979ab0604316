"""Models that already say how they are sharded: by Flax's annotations, or on Explicit axes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_close, plain_run, random, regression_batches, sharded_run, share

SGD = optax.sgd(0.1)
KEY = jax.random.key(0)


def assert_trains_as(reference, loss_fn, params, plan, plain_params=None):
    losses, state = sharded_run(loss_fn, params, SGD, regression_batches(), plan)
    start = params if plain_params is None else plain_params
    expected_losses, expected = plain_run(reference, start, SGD, regression_batches())
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5)
    assert_close(state.params, expected)
    return state


def squared_error(y, batch):
    return jnp.mean((y - batch["y"]) ** 2)


class Heads(linen.Module):
    annotate: object

    @linen.compact
    def __call__(self, x, _=None):
        init = linen.initializers.lecun_normal()
        x = linen.DenseGeneral((4, 8), kernel_init=self.annotate(init, ("data", "model", None)))(x)
        out = linen.DenseGeneral(
            32, (-2, -1), kernel_init=self.annotate(init, ("model", None, "data"))
        )
        return out(jnp.tanh(x)), None


def scanned(annotate):
    names = {linen.PARTITION_NAME: None}
    return linen.scan(
        Heads, {"params": 0}, split_rngs={"params": True}, length=2, metadata_params=names
    )(annotate)


@pytest.mark.parametrize("wrap", [Heads, linen.remat(Heads), scanned])
@pytest.mark.parametrize("annotate", [linen.with_partitioning, linen.with_logical_partitioning])
def test_a_dense_general_is_annotated_by_its_final_shape(wrap, annotate):
    model, mesh = wrap(annotate), jshard.make_mesh(data=4, model=2)

    def build():
        return model.init(KEY, jnp.ones((1, 32)), None)

    def loss_fn(params, batch):
        return squared_error(model.apply(params, batch["x"], None)[0], batch)

    with jax.set_mesh(mesh):
        plan = jshard.make_plan(build, mesh, zero=3)
    state = assert_trains_as(loss_fn, loss_fn, build, plan, jax.jit(build)())
    assert share(state.params["params"]["DenseGeneral_0"]["kernel"].value) == 8


def explicit_mesh():
    return jax.make_mesh((4, 2), ("fsdp", "tp"), axis_types=(AxisType.Explicit,) * 2)


def weights():
    return {"up": random(32, 64, scale=0.2), "down": random(64, 32, scale=0.2)}


def plain(params, batch):
    return squared_error(jnp.tanh(batch["x"] @ params["up"]) @ params["down"], batch)


def with_out_sharding(params, x):
    hidden = jnp.einsum("bd,df->bf", x, params["up"], out_sharding=P("fsdp", "tp"))
    return jnp.einsum("bf,fd->bd", jnp.tanh(hidden), params["down"], out_sharding=P("fsdp", None))


def with_reshard(params, x):
    hidden = jnp.tanh(x @ jax.reshard(params["up"], P(None, "tp")))
    return jax.reshard(hidden, P("fsdp", None)) @ jax.reshard(params["down"], P())


def with_shard_map(params, x):
    specs = P("fsdp", None), P(None, "tp"), P("tp", None)

    @jax.shard_map(in_specs=specs, out_specs=P("fsdp", None))
    def block(x, up, down):
        return jax.lax.psum(jnp.tanh(x @ up) @ down, "tp")

    return block(x, params["up"], params["down"])


def with_both(params, x):
    return with_shard_map(params, jax.reshard(x, P("fsdp", None)))


def in_control_flow(params, x):
    def once(y, _):
        branch = jax.checkpoint(lambda x: with_out_sharding(params, x))
        return y + jax.lax.cond(x.sum() < 1e9, branch, lambda x: x, x) / 2, None

    return jax.lax.scan(once, jnp.zeros_like(x), length=2)[0]


@pytest.mark.parametrize(("zero", "microbatches", "is_current"), [(3, 1, True), (1, 2, False)])
@pytest.mark.parametrize(
    "model", [with_out_sharding, with_reshard, with_shard_map, with_both, in_control_flow]
)
def test_a_model_for_explicit_axes_equals_one_device(model, zero, microbatches, is_current):
    mesh, rules = explicit_mesh(), {"up": P(None, "tp"), "down": P("tp", None)}

    def loss_fn(params, batch):
        return squared_error(model(params, batch["x"]), batch)

    with jax.set_mesh(mesh) if is_current else contextlib.nullcontext():
        plan = jshard.make_plan(
            weights(), mesh, rules, data_axis="fsdp", zero=zero, microbatches=microbatches
        )
        losses, state = sharded_run(loss_fn, weights(), SGD, regression_batches(), plan)
    expected_losses, expected = plain_run(plain, weights(), SGD, regression_batches())
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5)
    assert_close(state.params, expected)
    assert share(state.params["up"]) == 8


class ExplicitNet(nnx.Module):
    def __init__(self, up=None, down=None):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(32, 64, kernel_metadata={"out_sharding": up}, rngs=rngs)
        self.down = nnx.Linear(64, 32, kernel_metadata={"out_sharding": down}, rngs=rngs)
        self.layouts = (P("fsdp", "tp"), P("fsdp", None)) if up else (None, None)

    def __call__(self, x):
        hidden = jnp.tanh(self.up(x, out_sharding=self.layouts[0]))
        return self.down(hidden, out_sharding=self.layouts[1])


@pytest.mark.parametrize("is_built", [False, True])
def test_an_nnx_model_needs_no_rules_beside_its_own_layouts(is_built):
    def build():
        return ExplicitNet(P("fsdp", "tp"), P("tp", "fsdp"))

    def loss_fn(model, batch):
        return squared_error(model(batch["x"]), batch)

    with jax.set_mesh(explicit_mesh()):
        given = build() if is_built else build
    plan = jshard.make_plan(given, explicit_mesh(), data_axis="fsdp", zero=3)
    state = assert_trains_as(loss_fn, loss_fn, given, plan, ExplicitNet())
    assert state.params.up.kernel.sharding.spec == P("fsdp", "tp")

    [batch] = regression_batches(1)
    loss = jax.jit(jshard.apply(loss_fn, plan))(state.params, jshard.shard_batch(batch, plan))
    trained = jax.tree.unflatten(
        jax.tree.structure(ExplicitNet()), map(np.asarray, jax.tree.leaves(state.params))
    )
    np.testing.assert_allclose(loss, loss_fn(trained, batch), atol=1e-5)


def test_arrays_on_explicit_axes_give_their_layouts_to_the_plan_and_the_solver_traces_them():
    mesh, specs = explicit_mesh(), {"up": P(None, "tp"), "down": P("tp", None)}
    params = {x: jax.device_put(w, NamedSharding(mesh, specs[x])) for x, w in weights().items()}

    def loss_fn(params, batch):
        return squared_error(with_out_sharding(params, batch["x"]), batch)

    plan = jshard.make_plan(params, mesh, data_axis="fsdp", zero=0)
    assert {p.path: p.used for p in plan.placements} == specs
    solved = jshard.solve(loss_fn, params, regression_batches()[0], mesh, data_axis="fsdp")
    assert_trains_as(plain, loss_fn, params, solved, weights())


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        (lambda params, x: jax.reshard(x, P("rows")), "data_axis= and model_axis="),
        (lambda params, x: x * jax.lax.axis_index("batch"), "inside jax.shard_map"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_line_and_a_fix(model, fix):
    plan = jshard.make_plan(weights(), explicit_mesh(), data_axis="fsdp")
    with pytest.raises(jshard.ShardingError, match=rf"(?s)test_own_sharding.py:\d+.*{fix}"):
        sharded_run(lambda p, b: model(p, b["x"]).sum(), weights(), SGD, regression_batches(), plan)


def test_code_for_pmap_runs_as_its_only_replica_and_says_so():
    def net(axis_name):
        return linen.Sequential([linen.Dense(32), linen.BatchNorm(False, axis_name=axis_name)])

    def loss_of(model):
        return lambda p, b: squared_error(model.apply(p, b["x"], mutable=True)[0], b)

    params = {"params": net(None).init(KEY, jnp.ones((2, 32)))["params"]}
    plan = jshard.make_plan(params, jshard.make_mesh(data=8), zero=3)
    with pytest.warns(jshard.ShardingWarning, match="'batch' at step/test_own_sharding.py"):
        assert_trains_as(loss_of(net(None)), loss_of(net("batch")), params, plan)


def test_a_table_that_matches_nothing_is_not_silent():
    with pytest.warns(jshard.ShardingWarning, match="None of the 1 rules.*trunk/up"):
        jshard.make_plan(
            {"trunk": weights()}, jshard.make_mesh(data=4, model=2), {"up": P(None, "model")}
        )
