import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.models import Policy, Replacement, Transform, register, registry, shard, unshard
from tests.helpers import assert_close, code_blocks, random, share


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_policies", dict(registry._policies))


def test_the_policy_in_the_docs_shards_a_model_and_gives_it_back():
    names = {}
    exec("\n".join(code_blocks("docs/policies.md")[1:]), names)
    original, sharded, x = names["original"], names["model"], random(8, 16)
    assert type(sharded.mlp) is names["SplitMLP"]
    assert type(original.mlp) is type(names["restored"].mlp) is names["FusedMLP"]
    assert share(sharded.mlp.gate_up.kernel[...]) == share(sharded.head.kernel[...]) == 8
    found = jax.jit(jshard.apply(lambda model, x: model(x), names["plan"]))(sharded, x)
    np.testing.assert_allclose(found, original(x), atol=1e-5)
    assert_close(names["restored"], original, atol=0)


class Tied(nnx.Module):
    def __init__(self):
        self.config = types.SimpleNamespace(model_type="tied")
        self.one = self.other = nnx.Param(jnp.ones((8, 6)))
        self.key = nnx.Variable(jax.random.key(3))


class Faster(Tied):
    pass


def test_tied_weights_and_keys_survive_and_a_replaced_class_finds_its_policy():
    widen = Transform(lambda x: jnp.pad(x, ((0, 0), (0, 2))), lambda x: x[:, :6])
    register(
        Policy(
            model_class=Tied,
            rules={"one": P(None, "model")},
            replacements=[Replacement(Tied, Faster)],
            transforms={"other": widen},
        )
    )
    original = Tied()
    model, plan = shard(original, jshard.make_mesh(model=8))
    assert (type(model), type(original), len(plan.trained)) == (Faster, Tied, 1)
    assert model.one is model.other
    assert share(model.one[...]) == 8
    restored = unshard(model)
    assert type(restored) is Tied
    assert restored.one is restored.other
    assert_close(restored, original, atol=0)


def test_a_policy_is_found_by_class_then_by_model_type_or_is_passed():
    def used(**options):
        return shard(Faster(), jshard.make_mesh(data=4, model=2), **options).plan.placements[1].used

    register(Policy(model_type="tied", rules={"one": P("model", None)}))
    assert used() == P("model", None)
    register(Policy(model_class=Tied, rules={"one": P(None, "model")}))
    assert (used(), used(policy="tied")) == (P(None, "model"), P("model", None))
    assert used(policy=Policy()) == used(overrides={"one": P()}) == P(None, None)


def test_linen_variables_go_by_their_module():
    register(Policy(model_class=linen.Dense, rules=lambda dense: {"**/kernel": P(None, "model")}))
    module = linen.Dense(8)
    variables = module.init(jax.random.key(0), jnp.ones((1, 4)))
    sharded, _ = shard(variables, jshard.make_mesh(model=8), module)
    assert share(sharded["params"]["kernel"]) == 8


def test_an_installed_packages_policy_is_found(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(
        "import jshard.models\nIT = jshard.models.Policy(model_type='x')"
    )
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1")
    (info / "entry_points.txt").write_text("[jshard.policies]\nx = plugin:IT")
    monkeypatch.syspath_prepend(tmp_path)
    registry._register_installed.cache_clear()
    assert registry.find_policy({"model_type": "x"}).name == "x"


def test_donating_a_sharded_model_leaves_the_original():
    original = {"w": jnp.ones(8)}
    sharded, _ = shard(original, jshard.make_mesh(), Policy())
    jax.jit(lambda x: x, donate_argnums=0)(sharded)
    assert original["w"].sum() == 8


@pytest.mark.parametrize(
    ("model", "policy", "message"),
    [
        (Tied, None, r"for 'Tied' or 'tied'\. .* llama, gpt2, .*qwen3.* rules.*jshard\.solve"),
        (Tied, Policy(transforms={"on": Transform(abs, abs)}), "nearest paths are one"),
        (
            lambda: jax.eval_shape(lambda: jshard.models.create("gpt2", layers=1, mlp_width=100)),
            None,
            "gpt2 refuses this mesh: model=8 divides neither its 12 heads",
        ),
    ],
)
def test_mistakes_are_named(model, policy, message):
    with pytest.raises(jshard.ShardingError, match=message):
        shard(model(), jshard.make_mesh(model=8), policy)


@pytest.mark.parametrize("block", [1, 2], ids=["linen", "nnx"])
def test_the_unmodified_models_in_the_docs_train_as_on_one_device(block):
    def run(mesh):
        names, blocks = {}, code_blocks("docs/own-models.md")
        exec(blocks[0].replace("data=-1, model=2", mesh) + blocks[block] + blocks[3], names)
        return names["losses"], names["state"].params

    (losses, params), (expected_losses, expected) = run("data=4, model=2"), run("")
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5, rtol=0)
    assert losses[-1] < 0.8 * losses[0]
    assert_close(params, expected)
    assert max(map(share, jax.tree.leaves(params))) == 8
