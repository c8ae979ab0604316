"""What the solver finds unaided, and round constraints."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.utils.partition_specs import axes_in, dims_of
from tests.solver.cases import (
    KEEP_ROLES,
    block_loss,
    block_shapes,
    mesh,
    mlp_loss,
    mlp_shapes,
    sent,
    shape,
    split_dims,
)

H100 = jshard.HARDWARE["h100"]


def pins(plan):
    return {rule.pattern: dims_of(rule.spec) for rule in plan.activations}


def test_the_block_on_one_axis_of_256_is_fsdp():
    plan = jshard.solve(block_loss, block_shapes(), shape(8 * 256, 256, 6144), mesh(data=256))
    assert {(axes_in(p.stored), axes_in(p.used)) for p in plan.placements} == {(("data",), ())}
    assert set(pins(plan).values()) == {(("data",), (), (), ())}  # of its attention's heads
    assert {kind for kind, size, _ in sent(plan, "data") if size > 4} == {
        "all-gather",
        "reduce-scatter",
    }


def test_the_block_on_32_by_8_is_megatron():
    plan = jshard.solve(
        block_loss, block_shapes(), shape(8 * 32, 256, 6144), mesh(data=32, model=8)
    )
    assert split_dims(plan) == {"q": 1, "k": 1, "v": 1, "w1": 1, "o": 0, "w2": 0}
    by_heads = (("data",), (), ("model",))
    assert [pins(plan)[key] for key in ("q:out", "k:out", "v:out", "o:in")] == [by_heads] * 4
    attention = [x for x in plan.prediction.operations if x.name.startswith("dot_general after")]
    assert attention
    assert all(
        re.match("data,model|model,data", x.layout) and not x.communication_ms for x in attention
    )
    assert "solver: row-parallel on model" in str(plan)


def solve_llama(on, rows, preset="llama3-8b", **options):
    def create():
        return jshard.models.create(preset, scan=True)

    batch = {"tokens": shape(rows, 8192, dtype=jnp.int32)}
    return jshard.solve(jshard.models.loss, create, batch, on, compute_dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("preset", "on", "rows", "remat"),
    [
        ("llama3-8b", mesh(data=8, model=8), 16, None),
        ("llama3-8b", mesh(data=4, model=2), 8, "full"),
        ("llama3-8b", mesh(data=32, model=2), 64, "matmuls"),
        ("llama3-70b", mesh(data=64, model=4), 128, "attention"),
    ],
)
def test_llama_gets_the_experts_table_with_its_embedding_split(preset, on, rows, remat):
    plan = solve_llama(on, rows, preset, remat=remat, overrides=KEEP_ROLES)
    table = jshard.models.rules(preset)
    used = {p.path.replace("layers/", "layers/*/"): p.used[p.stacked :] for p in plan.placements}
    matrices = [path for path in used if path.endswith("kernel")]
    assert {path: used[path] for path in matrices} == {path: table[path][:] for path in matrices}
    assert "model" in used["embed/embedding"]
    assert all(pins(plan)[key] == dims_of(table[key]) for key in table if key.startswith("@"))
    assert not [key for key in pins(plan) if key.startswith("layers/")]  # The names suffice.
    assert plan.prediction.without_rule == ()


def test_a_saved_partial_sum_counts_as_the_shard_that_it_is_summed_to():
    def held(layers):
        def create():
            return jshard.models.create("llama3-8b", layers=layers)

        arguments = create, {"tokens": shape(2, 8192, dtype=jnp.int32)}, mesh(data=2, model=2)
        options = {"rules": jshard.models.rules("llama3-8b"), "compute_dtype": "bfloat16"}
        plan = jshard.solve(jshard.models.loss, *arguments, remat="matmuls", **options)
        memory = dict(plan.prediction.memory)
        return memory["activations"], memory["compute_weights"]

    (few, gathered), (more, _) = held(2), held(3)
    widths = 3 * 4096 + 2 * 1024 + 2 * 14336  # the stream, q and o; k and v; gate and up
    assert more - few == pytest.approx(8192 * widths * 2 / 2, rel=0.01)
    assert gathered == pytest.approx(4096 * 128256 * 2 / 2, rel=0.01)  # the head alone


def test_with_more_devices_than_kv_heads_attention_is_still_split_by_heads():
    plan = solve_llama(mesh(model=16), 1, hardware=dataclasses.replace(H100, gpus_per_host=16))
    assert pins(plan)["@heads"] == ((), (), ("model",), ())


def solve_mlp(rows, on=None, **options):
    on = on or mesh(data=2, model=4)
    return jshard.solve(mlp_loss, mlp_shapes(), shape(rows, 1024), on, **options)


def test_a_large_batch_takes_the_model_axis_unless_the_user_has_given_it_a_use():
    plan = solve_mlp(2**17)
    assert plan.axes.batch == ("data", "model")
    assert {axes_in(p.stored) for p in plan.placements} == {("data", "model")}
    assert "the batch split over data, a step would take" in str(plan)
    for overrides in KEEP_ROLES, {"up": P()}, {"up:in": P("data", "model")}:
        assert solve_mlp(2**17, overrides=overrides).axes.batch == ("data",)


def test_the_rest_is_solved_round_a_pinned_weight():
    free, pinned = solve_mlp(2046), solve_mlp(2046, overrides={"up": P("model", None)})
    assert (split_dims(free)["up"], split_dims(pinned)["up"]) == (1, 0)
    assert pins(pinned)["up:in"] == (("data",), ("model",))
    assert pinned.prediction.step_ms > free.prediction.step_ms
    assert re.search(r"\nup +data,model +model,data", free.diff(pinned))
    assert re.search(r"\nup: forward( +\d+\.\d\d){4}", free.diff(pinned))
    assert "same settings and layouts" in free.diff(free)


@pytest.mark.parametrize("key", ["@batch/*", "up:in", "up:out", "down:out_grad", "down:in_grad"])
def test_an_activations_override_is_kept_and_priced(key):
    plan = solve_mlp(2046, overrides={key: P(None, None)})
    assert [(r.kind, r.spec) for r in plan.activations if r.pattern == key] == [
        ("override", P(None, None))
    ]
    gathered = [c for c in plan.prediction.collectives if c.kind == "all-gather"]
    assert any("data" in c.axes and c.bytes % 2046 == 0 for c in gathered)


def test_overrides_that_meet_in_one_operation_are_named():
    overrides = {"up": P(None, "model"), "up:in": P("data", "model")}
    with pytest.warns(jshard.ShardingWarning, match="override up:in and the override up conflict"):
        plan = solve_mlp(2046, overrides=overrides)
    assert any("conflict" in note for note in plan.notes)


def test_a_name_and_a_weights_key_that_pin_one_array_differently_are_named():
    def loss(params, x):
        return mlp_loss(params, jshard.constrain(x, "input"))

    overrides = {"@input": P("data", "model"), "up:in": P("data", None)}
    arguments = loss, mlp_shapes(), shape(2046, 1024), mesh(data=2, model=4)
    with pytest.warns(jshard.ShardingWarning, match="override @input and the override up:in"):
        jshard.solve(*arguments, overrides=overrides)
    assert not jshard.solve(*arguments, overrides=dict.fromkeys(overrides, P("data", None))).notes


def test_flax_annotations_do_not_bind_it():
    def loss(boxes, x):
        return mlp_loss(linen.meta.unbox(boxes), x)

    boxes = {name: linen.Partitioned(x, ("model", None)) for name, x in mlp_shapes().items()}
    options = {"mesh": mesh(data=2, model=4), "batch": shape(2**17, 1024), "zero": 0}
    plan = jshard.solve(loss, boxes, **options)
    plain = jshard.solve(mlp_loss, mlp_shapes(), **options)
    assert plan.placements == plain.placements
    assert plan.prediction.collectives == plain.prediction.collectives


def test_tied_weights_share_one_layout():
    class Tied(nnx.Module):
        def __init__(self):
            self.encode = self.decode = nnx.Param(jnp.zeros((1024, 8192)))

    def loss(model, x):
        return mlp_loss({"up": model.encode[...], "down": model.decode[...].T}, x)

    plan = jshard.solve(loss, Tied, shape(2046, 1024), mesh(data=2, model=4))
    assert split_dims(plan) == {"encode": 1, "decode": 1}
    assert dict(plan.prediction.memory)["weights"] == plan.bytes_per_device["weights"]


def test_partial_sums_are_added_before_they_are_reduced():
    def loss(params, x):
        return jnp.mean(jnp.square(sum(jax.nn.relu(x @ p["up"]) @ p["down"] for p in params)))

    plan = jshard.solve(loss, [mlp_shapes()] * 3, shape(2046, 1024), mesh(data=2, model=4))
    sums = [count for kind, size, count in sent(plan) if kind != "all-gather" and size > 4]
    assert (set(split_dims(plan).values()), sums) == ({0, 1}, [1])


def test_a_collective_is_priced_by_its_own_axis_links():
    def ms(axis, **changes):
        hardware = dataclasses.replace(H100, **changes)
        plan = solve_mlp(
            2046, mesh(data=2, model=8), hardware=hardware, overrides={"up": P(None, "model")}
        )
        return sum(c.ms for c in plan.prediction.collectives if c.axes == (axis,) and c.bytes > 4)

    shard = 1024 * 8192 * 4 / 8
    assert ms("data") == pytest.approx(4 * (30e-6 + shard / 2 / 47e9) * 1e3)
    assert ms("data", network_latency=130e-6) == pytest.approx(ms("data") + 4 * 0.1)
    assert ms("model", network_latency=130e-6) == ms("model")


def test_collectives_hide_behind_only_as_much_compute_as_there_is():
    def shares(rows, **options):
        def loss(params, x):
            for w in params:
                x = jnp.tanh(x @ w)
            return jnp.mean(x)

        weights = [shape(4096, 4096)] * 16
        cost = jshard.solve(loss, weights, shape(rows, 4096), mesh(data=8), **options).prediction
        return cost.exposed_ms / sum(c.ms for c in cost.collectives)

    assert shares(2**17) < 0.1 < 0.8 < shares(8) < 1.03
    assert shares(2**17, overlap=False) == pytest.approx(1)


def test_a_weights_collectives_hide_only_behind_its_own_share_of_the_compute():
    def exposed_ms(rows_of_last):
        def loss(params, x):
            for w in params[:4]:
                x = jnp.tanh(x @ w)
            return jnp.mean(x) + jnp.mean(jnp.tanh(x[:, :rows_of_last] @ params[4]) @ params[5])

        weights, batch = [shape(4096, 4096)] * 6, shape(8, 2**14, 4096)
        return jshard.solve(loss, weights, batch, mesh(data=8)).prediction.exposed_ms

    gather_ms = 4096 * 4096 * 4 * 7 / 8 / H100.host_bandwidth * 1e3
    assert exposed_ms(1) > exposed_ms(2**14) + 2 * gather_ms


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": -1}, "not a number of bytes"),
        ({"memory": "80GB"}, "not a number of bytes"),
        ({"memory": float("nan")}, "not a number of bytes"),
        ({"time_limit": -1}, "not a number of seconds"),
        ({"hardware": "v100"}, "not one of a100"),
        ({"microbatches": 4}, "2046 % 8"),
        ({"remat": "full"}, "no layers to apply to"),
        ({"rules": [P()]}, "must be a dict"),
        ({"overrides": [P()]}, "must be a dict"),
        ({"overrides": {"upp:in": P()}}, "nearest paths are up"),
        ({"overrides": {"up:in": P("data")}}, "1 entries, but the array at up:in"),
        ({"overrides": {"up:in": P(("data", "model"), None)}}, "2046 % 8"),
        ({"overrides": {"@residual": P()}}, "matches no activation"),
        ({"overrides": {":rows": P("model")}}, "leaves out 'data'"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        solve_mlp(2046, **options)
