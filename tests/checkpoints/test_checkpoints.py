import contextlib
import json
import resource
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.checkpoints import Checkpoints, load
from jshard.checkpoints.checksums import are_finite, checksums
from jshard.checkpoints.manifest import VERSION, read_manifest
from tests.helpers import (
    COMPILATIONS,
    ROOT,
    assert_close,
    mlp,
    mlp_loss,
    random,
    regression_batches,
    stack,
)

ADAM = optax.adam(0.01)
# When one read or write fails, Orbax drops the rest, and they complain as they are collected.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def plan_on(params, zero=3, **sizes):
    mesh = jshard.make_mesh(**sizes, devices=jax.devices()[: np.prod([1, *sizes.values()])])
    stacked = ["layers/**"] if isinstance(params["layers"], dict) else None
    return jshard.make_plan(params, mesh, {"**/w": P(None, "model")}, zero=zero, stacked=stacked)


def filled(like):
    """A state in which no two numbers are alike, made without compiling."""
    leaves, structure = jax.tree.flatten(like)
    values = (random(x.size, seed=i, scale=9).reshape(x.shape) for i, x in enumerate(leaves))
    return structure.unflatten(
        jax.device_put(np.abs(value).astype(x.dtype), x.sharding)
        for value, x in zip(values, leaves, strict=True)
    )


def at_step(state, step):
    return state.replace(step=jax.device_put(np.int32(step), state.step.sharding))


def save(folder, state, *steps, **options):
    with Checkpoints(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(at_step(state, step), info={"position": 8 * step})


def names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


@pytest.fixture(scope="module")
def state():
    return filled(jshard.abstract_state(mlp(2), ADAM, plan_on(mlp(2), data=4, model=2)))


@pytest.fixture(scope="module")
def two_saves(tmp_path_factory, state):
    folder = tmp_path_factory.mktemp("saved")
    save(folder, state, 1, 2)
    return folder


@pytest.fixture
def folder(two_saves, tmp_path):
    return shutil.copytree(two_saves, tmp_path / "copy")


def test_a_resumed_run_is_bit_identical_and_compiles_nothing(tmp_path):
    def noisy_loss(params, batch, key):
        return mlp_loss(params, {**batch, "x": batch["x"] + jax.random.normal(key, (32, 32))})

    plan, key = plan_on(mlp(1), data=2), jax.random.key(7)
    step = jax.jit(jshard.make_train_step(noisy_loss, ADAM, plan, rng=key), donate_argnums=0)
    first, *rest = (jshard.shard_batch(batch, plan) for batch in regression_batches())
    like = jshard.abstract_state(mlp(1), ADAM, plan)
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.restore(like) is None
        straight, _ = step(jshard.init_state(mlp(1), ADAM, plan), first)
        checkpoints.save(straight, info={"position": 32}, rng=key)
        for batch in rest:  # These donate the state while it is being written.
            straight, _ = step(straight, batch)
    restored, before = load(tmp_path, like), COMPILATIONS["jit(train_step)"]
    assert (restored.step, restored.info, restored.rng) == (1, {"position": 32}, key)
    resumed = restored.state
    for batch in rest:
        resumed, _ = step(resumed, batch)
    assert_close(resumed, straight, atol=0)
    assert COMPILATIONS["jit(train_step)"] == before


@pytest.mark.parametrize("layout", [{"data": 2, "model": 2, "zero": 1}, {"zero": 0}])
def test_any_mesh_and_stage(two_saves, state, layout):
    like = jshard.abstract_state(mlp(2), ADAM, plan_on(mlp(2), **layout))
    restored = load(two_saves, like).state
    assert_close(restored, at_step(state, 2), atol=0)
    assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding == y.sharding, restored, like))


@pytest.mark.parametrize("tx", [ADAM, optax.adafactor(0.1, min_dim_size_to_factor=8)])
def test_layers_are_stacked_and_unstacked(tmp_path, tx):
    listed, stacked = (
        jshard.abstract_state(params, tx, plan_on(params, data=2))
        for params in (mlp(3), stack(mlp(3)))
    )
    start = jax.tree.map(lambda x: x * 0 if x.shape == (1,) else x, at_step(filled(listed), 1))
    save(tmp_path / "listed", start, 1)
    middle = load(tmp_path / "listed", stacked).state
    assert_close(middle.params, stack(start.params), atol=0)
    save(tmp_path / "stacked", middle, 1)
    assert_close(load(tmp_path / "stacked", listed).state, start, atol=0)


def test_padding_is_left_out_and_comes_back_as_zeros(tmp_path):
    def init():
        return jshard.models.create("llama-tiny", vocabulary=101, layers=1, width=16)

    mesh = jshard.make_mesh(data=2, model=4)
    plan = jshard.make_plan(init, mesh, jshard.models.rules("llama-tiny"))
    state = filled(jshard.abstract_state(init, ADAM, plan))
    save(tmp_path, state, 1)
    stored = read_manifest(tmp_path / "step-00000001").arrays
    shapes = [entry["shape"] for name, entry in stored.items() if "embed" in name or "lm_" in name]
    assert shapes == [[101, 16], [16, 101]] * 3
    embedding = np.array(state.params.embed.embedding[...])
    embedding[101:] = 0
    restored = load(tmp_path, state).state
    np.testing.assert_array_equal(restored.params.embed.embedding[...], embedding)


def every_kind():
    params = {
        "layers": [{"w": np.arange(16, dtype=np.float32).reshape(4, 4) + i} for i in range(2)],
        "a.b ~é": jnp.full(3, 1.5, jnp.bfloat16),
        "mask": np.array([True, False]),
        "empty": np.zeros((0, 2), np.float32),
        "keys": jax.random.split(jax.random.key(3)),
    }
    return jshard.init_state(params, ADAM, plan_on(params, data=2))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_checkpoint_of_each_version_loads(version):
    expected = at_step(every_kind(), 5)
    restored = load(
        ROOT / f"tests/fixtures/checkpoint_v{version}", expected, frozen=lambda: expected.params
    )
    assert_close(restored.state, expected, atol=0)
    assert (restored.info, restored.rng) == ({"position": 40}, jax.random.key(7))


def test_inside_an_explicit_mesh(tmp_path, state):
    with jax.set_mesh(jax.make_mesh((1, 4, 2), ("replica", "data", "model"))):
        save(tmp_path, state, 1)
        restored = load(tmp_path, state)
    assert_close(restored.state, at_step(state, 1), atol=0)


def test_the_weights_alone_and_an_earlier_step(two_saves, state):
    restored = load(two_saves, state.replace(opt_state=None), step=1)
    assert_close(restored.state, at_step(state, 1).replace(opt_state=None), atol=0)
    with pytest.raises(jshard.ShardingError, match=r"no checkpoint of step 3\. It has steps 1, 2"):
        load(two_saves, state, step=3)


def test_only_the_last_few_are_kept_and_none_is_overwritten(folder, state):
    (folder / "step-00000003.partial").mkdir()  # as a kill leaves it
    save(folder, state, 3, 4, 4, keep=3)
    assert names(folder) == ["step-00000002", "step-00000003", "step-00000004"]
    with pytest.raises(jshard.ShardingError, match="already has step 4"):
        save(folder, state, 4)


def largest_file(path):
    return max((x for x in path.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)


def flip_a_bit_of(path, value):
    (file,) = {x for x in path.rglob("d/*") if value.tobytes() in x.read_bytes()}
    content = bytearray(file.read_bytes())
    content[content.index(value.tobytes())] ^= 1
    file.write_bytes(content)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "bit": lambda path, state: flip_a_bit_of(path, np.asarray(state.params["layers"][0]["w"])[0]),
    "cut": lambda path, _: largest_file(path / "ocdbt.process_0").write_bytes(b"x"),
    "gone": lambda path, _: shutil.rmtree(path / "ocdbt.process_0"),
    "no index": lambda path, _: (path / "manifest.ocdbt").unlink(),
    "no manifest": lambda path, _: (path / "jshard.json").write_text(""),
    "position": lambda path, _: edit(path / "jshard.json", '"position": 16', '"position": 17'),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, kind):
    state = filled(jshard.abstract_state(mlp(1), ADAM, plan_on(mlp(1))))
    save(tmp_path, state, 1, 2)
    DAMAGE[kind](tmp_path / "step-00000002", state)
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        with pytest.warns(jshard.ShardingWarning, match="step-00000002 is damaged"):
            restored = checkpoints.restore(state)
        assert_close(restored.state, at_step(state, 1), atol=0)
        checkpoints.save(at_step(state, 2))
    assert names(tmp_path) == ["step-00000002", "step-00000002.damaged"]


def test_with_no_whole_checkpoint_left_nothing_starts_again_silently(tmp_path, state):
    (tmp_path / "step-00000009").mkdir()
    with Checkpoints(tmp_path) as checkpoints, pytest.raises(ValueError, match="No whole one"):
        checkpoints.restore(state)


def test_the_checksum_sees_what_a_plain_sum_would_miss():
    x = random(4, 4)
    variants = [x, x[::-1], x.T, x * np.float32([-1, -1, 1, 1]), np.zeros_like(x)]
    assert len(set(checksums(dict(enumerate(map(jnp.asarray, variants)))).values())) == 5


def test_one_shard_that_is_not_finite_is_found(state):
    w = state.params["layers"][0]["w"]
    spoiled = np.array(w)
    spoiled[31, 31] = np.inf
    assert (are_finite([w]), are_finite([w, jax.device_put(spoiled, w.sharding)])) == (True, False)


@pytest.mark.parametrize(
    ("params", "tx", "message"),
    [
        (mlp(3), ADAM, "it lacks params/layers/2/b"),
        (stack(mlp(3)), ADAM, "it lacks params/layers/b"),
        (mlp(2, width=16), ADAM, r"its params/layers/0/b is float32 \(32,\), not float32 \(16,\)"),
        (mlp(2), optax.sgd(0.1), "it also has opt_state/0/count"),
    ],
)
def test_another_model_or_optimizer_is_refused(two_saves, params, tx, message):
    with pytest.raises(jshard.ShardingError, match=f"different model or optimizer: {message}"):
        load(two_saves, jshard.abstract_state(params, tx, plan_on(params)))


def test_a_newer_format_is_refused_rather_than_passed_over(folder, state):
    (folder / "step-00000002/jshard.json").write_text(json.dumps({"version": VERSION + 1}))
    with pytest.raises(jshard.ShardingError, match="Upgrade jshard"):
        load(folder, state)


def test_a_folder_has_one_writer_and_any_number_of_readers(folder, state):
    with Checkpoints(folder):
        with pytest.raises(jshard.ShardingError, match="still alive"):
            Checkpoints(folder)
        assert load(folder, state).step == 2


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_fails_leaves_the_last_checkpoint_and_names_it(tmp_path):
    params = mlp(1, width=1024)
    state = filled(jshard.abstract_state(params, ADAM, plan_on(params)))
    save(tmp_path, state, 1, keep=1)
    message = r"Cannot save step 2 .*: File too large\. The last whole checkpoint is of step 1"
    with pytest.raises(jshard.ShardingError, match=message), files_limited_to(2**21):
        save(tmp_path, state, 2, keep=1)
    assert names(tmp_path) == ["step-00000001"]
    assert_close(load(tmp_path, state).state, at_step(state, 1), atol=0)
