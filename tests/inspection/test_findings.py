"""Each finding, provoked by a step that has the fault and absent from one that does not."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from jshard.hardware.capabilities import default_dtype
from jshard.scripts.overlap_table.__main__ import inspect_by_hand
from tests.helpers import python
from tests.inspection.gpus import array, h100s, job, report

pytestmark = pytest.mark.cuda

N = 2048


def codes(step, *args):
    return {finding.code for finding in jshard.inspect(step, *args).findings}


def pin(x, mesh, *spec):
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def test_an_fp32_gather():
    mesh = h100s(data=8)
    args = array(mesh, (N, N), "data", dtype=jnp.float32), array(mesh, (N, N), "data")

    def step(w, x):
        whole = jax.lax.optimization_barrier(pin(w, mesh))
        return w, x @ whole.astype(x.dtype)

    assert codes(step, *args) == {"fp32-gather"}
    assert codes(lambda w, x: step(pin(w.astype(x.dtype), mesh, "data"), x), *args) == set()


def test_textbook_zero_1_gathers_in_fp32_with_nothing_to_hide_behind():
    found = inspect_by_hand(job(layers=2, zero=1))
    assert "fp32-gather" in {finding.code for finding in found.findings}
    gathers = [c for c in found.collectives if c.kind == "all-gather"]
    assert sum(c.exposed_ms for c in gathers) > 0.5 * sum(c.ms for c in gathers)


def test_an_fp32_matmul_is_traced_to_its_line():
    mesh = h100s(data=8)
    x, table = array(mesh, (N, 64), "data"), array(mesh, (64, 64), dtype=jnp.float32)

    def step(w, x, table):
        return w, (x @ w) @ table

    [finding] = jshard.inspect(step, array(mesh, (64, 64)), x, table).findings
    assert finding.code == "fp32-matmul"
    assert finding.places[0].endswith(f"test_findings.py:{step.__code__.co_firstlineno + 1}")
    assert codes(step, table, array(mesh, (N, 64), "data", dtype=jnp.float32), table) == set()


def test_a_gather_of_a_whole_stack():
    mesh = h100s(data=8)
    args = array(mesh, (6, N, N), None, "data"), array(mesh, (N, N), "data")

    def step(stack, x):
        return jax.lax.scan(lambda x, w: (x @ pin(w, mesh), None), x, stack)[0]

    assert codes(lambda stack, x: step(pin(stack, mesh), x), *args) == {"stack-gather"}
    assert codes(step, *args) == set()


def test_an_all_reduce_where_a_reduce_scatter_would_do():
    mesh = h100s(data=8)
    x = array(mesh, (8 * N, N), "data")

    def clipped_then_sliced(_, x):
        gradient = pin(x.T @ x, mesh)
        return pin(gradient, mesh, "data") / jnp.abs(gradient).max()

    assert codes(clipped_then_sliced, x, x) == {"all-reduce-then-slice"}
    assert codes(lambda _, x: pin(x.T @ x, mesh, "data"), x, x) == set()
    assert codes(lambda _, x: pin(x.T @ x, mesh), x, x) == set()


def test_only_an_unplanned_all_to_all():
    mesh = h100s(data=8)
    x = array(mesh, (N, N), "data")
    planned = jax.shard_map(
        lambda x: jax.lax.all_to_all(x, "data", 1, 0, tiled=True),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P(None, "data"),
    )
    assert codes(lambda x: pin(x * 2, mesh, None, "data"), x) == {"all-to-all"}
    found = jshard.inspect(planned, x)
    assert ([c.kind for c in found.collectives], found.findings) == (["all-to-all"], ())


def test_involuntary_full_rematerialization_every_time_it_is_asked():
    mesh = h100s(replica=2, data=2, model=2)
    x = array(mesh, (N, N), ("replica", "data"))
    step = jax.jit(lambda _, x: pin(x * 2, mesh, None, "model"))
    for _ in range(2):
        assert "full-rematerialization" in codes(step, (), x)


def test_large_replicated_state_of_a_users_own_step():
    mesh, tx = h100s(data=8), optax.adam(0.1)
    w, x = array(mesh, (N, N), "data"), array(mesh, (N, N), "data")
    moments = jax.tree.map(
        lambda s: array(mesh, s.shape, dtype=s.dtype), jax.eval_shape(tx.init, w)
    )

    def step(w, opt_state, x):
        return tx.update(jax.grad(lambda w: jnp.sin(x @ w).sum())(w), opt_state)

    found = jshard.inspect(step, w, moments, x)
    [finding] = [finding for finding in found.findings if finding.code == "replicated-state"]
    assert finding.places == ("*/mu, 8.0 MiB", "*/nu, 8.0 MiB")
    assert (found.memory["weights"], found.memory["optimizer_state"]) == (N * N // 4, 4 * N * N + 4)


def test_a_step_that_does_not_fit():
    found = report({"data": 2}, scan=True, batch=16)
    assert found.fits is False
    assert [finding.code for finding in found.findings] == ["out-of-memory"]
    assert "GiB. No." in str(found)


@pytest.mark.parametrize("name", jshard.HARDWARE)
def test_a_matmul_and_its_collective_on_each_kind_of_cluster(name):
    mesh = jshard.make_mesh(data=2, model=8, devices=jshard.absent_devices(name, 16))
    half = functools.partial(array, mesh, dtype=default_dtype(jshard.HARDWARE[name]))
    w, x = half((8192, 8192), "data", "model"), half((16384, 8192), "data")
    found = jshard.inspect(lambda w, x: x @ pin(w, mesh, None, "model"), w, x)
    gpu, [gather] = jshard.HARDWARE[name], found.collectives
    matmul = 2 * 8192**2 * 1024 / gpu.matmul_flops + 4e-6  # and its tiles' fill and drain
    assert found.compute_ms["matmul"] == pytest.approx(matmul * 1e3)
    assert (gather.axes, gather.bytes, gather.count) == (("data",), 8192 * 1024 * 2, 1)
    assert found.exposed_ms == pytest.approx(0.03 + 8192 * 1024 / gpu.network_bandwidth * 1e3)


def test_the_command(tmp_path):
    command = ["-m", "jshard", "inspect", "--model", "gpt2", "--layers", 1, "--hardware", "h100"]
    files = ["--hlo", tmp_path / "step.hlo", "--trace", tmp_path / "trace.json"]
    result = python(*command, *files, "--json", "--fail-on-findings")
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    found = json.loads(result.stdout)
    assert found["peak_bytes"] == sum(found["memory"].values())
    assert found["basis"]["times"] == "predicted"
    assert "is_scheduled=true" in (tmp_path / "step.hlo").read_text()
    spans = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in e
    ]
    waiting = sum(span["dur"] for span in spans if span["tid"] == 2)
    end = max(span["ts"] + span["dur"] for span in spans)
    np.testing.assert_allclose(
        [waiting, end], [found["exposed_ms"] * 1e3, found["step_ms"] * 1e3], atol=0.1
    )

    result = python(*command, "--zero", 0, "--fail-on-findings")
    assert result.returncode == 1
    assert all(text in result.stdout for text in ("replicated-state", "Fix:", "(predicted)", "█"))


def test_a_step_within_the_trainers_allocation_is_compiled_as_if_memory_were_ample():
    def loss(params, x):
        for w in params:
            x = jnp.square(jax.nn.relu(x @ w))
        return x.sum()

    def peak(memory):
        hardware = dataclasses.replace(jshard.HARDWARE["h100"], memory_bytes=int(memory))
        mesh = jshard.make_mesh(devices=jshard.absent_devices(hardware, 1))
        step, weights = jax.jit(jax.grad(loss)), [array(mesh, (512, 512))] * 16
        return jshard.inspect(step, weights, array(mesh, (2**16, 512))).peak_bytes

    ample = peak(2**36)
    assert peak(ample / 0.8) == ample > peak(ample / 0.99)
