"""Linear attention in chunks and across devices, against its recurrence a token at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.nn import linear_attention, short_convolution
from jshard.nn.recurrence import operation
from tests.helpers import assert_close, random
from tests.inspection.gpus import array, h100s

LENGTH = 43
# Documents of one token, one that spans devices, and a number that comes again.
DOCUMENTS = np.stack([np.repeat([0, 1, 2, 0, 3], [3, 1, 1, 27, 11]), np.zeros(LENGTH, int)])


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(operation, "CHUNK", 8)


def recurrence(q, k, v, log_decay, beta, state, documents=DOCUMENTS):
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    goes_on = np.insert(documents[:, 1:] == documents[:, :-1], 0, True, 1)

    def token(state, own):
        q, k, v, log_decay, beta, goes_on = own
        state *= jnp.exp(log_decay).reshape(*k.shape[:2], -1, 1) * goes_on[:, None, None, None]
        if beta is not None:
            v = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state += k[..., None] * v[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, k, v, log_decay, beta, goes_on))
    state, out = jax.lax.scan(token, state, by_token)
    return out.swapaxes(0, 1), state


def chunked(q, k, v, log_decay, beta, state, documents=DOCUMENTS):
    options = {"beta": beta, "documents": documents, "state": state, "return_state": True}
    return linear_attention(q, k, v, log_decay, **options)


def inputs(by_channel, has_beta):
    q, k, v = random(2, LENGTH, 2, 3), random(2, LENGTH, 2, 3, seed=1), random(2, LENGTH, 4, 5)
    log_decay = -np.abs(random(2, LENGTH, 4, *[3] * by_channel, scale=0.1))
    log_decay[:, 20, 0] = -200  # Its exponential's inverse would overflow.
    beta = 1 / (1 + np.exp(random(2, LENGTH, 4))) if has_beta else None
    return q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, beta, random(2, 4, 3, 5)


def with_gradients(fn, arrays):
    def both(arrays):
        out, pull_back = jax.vjp(fn, *arrays)
        return out, pull_back(jax.tree.map(lambda x: random(*x.shape, scale=0.3), out))

    return jax.jit(both)(arrays)


def planned(fn, devices=None, **sizes):
    weights = {"w": np.ones((), np.float32)}
    plan = jshard.make_plan(weights, jshard.make_mesh(**sizes, devices=devices))
    return functools.partial(jshard.apply(lambda _, *x: fn(*x), plan), weights)


@pytest.mark.parametrize(
    ("by_channel", "has_beta", "sizes"),
    [
        (False, True, {"context": 4, "model": 2}),
        (True, False, {"data": 2, "context": 4}),
        (True, True, None),
        (False, False, None),
    ],
)
def test_values_states_and_gradients(by_channel, has_beta, sizes):
    arrays, call = inputs(by_channel, has_beta), planned(chunked, **sizes) if sizes else chunked
    assert_close(with_gradients(call, arrays), with_gradients(recurrence, arrays), atol=2e-5)


@pytest.mark.cuda
def test_what_crosses_the_context_axis_does_not_grow_with_the_sequence(monkeypatch):
    monkeypatch.setattr(operation, "CHUNK", 64)
    mesh, weights = h100s(context=4), {"taps": jax.ShapeDtypeStruct((4, 64), "float32")}
    plan = jshard.make_plan(weights, mesh)

    def loss(weights, x, gate, documents):
        x = short_convolution(x, weights["taps"], documents=documents).reshape(1, -1, 2, 32)
        return linear_attention(x, x, x, -gate, beta=gate, documents=documents).sum()

    def received(seq):
        x, gate = (array(mesh, (1, seq, width), None, "context") for width in (64, 2))
        documents = array(mesh, (1, seq), None, "context", dtype=jnp.int32)
        step = jax.jit(jax.grad(jshard.apply(loss, plan), (0, 1, 2)))
        report = jshard.inspect(step, weights, x, gate, documents, plan=plan)
        return sum(collective.received_bytes for collective in report.collectives)

    assert 0 < received(2**12) == received(2**14)


def test_one_key_written_again_and_again_in_a_whole_chunk(monkeypatch):
    """A power series for the chunk's inverse would reach 1e17 on its way."""
    monkeypatch.undo()
    k, v = np.ones((64, 1, 4), np.float32) / 2, random(64, 1, 4)
    out = jax.jit(linear_attention)(k, k, v, beta=np.ones((64, 1)), scale=1.0)
    np.testing.assert_allclose(out, v, atol=1e-5)


def test_in_half_precision_under_vmap_inside_a_callers_shard_map():
    arrays = inputs(False, True)
    half = jax.tree.map(jnp.bfloat16, arrays[:3])
    mesh = jshard.make_mesh(data=2, devices=jax.devices()[:2])
    call = jax.shard_map(jax.vmap(chunked), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    out, state = jax.jit(call)(*half, *arrays[3:], DOCUMENTS)
    assert (out.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close((np.float32(out), state), jax.jit(recurrence)(*arrays), atol=0.05)


def test_the_convolution_stays_inside_each_document_across_devices():
    x, taps = random(2, LENGTH, 2, 3), random(4, 2, 3)
    expected = np.zeros_like(x)
    for row, t, lag in np.ndindex(2, LENGTH, 4):
        if t >= lag and len(set(DOCUMENTS[row, t - lag : t + 1])) == 1:
            expected[row, t] += x[row, t - lag] * taps[3 - lag]
    call = planned(lambda x: short_convolution(x, taps, documents=DOCUMENTS), context=8)
    np.testing.assert_allclose(jax.jit(call)(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": np.zeros((2, LENGTH, 4, 3))}, "q and k must have one shape"),
        ({"log_decay": np.zeros((2, LENGTH, 2))}, r"log_decay must be \(2, 43, 4\) or"),
        ({"beta": np.zeros((2, LENGTH))}, r"beta must be \(2, 43, 4\)"),
        ({"state": np.zeros((2, 4, 5, 3))}, r"state must be \[batch, heads, key_dim"),
        ({"documents": DOCUMENTS[0]}, "documents must number the tokens"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(jshard.ShardingError, match=message):
        linear_attention(**dict(zip("qkv", inputs(False, False), strict=False)) | changes)
