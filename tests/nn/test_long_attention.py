"""Attention in tiles and across the context axis, against the textbook's on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.nn import attention, self_attention
from jshard.nn.self_attention import long as long_attention
from jshard.nn.self_attention import tiles as attention_tiles
from tests.helpers import assert_close, random
from tests.nn import fake_cudnn

LENGTH = 61
# A document of several tiles, many of one token, and padding. The rows meet in the same number.
RUNS = np.stack(
    [np.repeat(np.arange(9), [27, *[1] * 6, 3, 25]), np.repeat([8, 2, -1], [5, 47, 9])]
).astype(np.int32)
SCATTERED = np.stack([RUNS[0] % 2, RUNS[1]])
KEYS = np.random.default_rng(0).integers(0, 8, (2, 70))  # None is 8 or -1.
MASKS = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": 11},
    "narrow window": {"causal": True, "window": 3},
    "documents": {"causal": True, "documents": RUNS},
    "documents in a window": {"causal": True, "window": 36, "documents": RUNS},
    "scattered documents": {"causal": True, "window": 40, "documents": SCATTERED},
    "full": {"scale": 0.2},
    "both ways": {"window": 13, "documents": RUNS},
    "more keys": {"causal": True, "window": 30, "documents": (RUNS, KEYS)},
}
MESHES = {
    "one device": ({}, None),
    "all-to-all": ({"context": 8}, "all-to-all"),
    "all-gather": ({"context": 8}, "all-gather"),
    "both": ({"context": 4, "model": 2}, None),
    "all-gather in 2x2x2": ({"data": 2, "context": 2, "model": 2}, "all-gather"),
    "all-to-all in 2x2x2": ({"data": 2, "context": 2, "model": 2}, "all-to-all"),
}


@pytest.fixture(autouse=True)
def _tiny_tiles(monkeypatch):
    monkeypatch.setattr(attention_tiles, "PLAIN_TILE", 16)
    monkeypatch.setattr(attention_tiles, "FLASH_TILE", 4)
    monkeypatch.setattr(attention_tiles, "PACKED_ROWS", 1)
    monkeypatch.setattr(long_attention, "ROUND_ROWS", 8)
    monkeypatch.setattr(long_attention, "MOST_ROUNDS", 2)


def textbook(
    q, k, v, causal=False, window=99, documents=None, scale=None, soft_cap=None, sinks=None
):
    age = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
    seen = (abs(age) < window) & ((age >= 0) | (not causal))
    if documents is not None:
        own, other = documents if isinstance(documents, tuple) else (documents, documents)
        seen = seen & (own[:, None, :, None] == other[:, None, None, :])
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = jnp.exp(soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores) * seen
    rest = 1e-12 if sinks is None else jnp.exp(sinks)[:, None, None]
    return jnp.einsum("bhij,bjhd->bihd", weights / (weights.sum(-1, keepdims=True) + rest), v)


def inputs(mask, heads, kv_heads=2):
    keys = KEYS.shape[1] if mask == "more keys" else LENGTH
    return random(2, LENGTH, heads, 4), *(random(2, keys, kv_heads, 4, seed=i) for i in range(2))


def with_gradients(fn, qkv):
    def both(qkv):
        out, pull_back = jax.vjp(fn, *qkv)
        return out, pull_back(random(*out.shape, seed=3))

    return jax.jit(both)(qkv)


@functools.cache
def expected(mask, *heads):
    return with_gradients(functools.partial(textbook, **MASKS[mask]), inputs(mask, *heads))


def planned(fn, mesh):
    sizes, method = MESHES[mesh]
    weights = {"w": np.ones((), np.float32)}
    plan = jshard.make_plan(weights, jshard.make_mesh(**sizes), context_method=method)
    return functools.partial(jshard.apply(lambda _, *x: fn(*x), plan), weights)


def check(mesh, mask, *heads):
    heads = heads or (4 if mesh == "both" else 8,)
    attend = planned(functools.partial(attention, **MASKS[mask]), mesh)
    assert_close(with_gradients(attend, inputs(mask, *heads)), expected(mask, *heads))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "mask"),
    [
        ("one device", "more keys"),
        ("both", "documents in a window"),
        ("both", "window"),
        slow("one device", "causal"),
        slow("all-gather in 2x2x2", "full"),
        slow("one device", "scattered documents"),
        slow("all-to-all", "more keys"),
        slow("all-gather", "both ways"),
    ],
)
def test_plain_blocks(mesh, mask):
    check(mesh, mask)


@pytest.mark.parametrize(
    ("mesh", "mask"),
    [
        ("both", "window"),
        ("one device", "documents"),
        slow("one device", "documents in a window"),
        slow("one device", "scattered documents"),
        slow("all-to-all", "documents in a window"),
        slow("all-gather", "narrow window"),
        slow("all-gather", "documents in a window"),
        slow("all-gather in 2x2x2", "scattered documents"),
        slow("all-gather in 2x2x2", "full"),
        slow("all-to-all in 2x2x2", "causal"),
        slow("both", "more keys"),
    ],
)
def test_what_a_gpu_runs_with_only_the_kernel_swapped(mesh, mask, monkeypatch):
    fake_cudnn.install(monkeypatch)
    check(mesh, mask)


@pytest.mark.parametrize(
    ("mesh", "mask", "kernel"),
    [
        ("one device", "more keys", "whole"),
        ("both", "documents in a window", "plain"),
        ("all-gather in 2x2x2", "window", "latent"),
        slow("all-to-all in 2x2x2", "causal", "latent"),
        slow("one device", "documents", "padded"),
    ],
)
def test_sinks_a_cap_and_values_of_another_width(mesh, mask, kernel, monkeypatch):
    options, calls = {**MASKS[mask], "soft_cap": 0.8}, []
    if kernel == "whole":
        monkeypatch.undo()
    elif kernel != "plain":
        options, calls = MASKS[mask], fake_cudnn.install(monkeypatch)
        monkeypatch.setattr(self_attention, "has_latent_attention", lambda *_: kernel == "latent")
    q, k, v = inputs(mask, 4 if mesh == "both" else 8)
    arrays = q, k, random(*v.shape[:3], 6), random(q.shape[2])

    def with_sinks(attend):
        return lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, **options)

    found = with_gradients(planned(with_sinks(attention), mesh), arrays)
    assert_close(found, with_gradients(with_sinks(textbook), arrays), atol=2e-5)
    assert {q[3] for q, *_ in calls} == {"latent": {4}, "padded": {6}}.get(kernel, set())


@pytest.mark.slow
def test_a_card_whose_kernel_takes_no_offsets(monkeypatch):
    calls = fake_cudnn.install(monkeypatch, takes_offsets=False)
    check("one device", "documents in a window")
    assert not any(call.offsets for *_, call in calls)


@pytest.mark.slow
def test_rounds_with_kv_heads_of_their_own(monkeypatch):
    calls = fake_cudnn.install(monkeypatch)
    monkeypatch.setattr(long_attention, "MOST_ROUNDS", 4)
    check("all-to-all in 2x2x2", "causal", 16, 8)
    assert {(q[2], k[2]) for q, k, _ in calls} == {(1, 1)}


@pytest.mark.slow
def test_packed_documents_get_no_mask_and_work_follows_their_lengths(monkeypatch):
    fake_cudnn.install(monkeypatch)
    pairs, masks = [], []

    def counted(q, k, v, call, stand_in):
        scores = fake_cudnn._scores(q, k, call)[1].sum()
        jax.debug.callback((pairs if call.bias is None else masks).append, scores)
        return fake_cudnn.forward(q, k, v, call)

    monkeypatch.setattr(fake_cudnn.cudnn, "forward", counted)
    attend = planned(functools.partial(attention, **MASKS["documents"]), "one device")
    jax.block_until_ready(jax.jit(attend)(*inputs("documents", 8)))
    jax.effects_barrier()
    lengths = np.concatenate([np.unique(row, return_counts=True)[1] for row in RUNS])
    padding = -RUNS.size % 8
    assert not masks
    assert sum(pairs) == sum(n * (n + 1) // 2 for n in [*lengths, padding])


@pytest.mark.slow
def test_under_vmap_and_inside_a_callers_shard_map():
    q, k, v = inputs("documents", 8)

    def one(q, k, v, documents):
        return attention(q, k, v, causal=True, documents=documents)

    mapped = planned(lambda *qkv: jax.vmap(one)(*qkv, RUNS), "all-to-all in 2x2x2")
    assert_close(with_gradients(mapped, (q, k, v)), expected("documents", 8))
    mesh = jshard.make_mesh(data=2, devices=jax.devices()[:2])
    by_hand = jax.shard_map(one, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    found = with_gradients(lambda *qkv: by_hand(*qkv, RUNS), (q, k, v))
    assert_close(found, expected("documents", 8))


@pytest.mark.slow
def test_memory_is_linear_in_the_length_without_cudnn(monkeypatch):
    monkeypatch.undo()

    def held(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        documents = jax.ShapeDtypeStruct((1, length), jnp.int32)
        step = jax.grad(lambda x, d: attention(x, x, x, causal=True, documents=d).sum())
        return jax.jit(step).lower(x, documents).compile().memory_analysis().temp_size_in_bytes

    assert held(2**16) < 8 * held(2**13) < 2**16 * 2**16 // 8


@pytest.mark.parametrize("length", [4160, 8256, 12_352])
def test_cudnns_blocks_are_whole_tiles_of_its_own(length, monkeypatch):
    monkeypatch.undo()
    calls = fake_cudnn.install(monkeypatch)
    q, documents = (
        jax.ShapeDtypeStruct(*x) for x in [((1, length, 16, 8), "f4"), ((1, length), "i4")]
    )
    attend = planned(lambda q, d: attention(q, q, q, causal=True, documents=d), "one device")
    jax.eval_shape(attend, q, documents)
    assert {k[1] % 128 for _, k, _ in calls} == {0}


def test_a_forced_method_that_the_heads_cannot_take_is_refused():
    with pytest.raises(jshard.ShardingError, match=r"4 heads % 8 = 4\. Leave the method out"):
        jax.eval_shape(planned(attention, "all-to-all"), *inputs("causal", 4))
