import json

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jshard
from jshard.models import add_lora, export, load, load_adapter, loss, rules
from jshard.utils.trees import leaves_with_paths
from tests.helpers import random, sharded_run
from tests.models.checkpoints import write_checkpoint


def with_random_adapters(model):
    leaves = [
        random(*x.shape, seed=i, scale=0.2) if "/lora/" in path else x
        for i, (path, x) in enumerate(leaves_with_paths(model))
    ]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("base")))


def written(base, folder, targets="**/q/kernel", **changes):
    export(with_random_adapters(add_lora(base, targets, rank=2)), folder, adapter=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def test_an_adapter_holds_only_its_factors_and_names_its_base(base, tmp_path):
    settings = json.loads((written(base, tmp_path) / "adapter_config.json").read_text())
    assert (settings["target_modules"], settings["r"], settings["lora_alpha"]) == (["q_proj"], 2, 4)
    assert settings["base_model_name_or_path"] == base.origin.source
    assert {x.shape for x in load_file(tmp_path / "adapter_model.safetensors").values()} == {
        (2, 32),
        (32, 2),
    }
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_in_a_stack_the_layers_that_had_no_lora_get_none(base, tmp_path):
    first = written(base, tmp_path / "first", "layers/1/attn/q/kernel")
    model = load_adapter(load(base.origin.source, scan=True), first)
    plan = jshard.make_plan(model, jshard.make_mesh(data=2, model=4), rules(model))
    batches = [{"tokens": np.arange(16).reshape(2, 8)}] * 2
    losses, state = sharded_run(loss, model, optax.adamw(0.01), batches, plan)
    assert losses[1] < losses[0]
    second = export(state.params, tmp_path / "second", adapter=True)
    before, after = (load_file(x / "adapter_model.safetensors") for x in (first, second))
    assert before.keys() == after.keys()
    assert all(0 < np.abs(before[name] - after[name]).max() < 0.03 for name in before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"a_later_feature": 3}, "a_later_feature"),
        ({"r": 3}, r"q_proj.lora_A.weight has shape \(2, 32\), not \(3, 32\)"),
        ({"r": "2"}, "r='2'"),
        ({"lora_alpha": None}, "lora_alpha=None"),
        ({"target_modules": [1]}, "target_modules cannot be"),
        ({"target_modules": ["q_proj", "k_proj"]}, "k_proj.lora_A.weight is missing"),
        ({"target_modules": ["c_attn"]}, "name none of the model's matrices"),
        ({"target_modules": "("}, "cannot be used"),
        ({"target_modules": r"(.|.|.)*(.|.|.)*\1\2!"}, "cannot be used|name none"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight is missing"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(base, tmp_path, changes, message):
    with pytest.raises(jshard.ShardingError, match=message):
        load_adapter(base, written(base, tmp_path, **changes))


def test_factors_that_the_config_leaves_out_are_named(base, tmp_path):
    with pytest.warns(jshard.ShardingWarning, match=r"does not target model\.layers\.0"):
        model = load_adapter(base, written(base, tmp_path, layers_to_transform=1))
    assert [hasattr(layer.attn.q, "lora") for layer in model.layers] == [False, True]


def test_a_model_without_lora_has_no_adapter_to_write(base, tmp_path):
    with pytest.raises(jshard.ShardingError, match="has no LoRA"):
        export(base, tmp_path, adapter=True)
