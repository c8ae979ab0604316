import dataclasses
import json
from pathlib import Path

import jax
import pytest

import jshard
from jshard.hardware.profiles import find_hardware

FIXTURES = Path(__file__).parents[1] / "fixtures"
H100 = jshard.HARDWARE["h100"]


def test_a_profile_of_version_1_opens_and_one_may_name_only_what_differs(tmp_path):
    saved = json.loads((FIXTURES / "hardware_v1.json").read_text())
    opened = json.loads(find_hardware(FIXTURES / "hardware_v1.json").to_json())
    assert opened == {**saved, "version": 2, "chip": {**saved["chip"], "capability_minor": 0}}
    (tmp_path / "ours.json").write_text('\ufeff{"base": "a100", "memory_bytes": 4e10}', "utf-8")
    ours = dataclasses.replace(jshard.HARDWARE["a100"], name="ours", memory_bytes=4 * 10**10)
    assert find_hardware(str(tmp_path / "ours.json")) == ours


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"matmul_flop": 1}', "nearest are matmul_flops"),
        ('{"matmul_flops": "1"}', "cannot be '1'"),
        ('{"matmul_flops": 0}', "positive"),
        ('{"matmul_flops": NaN}', "positive"),
        ('{"gpus_per_host": 2.5}', "cannot be 2.5"),
        ('{"gpus_per_host": true}', "cannot be True"),
        ('{"base": "v100"}', "not one of"),
        ('{"version": 3}', "version 3"),
        ("[]", "not a JSON object"),
        (" " * 2**17, "longer than"),
    ],
    ids=range(10),
)
def test_a_bad_profile_is_named(tmp_path, text, message):
    (tmp_path / "gpu.json").write_text(text)
    with pytest.raises(jshard.ShardingError, match=f"gpu.json.*{message}"):
        find_hardware(tmp_path / "gpu.json")


def test_measured_rates_follow_from_the_timings(monkeypatch):
    times = iter([1e-3, 2e-3, 1e-4, 1.1e-3])
    monkeypatch.setattr("jshard.hardware.measure._seconds", lambda *_: next(times))
    found = jshard.measure_hardware(jax.devices()[:4])
    assert found.matmul_flops == pytest.approx(2 * 256**3 / 1e-3)
    assert found.memory_bandwidth == pytest.approx(2 * 2**20 / 2e-3)
    assert (found.collective_latency, found.gpus_per_host) == (1e-4, 4)
    assert found.host_bandwidth == pytest.approx(2**19 * 3 / 4 / 1e-3)
    assert found.network_bandwidth == H100.network_bandwidth
