import functools
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P

import jshard
from jshard.nn import attention, cross_entropy, self_attention
from jshard.nn.self_attention.kernels import plain_attention
from tests.helpers import assert_close, assert_matches_plain_run, random
from tests.inspection.gpus import array, h100s

DOCUMENTS = np.array([[0, 0, 0, 1, 1], [3, 4, 4, 4, 4]])
KEY_DOCUMENTS = np.array([[0, 1, 0, 1, 7, 7, 0], [4, 4, 4, 4, 4, 7, 7]])  # None is 3.
CASES = {
    "full": (5, {}),
    "causal": (5, {"causal": True, "scale": 0.7}),
    "window": (5, {"causal": True, "window": 2, "documents": DOCUMENTS}),
    "both ways": (5, {"window": 2, "documents": DOCUMENTS}),
    "cache": (7, {"causal": True, "window": 6}),
    "cross": (7, {"documents": (DOCUMENTS, KEY_DOCUMENTS)}),
    "causal pair": (5, {"causal": True, "documents": (DOCUMENTS, DOCUMENTS[:, ::-1])}),
}


def textbook(q, k, v, causal=False, window=99, documents=None, scale=None):
    seen = np.ones((len(q), 1, q.shape[1], k.shape[1]), bool)
    own, other = documents if isinstance(documents, tuple) else (documents, documents)
    for b, _, i, j in np.ndindex(seen.shape):
        age = i + k.shape[1] - q.shape[1] - j
        is_near = abs(age) < window and (age >= 0 or not causal)
        seen[b, 0, i, j] = is_near and (own is None or own[b, i] == other[b, j])
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = jnp.exp(scores) * seen
    return jnp.einsum("bhij,bjhd->bihd", weights / (weights.sum(-1, keepdims=True) + 1e-12), v)


def inputs(keys, batch=2):
    return random(batch, 5, 4, 8), random(batch, keys, 2, 8), random(batch, keys, 2, 8, seed=1)


def with_gradients(fn, qkv):
    return jax.jit(lambda qkv: (fn(*qkv), jax.grad(lambda x: jnp.sin(fn(*x)).sum())(qkv)))(qkv)


@pytest.fixture
def flash_path(monkeypatch):
    """What is done around cuDNN's kernel, with XLA's in its place."""
    kernel = jax.nn.dot_product_attention

    def checked(q, k, v, mask, implementation, **options):
        assert implementation == "cudnn"
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        assert mask is None or k.shape[1] % 128 != 64  # Before 9.26, that gave NaN.
        return kernel(q, k, v, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", checked)
    monkeypatch.setattr(self_attention, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(self_attention, "suits_flash", lambda *_: True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", ["plain", pytest.param("flash", marks=pytest.mark.slow)])
def test_it_is_the_textbooks(case, path, request):
    if path == "flash":
        request.getfixturevalue("flash_path")
    keys, options = CASES[case]
    found, expected = (
        with_gradients(functools.partial(fn, **options), inputs(keys))
        for fn in (attention, textbook)
    )
    assert_close(found, expected, atol=2e-5)


@pytest.mark.parametrize(("length", "causal"), [(64, True), (63, False)])
def test_a_mask_never_meets_half_a_tile_of_keys(flash_path, length, causal):
    qkv = [random(1, length, 2, 8, seed=i) for i in range(3)]
    options = {"causal": causal, "documents": np.arange(length)[None] // 20}
    found, expected = (
        with_gradients(functools.partial(fn, **options), qkv) for fn in (attention, textbook)
    )
    assert_close(found, expected, atol=2e-5)


def test_a_scale_can_be_learned():
    found, expected = (
        jax.jit(jax.grad(lambda s, f=f: f(*inputs(5), s).sum()))(0.5)
        for f in (
            lambda q, k, v, s: attention(q, k, v, scale=s),
            lambda q, k, v, s: textbook(q * s, k, v, scale=1),
        )
    )
    assert float(found) == pytest.approx(float(expected), rel=1e-4)


def test_single_examples_under_any_order_of_vmap_and_grad(flash_path):
    q, k, v = inputs(5)

    def one(q, documents):  # The keys are not mapped.
        return jnp.sin(attention(q, k[0], v[0], causal=True, documents=documents)).sum()

    shared = (np.stack([x[0]] * 2) for x in (k, v))
    expected = jax.jit(
        jax.grad(lambda q: jnp.sin(textbook(q, *shared, causal=True, documents=DOCUMENTS)).sum())
    )(q)
    assert_close(jax.jit(jax.vmap(jax.grad(one)))(q, DOCUMENTS), expected)
    assert_close(jax.jit(jax.grad(lambda q: jax.vmap(one)(q, DOCUMENTS).sum()))(q), expected)
    assert_close(jax.jit(jax.grad(one))(q[1], DOCUMENTS[1]), expected[1])


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        q, k, v = (linen.DenseGeneral((heads, 8))(x) for heads in (4, 1, 1))
        return attention(q, k, v, causal=True).reshape(*x.shape[:2], -1)


class EquinoxModel(eqx.Module):
    qkv: eqx.nn.Linear

    def __call__(self, x):
        q, k, v = jnp.split(jax.vmap(self.qkv)(x).reshape(len(x), 6, 8), [4, 5], axis=1)
        return attention(q, k, v, causal=True).reshape(len(x), -1)


def model_and_loss(kind):
    x = random(8, 6, 32)
    if kind == "linen":
        model, forward = jax.jit(LinenModel().init)(jax.random.key(0), x), LinenModel().apply
    else:
        model = EquinoxModel(eqx.nn.Linear(32, 48, key=jax.random.key(0)))

        def forward(model, x):
            return jax.vmap(model)(x)

    def loss_fn(params, batch):
        return cross_entropy(forward(params["model"], batch["x"]), params["head"], batch["y"])

    batch = {"x": x, "y": np.arange(48).reshape(8, 6) % 32}
    return {"model": model, "head": random(32, 32, scale=0.2)}, loss_fn, batch


@pytest.mark.parametrize("kind", ["linen", "equinox"])
def test_a_users_model_has_its_heads_and_batch_split_with_no_rule(kind, flash_path):
    params, loss_fn, batch = model_and_loss(kind)
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2))
    kernel = mock.Mock(wraps=self_attention.flash_attention)
    with mock.patch.object(self_attention, "flash_attention", lambda *x, **y: kernel(*x, **y)):
        assert_matches_plain_run(loss_fn, params, optax.sgd(0.5), [batch] * 2, plan)
    assert (2, 6, 2, 8) in [call.args[0].shape for call in kernel.call_args_list]


@pytest.mark.parametrize("kind", ["linen", "equinox"])
def test_explicit_axes(kind):
    params, loss_fn, batch = model_and_loss(kind)
    expected = jax.jit(jax.value_and_grad(loss_fn))(params, batch)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), explicit)):
        placed = jax.device_put(params, P()), jax.device_put(batch, P("data"))
        found = jax.jit(jax.value_and_grad(loss_fn))(*placed)
    assert_close(found, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("case", [*CASES, "vmap"])
def test_gpus_get_the_flash_kernel_and_send_nothing(case):
    keys, options = CASES.get(case, CASES["window"])

    def loss(_, q, k, v):
        if case == "vmap":
            one = functools.partial(attention, causal=True)
            return jax.vmap(lambda *x: one(*x[:3], documents=x[3]))(q, k, v, DOCUMENTS).sum()
        return attention(q, k, v, **options).sum()

    mesh, weights = h100s(data=2, model=2), {"w": jax.ShapeDtypeStruct((), "float32")}
    plan = jshard.make_plan(weights, mesh)
    split = jax.NamedSharding(mesh, P("data", None, "model"))
    qkv = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16, sharding=split) for x in inputs(keys)]
    step = jax.jit(jax.grad(jshard.apply(loss, plan), (1, 2, 3)))
    with mock.patch.object(self_attention, "plain_attention", mock.Mock(plain_attention)) as plain:
        report = jshard.inspect(step, weights, *qkv, plan=plan)
    assert not plain.called
    assert report.compute_ms["attention"] > 0
    assert not report.collectives


@pytest.mark.each_jax
@pytest.mark.cuda
def test_gpus_get_the_flash_kernel_for_latent_attention_with_sinks():
    mesh, sinks = h100s(model=2), {"sinks": jax.ShapeDtypeStruct((4,), "float32")}
    plan, seq = jshard.make_plan(sinks, mesh), 2**15
    qkv = [array(mesh, (1, seq, 4, dim), None, None, "model") for dim in (192, 192, 128)]

    def loss(weights, *qkv):
        return attention(*qkv, causal=True, **weights).sum()

    step = jax.jit(jax.grad(jshard.apply(loss, plan), (0, 1, 2, 3)))
    report = jshard.inspect(step, sinks, *qkv, plan=plan)
    assert report.compute_ms["attention"] > 0 == report.compute_ms.get("matmul", 0)
    assert report.peak_bytes < seq**2


@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        ((5, 8), (5, 8), {}, r"must be \[batch, seq, heads, head_dim\]"),
        ((2, 5, 4, 8), (1, 5, 4, 8), {}, "agree in batch"),
        ((2, 5, 4, 8), (2, 5, 3, 8), {}, "3 heads of k must divide the 4"),
        ((2, 5, 4, 8), (2, 4, 4, 8), {"causal": True}, "as many keys as queries"),
        ((2, 5, 4, 8), (2, 7, 4, 8), {"documents": DOCUMENTS}, "give a pair"),
        ((2, 5, 4, 8), (2, 5, 4, 8), {"window": 0}, "window=0"),
        ((2, 5, 4, 8), (2, 5, 4, 8), {"scale": np.ones(4)}, "one number"),
    ],
)
def test_mistakes_are_named(q, k, options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        attention(random(*q), random(*k), random(*k), **options)
