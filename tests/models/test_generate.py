import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import jshard
import jshard.models
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models import generate
from jshard.models.generation import decoding
from jshard.models.generation.programs import programs_for, weights_for_generation
from jshard.models.generation.sampling import Sampling, make_sampling
from jshard.models.generation.stopping import TextStream
from jshard.utils.trees import leaves_with_paths
from tests.helpers import COMPILATIONS, random

CONTEXT = 150
PROMPTS = [[7], list(range(20, 45)), [3, 1, 4]]


@functools.cache
def model(preset="llama-tiny", scan=False):
    """With weights large enough that each token depends on all those before it."""
    changes = {"vocabulary": 250, "context": CONTEXT, "width": 32, "mlp_width": 32, "scan": scan}
    shapes = jax.eval_shape(lambda: jshard.models.create(preset, **changes))
    leaves = [
        random(*x.shape, seed=i, scale=0.4) + path.endswith("scale")
        for i, (path, x) in enumerate(leaves_with_paths(shapes))
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, leaves))


@functools.cache
def plan(preset="llama-tiny", scan=False, dtype=None, **sizes):
    params = model(preset, scan)
    mesh = jshard.make_mesh(**sizes)
    return jshard.make_plan(params, mesh, jshard.models.rules(params), compute_dtype=dtype)


def assert_greedy(params, prompts, results, slack=0):
    """Each new token is the likeliest by a plain pass over the whole text, with no cache."""
    texts = [[*prompt, *new] for prompt, new in zip(prompts, results, strict=True)]
    padded = np.array([text + [0] * (CONTEXT - len(text)) for text in texts])
    for logits, prompt, new in zip(forward(params, padded), prompts, results, strict=True):
        choices = np.asarray(logits)[len(prompt) - 1 :][: len(new)]
        assert (choices[range(len(new)), new] >= choices.max(-1) - slack).all()
        assert len(set(new)) > 2


@jax.jit
def forward(params, tokens):
    return params(tokens)


@pytest.mark.parametrize(
    ("preset", "tp", "scan", "sizes"),
    [
        ("llama-tiny", "compiler", False, {"data": 2, "model": 4}),
        ("llama-tiny", "manual", True, {"model": 8}),
        ("gpt2-tiny", "compiler", True, {"model": 8}),
        ("gpt2-tiny", "manual", False, {"data": 2, "model": 4}),
    ],
)
def test_unequal_prompts_on_both_paths(preset, tp, scan, sizes):
    params = model(preset, scan)
    results = generate(params, PROMPTS, plan(preset, scan, **sizes), max_tokens=12, tp=tp)
    assert [len(new) for new in results] == [12] * 3
    assert_greedy(params, PROMPTS, results)


@pytest.mark.parametrize("preset", ["llama-tiny", "gpt2-tiny"])
def test_the_cache_grows_to_the_last_position_of_the_context(preset):
    results = generate(model(preset), PROMPTS, max_tokens=CONTEXT - 25)
    assert [len(new) for new in results] == [CONTEXT - 25] * 3
    assert_greedy(model(preset), PROMPTS, results, slack=1e-5)


@pytest.mark.parametrize(("dtype", "slack"), [("float16", 0.1), ("bfloat16", 0.8)])
def test_half_precision(dtype, slack):
    results = generate(model(), PROMPTS, plan(dtype=dtype), max_tokens=9)
    assert_greedy(model(), PROMPTS, results, slack)


def test_a_new_prompt_length_or_temperature_compiles_nothing():
    generate(model(), PROMPTS, max_tokens=9, temperature=0.5, top_k=9, top_p=0.9)
    before = COMPILATIONS["jit(_prefill)"], COMPILATIONS["jit(_decode)"]
    generate(
        model(), [[1] * 32, [2], [3]], max_tokens=40, temperature=2, top_k=3, top_p=0.5, seed=1
    )
    assert (COMPILATIONS["jit(_prefill)"], COMPILATIONS["jit(_decode)"]) == before != (0, 0)
    assert decoding.slots_for(100, context=131_072) == 128


def test_the_cache_is_donated_and_split_by_heads():
    layout = plan(data=2, model=4)
    programs, weights = programs_for(layout, "compiler"), weights_for_generation(model(), layout)
    prompts = np.zeros((4, 32), np.int32), np.ones(4, np.int32)
    caches, place = programs.prefill(weights, *prompts, Sampling(), 128)
    old = caches[0].get_raw_value().arrays[0]
    assert old.addressable_shards[0].data.shape == (2, 1, 128, 16)  # Two KV heads, four devices.
    # Or the second call would be compiled anew.
    layouts = [x.sharding for x in jax.tree.leaves((caches, place))]
    caches, place, _ = programs.decode(weights, caches, place, Sampling())
    assert [x.sharding for x in jax.tree.leaves((caches, place))] == layouts
    assert old.is_deleted()


def test_a_stop_token_ends_its_own_row_and_tokens_are_streamed():
    whole, heard = generate(model(), PROMPTS, max_tokens=20), []
    stop = whole[1][4]
    found = generate(
        model(), PROMPTS, max_tokens=20, stop=[stop], stream=lambda *x: heard.append(x)
    )
    assert found == [new[: new.index(stop)] if stop in new else new for new in whole]
    assert len(found[1]) < max(map(len, found))
    assert [[token for i, token in heard if i == row] for row in range(3)] == found


def test_a_seed_gives_the_same_draws_on_any_mesh_and_new_ones_for_each_row():
    draw = functools.partial(generate, model(), [[7]] * 3, max_tokens=9, temperature=2.0)
    first = draw(seed=5)
    assert draw(plan(model=8), seed=5, tp="manual") == first != draw(seed=6)
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((None, None, None), [0, 1, 0, 0]),
        ((0, 3, 0.9), [0, 1, 0, 0]),
        ((1, None, None), [0.1, 0.4, 0.3, 0.2]),
        ((0.5, None, None), [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        ((None, 2, None), [0, 4 / 7, 3 / 7, 0]),
        ((None, 99, 1), [0.1, 0.4, 0.3, 0.2]),
        ((None, None, 0.75), [0, 4 / 9, 3 / 9, 2 / 9]),
        ((None, 3, 0.75), [0, 4 / 7, 3 / 7, 0]),
        ((None, None, 1e-50), [0, 1, 0, 0]),
    ],
)
def test_the_distribution_of_draws(options, expected):
    logits = np.tile(np.log([0.1, 0.4, 0.3, 0.2]), (4000, 1))
    tokens = jax.jit(Sampling.pick)(
        make_sampling(*options, seed=0), logits, *np.mgrid[:1, :4000][:, 0]
    )
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


@hypothesis.given(
    strategies.text(min_size=1), strategies.text().filter(lambda x: "\ufffd" not in x)
)
def test_streamed_text_never_breaks_a_character(prompt, text):
    stream = TextStream(load_tokenizer("bytes").decode, prompt.encode())
    assert [piece for byte in text.encode() if (piece := stream.add(byte))] == list(text)


def test_text_in_gives_text_out():
    [tokens] = generate(model(), [[7]] * 3, max_tokens=30)[:1]
    text = generate(model(), ["\a"] * 3, tokenizer="bytes", max_tokens=30)[0]
    assert text == bytes(tokens).decode(errors="replace")


def test_damaged_weights_are_not_taken_for_text():
    with pytest.raises(jshard.ShardingError, match="not finite"):
        generate(jax.tree.map(lambda x: x * np.nan, model()), PROMPTS)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {"tokenizer": "bytes"}, "The prompt is empty"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([], {}, "at least one prompt"),
        ([1, 2], {}, "list of tokens"),
        ("a", {}, "needs tokenizer="),
        ("a\udcff", {"tokenizer": "bytes"}, "not UTF-8"),
        ([[250]], {}, "vocabulary has only 250"),
        ([[1] * CONTEXT], {}, "will not fit the model's context of 150. Shorten it.$"),
        ("a" * 10**6, {"tokenizer": "bytes"}, "1,000,000 characters"),
        ([[1] * 140], {"max_tokens": 11}, "at most 10 new tokens"),
        ([[1]], {"max_tokens": 0}, "max_tokens=0"),
        ([[1]], {"temperature": float("nan")}, "temperature=nan"),
        ([[1]], {"top_p": 0}, "top_p=0"),
        ([[1]], {"top_k": 0}, "top_k=0"),
        ([[1]], {"tp": "auto"}, "not one of compiler, manual"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_mistakes_are_named(prompts, options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        generate(model(), prompts, **options)


def test_samples_are_the_same_however_many_are_written_at_once():
    params, prompts = model(), [*PROMPTS, [9] * 40, [8, 8]]
    options = {"samples": 2, "temperature": 1.5, "max_tokens": 20, "stop": range(20), "seed": 3}
    sample = functools.partial(jshard.models.sample, params, plan=plan(data=2, model=4), **options)
    whole = [x for own in sample(prompts) for x in own]
    in_parts = [*sample(prompts[:4], batch=4), *sample(prompts[4:], batch=4, first=4)]
    assert [x.tokens for own in in_parts for x in own] == [x.tokens for x in whole]
    assert {x.finish for x in whole} == {"end", "length"}
    assert len({tuple(x.tokens) for x in whole}) == 10

    texts = [[*prompts[i // 2], *x.tokens] for i, x in enumerate(whole)]
    padded = np.array([text + [0] * (CONTEXT - len(text)) for text in texts])
    for logits, text, x in zip(forward(params, padded), texts, whole, strict=True):
        new = np.asarray(jax.nn.log_softmax(logits))[len(text) - len(x.tokens) - 1 :]
        np.testing.assert_allclose(x.log_probs, new[range(len(x.tokens)), x.tokens], atol=1e-4)
        assert (x.finish == "end") == (x.tokens[-1] < 20)
