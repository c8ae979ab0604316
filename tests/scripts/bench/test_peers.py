"""jshard and its peers do the same work."""

import functools

import numpy as np
import pytest

import jshard
from jshard.scripts.bench import decoding, inputs, timing, training
from jshard.scripts.flags import JobFlags
from jshard.scripts.job import make_job

FAMILIES = ["llama-tiny", "gpt2-tiny"]
TOKENS = np.random.default_rng(0).integers(0, 40, (4, 2, 16))


@pytest.fixture(autouse=True)
def _long_strides(monkeypatch):
    """Steps long enough for the loss to show a wrong gradient, decay, clipping or schedule."""
    for name, value in {"LEARNING_RATE": 0.01, "WARM_UP_STEPS": 3, "WEIGHT_DECAY": 5.0}.items():
        monkeypatch.setattr(inputs, name, value)


def job(model):
    return make_job(JobFlags(model=model, batch=2, seq=16), jshard.make_mesh())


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
        assert found.shape == (timing.NEW_TOKENS, 2)
        assert len(np.unique(found)) > 10
        np.testing.assert_array_equal(found, expected)
