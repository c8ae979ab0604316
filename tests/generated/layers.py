"""Blocks that hold no others: odd uses of weights, lookups, convolutions and odd dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.generated.builder import wide


def matrix(b):
    """A function from the parameters to a square matrix, which it may have to work out."""
    n = b.width
    forms = {
        "transposed": ((n, n), lambda w: w.T),
        "sliced": ((n, 2 * n), lambda w: w[:, 1 : n + 1]),
        "strided": ((2 * n, n), lambda w: w[::2]),
        "reshaped": ((2, n // 2, n), lambda w: w.reshape(n, n)),
        "indexed": ((3, n, n), lambda w: w[1]),
        "summed": ((2, n, n), lambda w: w.sum(0)),
        "reversed": ((n, n), lambda w: w[::-1]),
        "symmetric": ((n, n), lambda w: w + w.T),
        "scaled": ((n, n), lambda w: w * 0.5 - 0.125),
        "normalized": ((n, n), lambda w: w / jnp.sqrt(1 + jnp.sum(w * w, 0))),
        "low_rank": ((n, 1), lambda w: w @ w.T),
        "padded": ((n - 1, n - 1), lambda w: jnp.pad(w, ((1, 0), (0, 1)))),
        "tiled": ((n, n // 2), lambda w: jnp.concatenate([w, -w], 1)),
        "broadcast": ((1, n), lambda w: jnp.broadcast_to(w, (n, n))),
        "diagonal": ((n,), jnp.diag),
        "stopped": ((n, n), lambda w: w + lax.stop_gradient(w)),
    }
    shape, view = forms.get(b.pick("form", ["plain"] * 12 + list(forms)), ((n, n), None))
    dtype = b.random.choice([np.float32] * 10 + [jnp.bfloat16, np.float16])
    name = b.weight(*shape, dtype=dtype, rank=None if view else 3)
    return lambda p: view(wide(p[name])) if view else wide(p[name])


def dense(b):
    w, bias = matrix(b), b.weight(*b.pick("bias", [(b.width,), (), (1, 1, b.width), (1,)]))
    return lambda p, x: jnp.tanh(x @ w(p) + wide(p[bias]))


def feed_forward(b):
    hidden = b.pick("hidden", [0, 1, 5, 8, 16])
    up, down = b.weight(b.width, hidden, rank=3), b.weight(hidden, b.width, rank=3)
    lay_out = b.constraint(3)
    return lambda p, x: x + lay_out(jax.nn.silu(x @ wide(p[up]))) @ wide(p[down])


def flattened(b):
    """The batch dimension is merged with another, or is not the first."""
    w, how = matrix(b), b.pick("how", ["merged", "minor", "last"])

    def run(p, x):
        if how == "merged":
            return jnp.sin(x.reshape(-1, b.width) @ w(p)).reshape(x.shape)
        if how == "last":
            return jnp.sin(jnp.einsum("ij,jlr->ilr", w(p), x.T)).T
        y = jnp.sin(x.swapaxes(0, 1).reshape(-1, b.width) @ w(p))
        return y.reshape(b.length, -1, b.width).swapaxes(0, 1)

    return run


def attention(b):
    name = b.weight(b.width, 3, 2, b.width // 2)

    def run(p, x):
        q, k, v = jnp.einsum("rlw,wthd->trlhd", x, wide(p[name]))
        scores = jax.nn.softmax(jnp.einsum("rlhd,rmhd->rhlm", q, k))
        return x + jnp.einsum("rhlm,rmhd->rlhd", scores, v).reshape(x.shape)

    return run


def constrained(b):
    lay_out = b.constraint(3, ("rule", "own"))
    return lambda p, x: lay_out(x)


def _indices(x, count):
    """They depend on the example, and on no value that rounding could change."""
    rows, length = (lax.broadcasted_iota(jnp.int32, x.shape[:2], i) for i in range(2))
    return (rows * rows + 3 * length) % count


def lookup(b):
    count = b.pick("entries", [1, 5, 8])
    table, is_tied = b.weight(count, b.width, rank=3), b.flag("tied")
    mode = b.pick("mode", ["clip", "fill", "wrap"])

    def run(p, x):
        ids = p["ids"][: len(x)] if len(x) <= len(p["ids"]) else _indices(x, 9)
        fill = {"fill_value": 0} if mode == "fill" else {}
        x = x + jnp.take(wide(p[table]), ids, axis=0, mode=mode, **fill)
        return jax.nn.softmax(x @ wide(p[table]).T) @ wide(p[table]) + x if is_tied else x

    b.traits.add("coupled")
    return run


def experts(b):
    name = b.weight(4, b.width, b.width)
    b.traits.add("coupled")
    return lambda p, x: jnp.tanh(jnp.einsum("rli,rlio->rlo", x, wide(p[name])[_indices(x, 4)]))


def scatter(b):
    name, how = b.weight(4, b.width), b.pick("how", ["add", "set", "segments", "along", "slice"])

    def run(p, x):
        w, ids = wide(p[name]), _indices(x, 4)
        if how == "add":
            return x + jnp.tanh(w.at[ids].add(x / len(x)))[ids]
        if how == "set":
            return x.at[jnp.arange(len(x)), ids[:, 0] % b.length].set(w[ids[:, 0]])
        if how == "segments":
            sums = jax.ops.segment_sum(x.reshape(-1, b.width), ids.ravel(), 3)
            return x * jnp.sin(sums * w[:3] / len(x)).sum(0)
        if how == "along":
            return jnp.take_along_axis(x * w[0], ids[..., None] % b.length, axis=1)
        return lax.dynamic_update_slice(x, w[None, :1], (ids[-1, -1], 0, 0))

    b.traits.add("coupled")
    return run


def coupled(b):
    """Each example's result depends on the others."""
    ways = {
        "batch_norm": lambda x: (x - x.mean(0)) * lax.rsqrt(x.var(0) + 0.5),
        "contrastive": lambda x: jnp.einsum(
            "rs,slw->rlw", jax.nn.softmax(jnp.einsum("rlw,slw->rs", x, x) / x[0].size), x
        ),
        "rolled": lambda x: x + jnp.roll(x, 1, 0) / 2,
        "reversed": lambda x: x * x[::-1],
        "running_sum": lambda x: jnp.cumsum(x, 0) / len(x),
        "first": lambda x: x - x[:1] / 2,
        "gram": lambda x: x @ jnp.einsum("rli,rlj->ij", x, x) / x.size,
    }
    way, gain = ways[b.pick("how", list(ways))], b.weight(b.width)
    b.traits.add("coupled")
    return lambda p, x: way(x * (1 + wide(p[gain])))


def _image(b):
    """Functions to an NHWC image and back, and its number of channels."""
    how = b.pick("image", ["line", "plane", "rows", "columns"])
    if how in ("rows", "columns"):
        b.traits.add("coupled")
    if how == "rows":
        return lambda x: x[None], lambda y, _: y[0], b.width
    if how == "columns":
        return lambda x: x.swapaxes(0, 1)[:, None], lambda y, _: y[:, 0].swapaxes(0, 1), b.width
    channels = b.width if how == "line" else 2
    return lambda x: x.reshape(len(x), b.length, -1, channels), jnp.reshape, channels


def _resized(y, shape):
    for axis in (1, 2):
        y = jnp.repeat(y, -(-shape[axis] // y.shape[axis]), axis)
    return y[:, : shape[1], : shape[2]]


def _convolve(b, channels):
    """A function of an image and a kernel, and the kernel's shape."""
    groups = b.pick("groups", [1, 1, 2, channels])
    window = b.pick("window", [(3, 3), (2, 1), (1, 1), (4, 2)])
    kind = b.pick("kind", ["plain", "plain", "strided", "transposed", "dilated"])
    strides, spread, dilation = (
        (2, 2) if kind == x else (1, 1) for x in ("strided", "transposed", "dilated")
    )
    padding = [(n - 1, 0) for n in window] if kind == "transposed" else "SAME"
    layout = ("NHWC", "HWIO", "NHWC")

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, spread, dilation, layout, groups
        )

    return convolve, (*window, channels // groups, channels)


def convolution(b):
    to_image, back, channels = _image(b)
    convolve, shape = _convolve(b, channels)
    name, before, after = b.weight(*shape, rank=4), b.constraint(4), b.constraint(4)

    def run(p, x):
        image = before(to_image(x))
        return back(_resized(jnp.tanh(after(convolve(image, wide(p[name])))), image.shape), x.shape)

    return run


def convolution_by_example(b):
    channels = b.pick("channels", [1, 2, b.width])
    convolve, shape = _convolve(b, channels) if channels > 1 else _convolve_one(b)
    how, lay_out = b.pick("kernels", ["modulated", "predicted", "shared_image"]), b.constraint(4)
    name = b.weight(*shape) if how != "predicted" else b.weight(b.width, *shape)

    def run(p, x):
        images, style = lay_out(x.reshape(len(x), b.length, -1, channels)), x.mean(1)
        if how == "predicted":
            kernels = jnp.tensordot(style, wide(p[name]), 1)
        else:
            kernels = wide(p[name]) * (1 + style[:, 0].reshape(-1, 1, 1, 1, 1))
        if how == "shared_image":
            y = jax.vmap(convolve, (None, 0))(images.mean(0, keepdims=True), kernels)
        else:
            y = jax.vmap(convolve)(images[:, None], kernels)
        return _resized(jnp.tanh(y[:, 0]), images.shape).reshape(x.shape)

    b.traits.add("coupled")
    return run


def _convolve_one(b):
    def convolve(x, kernel):
        return jax.scipy.signal.convolve2d(jnp.pad(x[0, ..., 0], 1), kernel[..., 0, 0], "valid")[
            None, ..., None
        ]

    return convolve, (3, 3, 1, 1)


def pooling(b):
    to_image, back, _ = _image(b)
    how, before, after = b.pick("how", ["sum", "max"]), b.constraint(4), b.constraint(4)
    window = (1, *b.pick("window", [(2, 2), (3, 3), (3, 1)]), 1)
    strides = (1, *b.pick("strides", [(1, 1), (2, 2), (2, 1)]), 1)
    gain = b.weight(b.width)

    def run(p, x):
        image = before(to_image(x * (1 + wide(p[gain]))))
        if how == "sum":
            y = lax.reduce_window(image, 0.0, lax.add, window, strides, "SAME") / 4
        else:  # The ramp settles ties, which rounding would otherwise decide.
            ramp = jnp.sin(jnp.arange(image.size, dtype=jnp.float32)).reshape(image.shape)
            y = lax.reduce_window(image + ramp, -jnp.inf, lax.max, window, strides, "SAME")
        return back(_resized(after(y), image.shape), x.shape)

    b.traits.add("coupled")
    return run


def complex_dense(b):
    name, how = b.weight(b.width, b.width, dtype=np.complex64), b.pick("how", ["lift", "batch"])
    is_conjugated = b.flag("conjugated")

    def run(p, x):
        z = x * p["phases"][: len(x)] if how == "batch" else lax.complex(x, jnp.cos(x))
        z = z @ (p[name].conj().T if is_conjugated else p[name])
        return jnp.tanh(z.real + z.imag / 2)

    b.traits.add("coupled")
    return run


def complex_gain(b):
    name = b.weight(b.width, dtype=np.complex64)
    return lambda p, x: x + (jnp.exp(1j * x) * p[name]).imag


def quantized(b):
    """Integer and boolean leaves."""
    levels, mask = b.weight(b.width, b.width, dtype=np.int8), b.weight(b.width, dtype=bool)
    order, scale = b.weight(b.width, dtype=np.int32), b.weight(b.width)

    def run(p, x):
        y = jnp.where(p[mask], x, x[..., p[order]])
        return jnp.sin(y @ (wide(p[levels]) * wide(p[scale])) / 2)

    return run


def unused(b):
    b.weight(*b.pick("shape", [(), (0,), (b.width, b.width), (0, b.width), (7, 3)]))
    return lambda p, x: x


SIMPLE = [dense] * 5 + [feed_forward, convolution, constrained] * 2
SIMPLE += [flattened, attention, lookup, experts, scatter, coupled, convolution_by_example]
SIMPLE += [pooling, complex_dense, complex_gain, quantized, unused]
