import dataclasses
import json
from pathlib import Path

import pytest

import jshard
from jshard.hardware.profiles import find_hardware

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_profile_of_version_1_opens_and_one_may_name_only_what_differs(tmp_path):
    saved = json.loads((FIXTURES / "hardware_v1.json").read_text())
    opened = json.loads(find_hardware(FIXTURES / "hardware_v1.json").to_json())
    assert opened == {
        **saved,
        "version": 2,
        "contention": 0,
        "pcie_bandwidth": 50e9,
        "chip": {**saved["chip"], "capability_minor": 0},
    }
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


@pytest.mark.parametrize("name", jshard.HARDWARE)
def test_each_card_survives_its_file(tmp_path, name):
    (tmp_path / "gpu.json").write_text(jshard.HARDWARE[name].to_json())
    assert find_hardware(tmp_path / "gpu.json") == jshard.HARDWARE[name]
