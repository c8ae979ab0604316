import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.models import PRESETS, create, loss, rules
from jshard.nn.embedding import embed
from tests.helpers import assert_close, share, token_batches
from tests.models.test_training import FAMILIES, MESHES, VOCABULARY, model

# As the checkpoints of these names on the Hugging Face hub have.
SIZES = {
    "llama2-7b": 6_738_415_616,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.2-1b": 1_235_814_400,
    "mistral-7b": 7_241_732_096,
    "qwen2-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
}


@pytest.mark.parametrize("preset", SIZES)
def test_a_preset_has_its_published_size_and_a_rule_for_every_weight(preset):
    config, mesh = PRESETS[preset], AbstractMesh((4, 2), ("data", "model"))
    plan = jshard.make_plan(lambda: create(preset, scan=True), mesh, rules(preset))
    padding = (config.padded_vocabulary - config.vocabulary) * config.width
    assert sum(math.prod(p.shape) for p in plan.placements) - padding == SIZES[preset]
    assert all(p.source.startswith("rule") for p in plan.placements)
    assert not plan.notes


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["4x2", "2x2x2"])
@pytest.mark.parametrize("preset", [x for x in SIZES if not hasattr(PRESETS[x], "experts")])
def test_no_preset_is_rematerialized_by_the_partitioner(preset, mesh, capfd):
    def init():
        return create(preset, layers=1)

    tx = optax.sgd(0.1)
    plan = jshard.make_plan(init, jshard.make_mesh(**MESHES[mesh]), rules(preset))
    batch = jshard.shard_batch(token_batches(100, rows=8)[0], plan)
    lowered = jax.jit(jshard.make_train_step(loss, tx, plan)).lower(
        jshard.abstract_state(init, tx, plan), batch
    )
    text = lowered.compile().as_text()
    assert "involuntary full remat" not in capfd.readouterr().err.lower()
    assert "all-to-all" not in text


@pytest.mark.each_jax
def test_one_seed_gives_the_same_weights_on_any_mesh_scanned_or_not():
    def weights(mesh, scan=False, seed=3):
        def init():
            return create("llama-tiny", seed=seed, scan=scan, width=32, mlp_width=32)

        plan = jshard.make_plan(init, jshard.make_mesh(**mesh), rules("llama-tiny"))
        # Bit for bit, so with the emitters that users get, and not conftest's quicker ones.
        options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
        create_state = jax.jit(
            lambda: jshard.init_state(init, optax.sgd(0.1), plan), compiler_options=options
        )
        return create_state().params

    one = weights({})
    assert_close(weights({"data": 8}), one, atol=0)
    stacked = weights({"data": 2, "model": 4}, scan=True).layers
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], stacked), one.layers[1], atol=0)
    assert not np.allclose(weights({}, seed=4).embed.embedding[...], one.embed.embedding[...])


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.parametrize("preset", FAMILIES)
def test_the_loss_is_the_masked_next_token_loss_of_the_logits(preset, length):
    tokens = token_batches(VOCABULARY, rows=2, seq=length)[0]["tokens"]
    mask = np.arange(2 * length).reshape(2, length) % 3 > 0
    logits = jax.jit(lambda model: model(tokens))(model(preset))
    assert logits.shape == (2, length, VOCABULARY)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    found = jax.jit(loss)(model(preset), {"tokens": tokens, "mask": mask})
    assert float(found) == pytest.approx(float(losses[mask[:, 1:]].mean()), abs=1e-5)
    assert found.count == mask[:, 1:].sum()


@pytest.mark.parametrize("preset", FAMILIES)
def test_a_token_sees_only_those_before_it(preset):
    logits = jax.jit(lambda model: model(np.array([[1, 2, 3, 4], [1, 2, 9, 4]])))(model(preset))
    differs = np.abs(logits[0] - logits[1]).max(axis=-1) > 1e-6
    assert differs.tolist() == [False, False, True, True]


def test_50257_tokens_on_four_devices_are_padded_and_never_gathered():
    params = jax.jit(lambda: create("gpt2", layers=1, width=32, heads=4, mlp_width=64))()
    [batch] = token_batches(50_257, count=1, rows=2)
    plan = jshard.make_plan(params, jshard.make_mesh(data=2, model=4), rules(params), zero=0)
    tx = optax.sgd(0.1)
    state = jshard.init_state(params, tx, plan)
    step = jax.jit(jshard.make_train_step(loss, tx, plan)).lower(state, batch).compile()
    assert share(state.params.embed.embedding[...]) == 4
    assert "12576" in step.as_text()
    assert "50304]" not in step.as_text().split("ENTRY")[1]
    assert "[50304," not in step.as_text().split("ENTRY")[1]
    logits = jax.jit(lambda model: model(batch["tokens"][:, :-1]))(params)
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    np.testing.assert_allclose(step(state, batch)[1]["loss"], expected.mean(), atol=1e-5, rtol=0)


def test_a_common_tokens_embedding_gradient_is_summed_in_float32():
    table, tokens = jnp.ones((4, 2), jnp.bfloat16), jnp.zeros((1, 4096), jnp.int32)
    assert jax.grad(lambda t: embed(t, tokens).sum())(table)[0, 0] == 4096


def test_a_token_outside_the_vocabulary_does_not_pass_unseen():
    assert math.isnan(jax.jit(loss)(model("llama-tiny"), {"tokens": np.array([[1, VOCABULARY]])}))


def test_rules_are_a_fresh_dict():
    rules("gpt2").clear()
    assert rules("gpt2")["embed/embedding"] == P("model", None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create("llama4"), "presets llama-tiny"),
        (lambda: create("gpt2", depth=2), "'depth' is not one of"),
        (lambda: create("llama-tiny", kv_heads=3), "must divide"),
        (lambda: rules({}), "No policy is known for 'dict'"),
        (lambda: model("gpt2-tiny")(np.zeros((1, 33), int)), "this model's 32 positions"),
        (lambda: model("gpt2-tiny")(np.zeros(4, int)), r"shape \[batch, seq\]"),
        (lambda: loss(model("gpt2-tiny"), {"ids": 1}), "dict with 'tokens'"),
        (
            lambda: jshard.make_plan(model("gpt2-tiny"), jshard.make_mesh(), {}, {"@resid": P()}),
            "nearest names are @residual",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jshard.ShardingError, match=message):
        call()


@pytest.mark.parametrize("preset", FAMILIES)
def test_packed_documents_lose_what_they_would_alone(preset):
    tokens = token_batches(VOCABULARY, rows=4, seq=12)[0]["tokens"]
    batch = {"tokens": tokens, "segments": np.tile(np.repeat([7, 3, 7], 4), (4, 1))}
    params = model(preset)
    plan = jshard.make_plan(params, jshard.make_mesh(data=2, model=4), rules(params))
    packed = jax.jit(jshard.apply(loss, plan))(params, batch)
    alone = jax.jit(loss)(params, {"tokens": tokens.reshape(12, 4)})
    assert packed.count == alone.count
    assert float(packed) == pytest.approx(float(alone), abs=1e-5)


def test_a_module_put_in_a_projections_place_is_called_on_either_path():
    class Silent(nnx.Module):
        def __call__(self, x):
            return jnp.zeros((*x.shape[:2], 256))

    params = create("llama-tiny", layers=1)
    params.lm_head = Silent()
    plan = jshard.make_plan(params, jshard.make_mesh(model=8), rules(params))
    found = jax.jit(jshard.apply(jshard.manual.by_hand(loss), plan))(params, token_batches(9)[0])
    assert float(found) == pytest.approx(math.log(256), abs=1e-4)
