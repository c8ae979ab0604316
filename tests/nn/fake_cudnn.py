"""cuDNN's two kernels as its documentation describes them, in plain operations for the CPU.

Whatever cuDNN leaves unwritten is NaN here, so a caller that reads it is found out.
"""

import jax
import jax.numpy as jnp

from jshard.nn import self_attention
from jshard.nn.self_attention import cudnn


def install(monkeypatch, *, takes_offsets=True):
    """Have attention do all that it does on a GPU, but for the kernels. Gives the calls made."""
    calls = []

    def recorded(kernel):
        def run(*arrays, stand_in, call=None):
            *arrays, call = [*arrays, call] if call else arrays
            calls.append((arrays[0].shape, arrays[1].shape, call))
            return kernel(*arrays, call)

        return run

    monkeypatch.setattr(cudnn, "forward", recorded(forward))
    monkeypatch.setattr(cudnn, "backward", recorded(backward))
    monkeypatch.setattr(cudnn.fused, "get_large_negative_number", lambda _: -32768.0)
    monkeypatch.setattr(self_attention, "_is_flash", lambda scope, *_: scope is not None)
    monkeypatch.setattr(self_attention, "has_packed_attention", lambda _: takes_offsets)
    return calls


def _places(x, side, call):
    """Each token's segment, its place in that, and whether it is within the segment's length."""
    tokens = jnp.arange(x.shape[1])
    if not call.offsets:
        length = call.lengths[side][0] if call.lengths else len(tokens)
        return 0 * tokens, tokens, tokens < length
    starts = call.offsets[side][0, :-1] // (x.shape[2] * x.shape[3])
    inside = (tokens[:, None] >= starts) & (tokens[:, None] < starts + call.lengths[side][0])
    segment = inside.argmax(-1)
    return segment, tokens - starts[segment], inside.any(-1)


def _scores(q, k, call):
    (own, i, is_query), (other, j, is_key) = _places(q, 0, call), _places(k, 1, call)
    seen = (own[:, None] == other) & is_query[:, None] & is_key
    seen &= (i[:, None] >= j) | (not call.causal)
    if call.window is not None:
        assert call.causal
        assert call.window > 0
        seen &= i[:, None] - j < call.window
    scores = jnp.einsum("bihd,bjhd->bhij", q, _repeated(k, q)) * call.scale
    return jnp.where(seen, scores + (0 if call.bias is None else call.bias), -jnp.inf), seen


def _repeated(k, q):
    return jnp.repeat(k, q.shape[2] // k.shape[2], 2)


def _written(x, side, call):
    return jnp.where(_places(x, side, call)[2][:, None, None], x, jnp.nan)


def forward(q, k, v, call):
    scores, _ = _scores(q, k, call)
    out = jnp.einsum("bhij,bjhd->bihd", jax.nn.softmax(scores), _repeated(v, q))
    segment, place, is_query = _places(q, 0, call)
    lse = jnp.where(is_query, jax.nn.logsumexp(scores, -1), jnp.nan)
    if call.offsets:
        rows = jnp.full_like(lse, jnp.nan, shape=(call.lengths[0].size, *lse.shape[1:]))
        lse = rows.at[jnp.where(is_query, segment, len(rows)), :, place].set(lse[0].T, mode="drop")
    return _written(out, 0, call), lse


def backward(q, k, v, lse, out, cotangent, call):
    scores, seen = _scores(q, k, call)
    if call.offsets:
        segment, place, _ = _places(q, 0, call)
        lse = lse[segment, :, place].T[None]
    weights = jnp.where(seen, jnp.exp(scores - lse[..., None]), 0)
    by_weights = jnp.einsum("bihd,bjhd->bhij", cotangent, _repeated(v, q))
    by_scores = weights * (by_weights - jnp.einsum("bihd,bihd->bhi", out, cotangent)[..., None])
    by_q = jnp.einsum("bhij,bjhd->bihd", by_scores, _repeated(k, q)) * call.scale
    by_k = jnp.einsum("bhij,bihd->bjhd", by_scores, q) * call.scale
    by_v = jnp.einsum("bhij,bihd->bjhd", weights, cotangent)
    by_k, by_v = (x.reshape(*k.shape[:3], -1, x.shape[3]).sum(3) for x in (by_k, by_v))
    return _written(by_q, 0, call), _written(by_k, 1, call), _written(by_v, 1, call)
