"""jshard's models inside other people's: their rules, and Muon's matrices."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jshard
from jshard.models import Policy, Replacement, Transform, add_lora, create, muon, registry, rules
from jshard.utils.trees import leaves_with_paths
from tests.helpers import assert_close, random, share


def tiny(preset="llama-tiny", **changes):
    sizes = {"layers": 1, "width": 16, "heads": 2, "mlp_width": 24}
    return create(preset, **sizes | changes)


class Wrapper(nnx.Module):
    def __init__(self, trunk, keeps_config=False):
        self.trunk, self.score = trunk, nnx.Linear(16, 1, rngs=nnx.Rngs(0))
        if keeps_config:
            self.config = trunk.config


def filled(init, seed=0):
    return jax.tree.map(lambda x: random(*x.shape, seed=seed), jax.eval_shape(init))


def layouts(model, prefix=""):
    plan = jshard.make_plan(model, jshard.make_mesh(data=4, model=2), rules(model))
    assert not [note for note in plan.notes if "matches no parameter" in note]
    found = {p.path.removeprefix(prefix): p.used for p in plan.placements if prefix in p.path}
    return found, plan.activations


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (Wrapper, "trunk/"),
        (lambda model: Wrapper(model, keeps_config=True), "trunk/"),
        (lambda model: {"all": [tiny("gpt2"), Wrapper(model, True)]}, "all/1/trunk/"),
        (lambda model: {"name": "gpt2", "policy": model}, "policy/"),
    ],
)
def test_a_model_is_laid_out_inside_another_as_it_is_alone(wrap, prefix):
    def init():
        return add_lora(tiny(scan=True), rank=2)

    expected = layouts(init)
    assert expected[0]["layers/mlp/up/lora/b"] == P(None, None, "model")
    assert layouts(lambda: wrap(init()), prefix) == expected


def test_shard_follows_the_policies_inside_a_model(monkeypatch):
    monkeypatch.setattr(registry, "_policies", dict(registry._policies))
    flip = {"kernel": Transform(np.transpose, np.transpose)}
    own = Policy(model_class=nnx.Linear, rules={"kernel": P(None, "model")}, transforms=flip)
    jshard.models.register(own)
    model = filled(lambda: Wrapper(tiny()))
    sharded, _ = jshard.models.shard(model, jshard.make_mesh(data=4, model=2), zero=0)
    assert sharded.score.kernel.shape == (1, 16)
    assert share(sharded.score.kernel.get_raw_value()) == 2
    assert share(sharded.trunk.embed.embedding.get_raw_value()) == 2
    assert_close(jshard.models.unshard(sharded), model, 0)

    with pytest.raises(jshard.ShardingError, match="model=8 divides neither"):
        jshard.models.shard([filled(lambda: tiny(mlp_width=4))], jshard.make_mesh(model=8))
    swap = [Replacement(nnx.Linear, nnx.LoRALinear)]
    jshard.models.register(Policy(model_class=nnx.Linear, replacements=swap))
    with pytest.raises(jshard.ShardingError, match="cannot do in score alone"):
        jshard.models.shard(model, jshard.make_mesh())


def first_updates(tx, tree):
    return dict(leaves_with_paths(jax.jit(lambda: tx.update(tree, tx.init(tree), tree)[0])()))


@pytest.mark.parametrize(
    "init",
    [
        lambda: Wrapper(tiny("gpt2")),
        lambda: add_lora(tiny(scan=True, layers=2), ["**/q/kernel", "**/o/kernel"]),
    ],
    ids=["nested", "stacked"],
)
def test_muon_takes_each_hidden_matrix_whole_and_leaves_the_rest_to_adam(init):
    tree = filled(init)
    as_matrices = {}
    for path, x in leaves_with_paths(tree):
        is_hidden = "layers/" in path and path.endswith(("kernel", "lora/a", "lora/b"))
        layers = list(x) if path.startswith("layers/") else [x]
        if not is_hidden:
            as_matrices[path] = [x.ravel()]
        elif path.endswith(("o/kernel", "lora/a")):
            as_matrices[path] = [w.reshape(-1, w.shape[-1]) for w in layers]
        else:
            as_matrices[path] = [w.reshape(len(w), -1) for w in layers]
    tx = optax.contrib.muon(1.0, consistent_rms=0.2)
    expected = first_updates(tx, as_matrices)
    for path, update in first_updates(muon(1.0), tree).items():
        parts = [np.ravel(expected[f"{path}/{i}"]) for i in range(len(as_matrices[path]))]
        np.testing.assert_allclose(np.ravel(update), np.concatenate(parts), atol=1e-4, err_msg=path)


def test_muon_refuses_a_tree_in_which_it_would_only_be_adam():
    with pytest.raises(jshard.ShardingError, match="Muon has no matrix"):
        muon(1.0).init({"kernel": random(4, 4)})


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "consistent_rms": None, "weight_decay": 0.1, "ns_steps": 3}]
)
def test_muon_has_optaxs_state_and_updates(options):
    """`adaptive=False` changes nothing, but has optax itself do the work."""
    params = jax.jit(lambda: create("gpt2-tiny", layers=2, scan=True))()
    gradients = jax.tree.map(lambda x: random(*x.shape), params)

    def two_steps(tx):
        return tx.update(params, tx.update(gradients, tx.init(params), params)[1], params)

    rate = optax.linear_schedule(0.1, 0.2, 4)
    ours, theirs = (muon(rate, **options, **x) for x in ({}, {"adaptive": False}))
    found, expected = jax.jit(lambda: (two_steps(ours), two_steps(theirs)))()
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(found, expected)
