import functools

import jax
import numpy as np
import pytest

import jshard
import jshard.models
from jshard.data.tokens.tokenizer import load_tokenizer

pytestmark = pytest.mark.hub

TEXT = "A mesh is a grid of devices. Each weight is split over some of its axes, and not the rest."
PROMPTS = [TEXT, "日本の首都は"]


def reference(source, tokens):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    with torch.no_grad():
        output = model(torch.tensor(tokens).long(), labels=torch.tensor(tokens).long())
    return output.logits.numpy(), float(output.loss)


def assert_agrees(source, tokens, atol, **options):
    logits, loss = reference(source, tokens)
    model = jshard.models.load(source, **options)

    def evaluate(model):
        return model(tokens), jshard.models.loss(model, {"tokens": tokens})

    if "mesh" in options:
        plan = jshard.make_plan(model, options["mesh"], jshard.models.rules(model))
        evaluate = jshard.apply(evaluate, plan)
    found_logits, found_loss = jax.jit(evaluate)(model)
    print(f"{source}: logits differ by {np.abs(found_logits - logits).max():.1e}")
    np.testing.assert_allclose(found_logits, logits, atol=atol, rtol=0)
    assert float(found_loss) == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_checkpoints(name, sharded):
    tokens = np.array(load_tokenizer(name).encode(TEXT, False)[:20])
    options = {"mesh": jshard.make_mesh(data=2, model=4), "scan": True} if sharded else {}
    assert_agrees(name, np.stack([tokens, tokens[::-1]]), 1e-3, **options)


@functools.cache
def greedy_reference(name):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    texts = []
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        [tokens] = model.generate(**given, do_sample=False, max_new_tokens=17)
        texts.append(tokenizer.decode(tokens[given.input_ids.shape[1] :], skip_special_tokens=True))
    return texts


@pytest.mark.parametrize(
    ("name", "shards"), [("HuggingFaceTB/SmolLM2-135M", 3), ("openai-community/gpt2", 4)]
)
def test_greedy_text_on_one_device_and_on_both_paths(name, shards):
    model = jshard.models.load(name)
    mesh = jshard.make_mesh(model=shards, devices=jax.devices()[:shards])
    plan = jshard.make_plan(model, mesh, jshard.models.rules(model), zero=0, no_zero="**")
    for layout, tp in [(None, "compiler"), (plan, "compiler"), (plan, "manual")]:
        texts = jshard.models.generate(model, PROMPTS, layout, tokenizer=name, max_tokens=17, tp=tp)
        assert texts == greedy_reference(name), tp
