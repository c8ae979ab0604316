import functools
import types

import jax
import jax.numpy as jnp
import pytest

import jshard
from jshard.hardware import measure, timing
from tests.inspection.gpus import array, h100s


def test_rates_follow_from_the_timings_and_leave_out_the_dispatch(monkeypatch):
    clock, dispatch = types.SimpleNamespace(now=0.0), 1e-3
    costs = {measure.matmul: 1e-3, measure.copy: 2e-3, measure.attention: 4e-3}

    def chain(operation, mesh, count):
        def run(x, y):
            gather = 1e-4 + (1e-3 if x.size > 2**10 else 0)
            clock.now += dispatch + count * costs.get(getattr(operation, "func", operation), gather)

        return run

    monkeypatch.setattr(timing, "chain", chain)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    found = jshard.measure_hardware(jax.devices()[:4])
    assert found.matmul_flops == pytest.approx(2 * 256**3 / 1e-3)
    assert found.memory_bandwidth == pytest.approx(2 * 2**20 / 2e-3)
    assert found.attention_flops == pytest.approx(3.5 * 2 * 128**2 * 2 * 32 / 4e-3)
    assert (found.collective_latency, found.gpus_per_host) == (pytest.approx(1e-4), 4)
    assert found.host_bandwidth == pytest.approx(2**19 * 3 / 4 / 1e-3)
    assert found.network_bandwidth == jshard.HARDWARE["h100"].network_bandwidth


@pytest.mark.cuda
@pytest.mark.each_jax
def test_on_a_gpu_each_call_is_run_and_little_else():
    mesh = h100s(data=2)

    def report(operation, shape, count=3):
        x = array(mesh, shape, "data", dtype=jnp.bfloat16)
        return jshard.inspect(timing.chain(operation, mesh, count), x, x)

    def busy_ms(found):
        return found.step_ms - found.launch_ms

    gpu = jshard.HARDWARE["h100"]
    short, long = (busy_ms(report(measure.matmul, (2 * 8192, 8192), count)) for count in (1, 3))
    matmul = 2 * 8192**3 / gpu.matmul_flops + 4e-6  # and its tiles' fill and drain
    assert long - short == pytest.approx(2 * matmul * 1e3, rel=1e-3)
    copies = report(measure.copy, (2 * 2**28,))
    assert busy_ms(copies) == pytest.approx(3 * 4 * 2**28 / gpu.memory_bandwidth * 1e3, rel=1e-3)
    gathers = report(functools.partial(measure.all_gather, "data"), (2 * 2**20,))
    assert gathers.received_bytes("all-gather") == 3 * 2 * 2**20
    if jax.__version_info__ < (0, 12):  # Later ones compile cuDNN's kernel only on a GPU.
        attend = functools.partial(measure.attention, implementation="cudnn")
        found = report(attend, (4, 4096, 16, 128))
        flops = 3 * 3.5 * 2 * 2 * 4096**2 * 16 * 128
        assert found.compute_ms["attention"] == pytest.approx(flops / gpu.attention_flops * 1e3)
        assert found.compute_ms["other"] < 0.02 * found.step_ms
