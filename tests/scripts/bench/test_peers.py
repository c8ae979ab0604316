"""jshard and its peers do the same work."""

import dataclasses
import functools

import numpy as np
import pytest

import jshard
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from jshard.scripts.bench import decoding, inputs, suites, timing, training
from jshard.scripts.bench.peers import maxtext

FAMILIES = ["llama-tiny", "gpt2-tiny"]
TOKENS = np.random.default_rng(0).integers(0, 40, (4, 4, 15))


# Steps long enough for the loss to show a wrong gradient, decay, clipping or schedule. With so
# large an epsilon, Adam does not hide a gradient's scale.
LONG_STRIDES = {"LEARNING_RATE": 0.02, "WARM_UP_STEPS": 3, "WEIGHT_DECAY": 5.0, "EPSILON": 0.003}


@pytest.fixture(autouse=True)
def _long_strides(monkeypatch):
    for name, value in LONG_STRIDES.items():
        monkeypatch.setattr(inputs, name, value)


def job(model):
    return make_job(JobFlags(model=model, batch=4, seq=15), jshard.make_mesh())


def losses(step):
    return [step(tokens)() for tokens in TOKENS]


@functools.cache
def expected(model):
    found = losses(training.jshard_step(job(model)))
    assert found[-1] < found[0] - 0.5
    return found


@pytest.mark.parametrize("model", FAMILIES)
def test_hand_written_jax(model):
    np.testing.assert_allclose(losses(training.jax_step(job(model))), expected(model), atol=1e-4)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("model", FAMILIES)
def test_pytorch(model):
    import torch

    from jshard.scripts.bench.peers.torch_train import make_step

    # The same graphs, without waiting for a C++ compiler. The cpu suite's test does wait.
    step = make_step(job(model), "cpu", functools.partial(torch.compile, backend="aot_eager"))
    np.testing.assert_allclose(losses(step), expected(model), atol=1e-4)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("model", FAMILIES)
def test_the_pytorch_decoder_writes_the_same_tokens(model, monkeypatch):
    import torch

    from jshard.scripts.bench.peers.torch_decode import make_decoder

    def lively(plan, weights=inputs.weights):
        return ((path, x * (8 if path.endswith("kernel") else 1)) for path, x in weights(plan))

    monkeypatch.setattr(inputs, "weights", lively)
    ours = decoding.jshard_decoder(job(model), "compiler")
    theirs = make_decoder(job(model), "cpu", functools.partial(torch.compile, backend="eager"))
    for prompts in TOKENS[:2]:
        found, expected = (np.concatenate(list(decode(prompts))) for decode in (ours, theirs))
        assert found.shape == (timing.NEW_TOKENS, 4)
        assert len(np.unique(found)) > 10
        np.testing.assert_array_equal(found, expected)


# The model, the mesh's data and model sizes, and the ZeRO stage.
LAYOUTS = [("llama-tiny", 2, 2, 3), ("gpt2-tiny", 2, 2, 3), ("llama-tiny", 4, 1, 2)]


def fsdp_losses():
    """In each of four processes."""
    import jax
    import torch

    from jshard.scripts.bench.peers import torch_fsdp, torch_train

    jax.config.update("jax_platforms", "cpu")
    vars(inputs).update(LONG_STRIDES)
    torch_fsdp.loss_scale = torch_train.loss_scale = lambda dtype: 64  # It must change nothing.
    quickly = functools.partial(torch.compile, backend="aot_eager")
    return [
        losses(torch_fsdp.make_step(job(model), "cpu", *sizes, zero=zero, compile=quickly))
        for model, *sizes, zero in LAYOUTS
    ]


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_fsdp2_with_and_without_tensor_parallelism_in_real_processes():
    from jshard.scripts.bench.peers.torch_processes import run_on_each

    wanted = [expected(model) for model, *_ in LAYOUTS]
    np.testing.assert_allclose(run_on_each(fsdp_losses, (), 4, "cpu"), [wanted] * 4, atol=1e-4)


def test_a_model_that_the_peers_would_get_wrong_is_refused():
    plain = job("llama-tiny")
    objective = dataclasses.replace(
        plain.objective, config=dataclasses.replace(plain.config, window=8)
    )
    with pytest.raises(jshard.ShardingError, match="this model has window"):
        training.jax_step(dataclasses.replace(plain, objective=objective))


def test_a_loss_scale_changes_no_result(monkeypatch):
    monkeypatch.setattr(training.jax_train, "loss_scale", lambda dtype: 64)
    found = losses(training.jax_step(job("llama-tiny")))
    np.testing.assert_allclose(found, expected("llama-tiny"), atol=1e-4)


def test_maxtext_is_given_the_work_that_jshard_is(tmp_path):
    *_, case = suites.SUITES["maxtext"](16, False)
    case = dataclasses.replace(case, flags=case.flags | {"dtype": "bfloat16"})
    settings = maxtext._settings(case, tmp_path, is_absent=False)
    assert (settings["per_device_batch_size"] * 16, settings["max_target_length"]) == (8, 8192)
    assert [settings[f"ici_{x}_parallelism"] for x in ("data", "fsdp", "tensor")] == [1, 2, 8]
    names = ("emb_dim", "mlp_dim", "num_decoder_layers", "num_query_heads", "num_kv_heads")
    assert [settings[f"base_{x}"] for x in names] == [4096, 14336, 32, 32, 8]


def test_without_maxtexts_python_its_suite_says_what_to_set(monkeypatch):
    monkeypatch.delenv(maxtext.VARIABLE, raising=False)
    with pytest.raises(jshard.ShardingError, match="Set JSHARD_MAXTEXT"):
        maxtext.find_python()
