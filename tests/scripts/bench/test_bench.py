import itertools
import json
import re

import numpy as np
import pytest

from jshard import ShardingError
from jshard.scripts.bench import inputs, results, results_file, runner, timing
from jshard.scripts.bench.case import Case, Row
from jshard.scripts.bench.plot import save_plot
from jshard.scripts.bench.suites import SUITES, WORKLOADS
from tests.helpers import ROOT, python

TINY = {"model": "llama-tiny", "mesh": "data=1", "batch": 2, "seq": 8, "cpu_devices": 1}


def bench(*args):
    return python("-m", "jshard", "bench", *args)


def test_a_step_is_timed_from_one_loss_to_the_next_after_warming_up(monkeypatch):
    now, seconds = [0.0], iter([60, 9, 9, 1, 2, 3, 4, 5, 9])

    def step(tokens):
        def wait():
            now[0] += next(seconds)
            return float(tokens)

        return wait

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    figures = timing.time_training(step, np.arange(timing.batches_needed(5)))
    assert figures == {
        "compile_s": 60,
        "step_ms": 3000,
        "step_ms_p10": pytest.approx(1400),
        "step_ms_p90": pytest.approx(4600),
        "losses": list(range(9)),
    }


def rows_of(*step_ms):
    cases = list(SUITES["gpu"](1, False))
    rows = [
        Row(case, step_ms=ms) if ms else Row(case, "out of memory", "No\x1b[2J room.")
        for case, ms in zip(cases, step_ms, strict=False)
    ]
    return results.compared([results.with_rates(row, 989.4e12) for row in rows])


def test_ratios_are_to_the_faster_peer_and_mfu_is_the_published_one():
    ours, by_hand, torch = rows_of(300, 318, 331)
    assert (ours.speedup, by_hand.speedup) == (pytest.approx(1.06), 1)
    assert torch.tokens_per_s == pytest.approx(4 * 4096 / 0.331)
    assert by_hand.mfu == pytest.approx(0.630, abs=0.001)


def test_a_failed_peer_is_a_row_and_flatters_nobody(tmp_path):
    rows = rows_of(300, None, 331)
    assert [row.speedup for row in rows] == [None] * 3
    text = results.format_results("A title", rows)
    assert "hand-written JAX  out of memory" in text
    assert r"No\x1b[2J room." in text
    save_plot("$ a \\ title $", rows, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_decoding_counts_the_weights_read_against_the_best_copy():
    ours, theirs = [case for case in SUITES["generation"](1, False) if case.part == "batch-1"]
    rows = [
        Row(ours, step_ms=5, prefill_ms=9, copy_bytes_per_s=2e12),
        Row(theirs, step_ms=10, prefill_ms=9, copy_bytes_per_s=3e12),
    ]
    ours, _ = results.compared([results.with_rates(row, 989.4e12) for row in rows])
    weights = 2 * (6_738_415_616 - 32_000 * 4096)
    assert (ours.tokens_per_s, ours.speedup, ours.mfu) == (200, 2, None)
    assert ours.copy_share == pytest.approx(200 * weights / 3e12)
    assert ours.read_bytes_per_s == pytest.approx(200 * (weights + 192.5 * 2**19))


def test_the_loss_gap_sees_a_drift_and_not_noise():
    reference = [2.0] * 100
    assert results.loss_gap([1.9, 2.1] * 50, reference) == pytest.approx(0)
    assert results.loss_gap([2.0] * 70 + [2.1] * 30, reference) == pytest.approx(0.05)
    assert results.loss_gap([2.0] * 99 + [None], reference) is None


@pytest.mark.parametrize(
    ("code", "log", "status"),
    [
        (1, "Traceback\njax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: 9 GiB", "out of memory"),
        (1, "torch.OutOfMemoryError: CUDA out of memory.\n", "out of memory"),
        (1, "error: Out of memory: x\nsubprocess.CalledProcessError: 2", "out of memory"),
        (-9, "", "out of memory"),
        (1, "A try ran out of memory\nModuleNotFoundError: No module named 'torch'", "failed"),
        (-11, "", "failed"),
    ],
)
def test_a_failure_is_told_from_the_log(code, log, status):
    assert runner.failure(code, log)["status"] == status


def test_a_process_that_fails_or_hangs_becomes_a_row(tmp_path):
    refused = runner.run_case(Case("", "", "jshard", {**TINY, "zero": 7}), None, tmp_path, 600)
    assert (refused.status, refused.step_ms) == ("failed", None)
    assert "zero=7 is not a ZeRO stage" in refused.error
    assert runner.run_case(Case("", "", "jshard", TINY), None, tmp_path, 0.01).status == "timed out"


def test_batches_are_fresh_real_text():
    tokens = inputs.text_batches(None, 4, 8, 256, vocabulary=1000)
    assert len(np.unique(tokens.reshape(32, 256), axis=0)) == 32
    counts = np.bincount(tokens.ravel())
    assert len(counts) == 1000
    assert counts[0] > 20 * np.median(counts)


def test_a_text_as_windows_saves_it_gives_the_same_batches(tmp_path):
    (tmp_path / "clean").write_bytes(b"one two\nthree two\n" * 9)
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + b"one two\r\nthree two\r\n" * 9)
    clean, saved = (inputs.text_batches(tmp_path / x, 9, 2, 8, 99) for x in ("clean", "saved"))
    np.testing.assert_array_equal(saved, clean)


@pytest.mark.parametrize("devices", [1, 2, 6, 8])
def test_the_sweep_fits_whatever_devices_there_are(devices):
    cases = list(SUITES["layouts"](devices, False))
    assert {case.devices for case in cases} == {devices}
    assert {case.flags["zero"] for case in cases} == {0, 1, 2, 3}
    assert len({case.name for case in cases}) == len(cases)


def test_contenders_of_a_part_share_their_work():
    for part, cases in itertools.groupby(SUITES["gpu"](1, False), lambda case: case.part):
        if part in WORKLOADS:
            work = {case.contender: (case.flags, case.steps) for case in cases}
            assert work["jshard"] == work["jax"] == work["torch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--suite gpu", "needs a GPU"),
        ("--suite fast", "not one of gpu"),
        ("--hardware h100 --part x", "not one of this suite's llama2-7b"),
    ],
)
def test_a_mistake_exits_with_2(args, message):
    result = bench(*args.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.hub
def test_the_cpu_suite(tmp_path):
    (tmp_path / "cpu-1.json").write_text("earlier")
    result = bench("--suite", "cpu", "--steps", 3, "--layers", 1, "--out", tmp_path, "--json")
    record = json.loads(result.stdout)
    assert [row["error"] for row in record["rows"]] == [None] * len(list(SUITES["cpu"](1, True)))
    ours, by_hand, torch, _, fp8, cold, warm, *_ = record["rows"]
    for row in (by_hand, torch):
        np.testing.assert_allclose(row["losses"], ours["losses"], atol=1e-4)
        assert row["step_ms_p10"] <= row["step_ms"] <= row["step_ms_p90"]
    assert 0 < fp8["loss_gap"] < 0.01
    assert None not in (cold["start_s"], warm["start_s"])
    assert record["versions"].keys() >= {"jax", "torch"}
    assert json.loads((tmp_path / "cpu-2.json").read_text()) == record
    assert (tmp_path / "cpu-2.png").exists()
    assert (tmp_path / "cpu-1.json").read_text() == "earlier"


@pytest.mark.slow
def test_the_generation_suite_in_two_processes(tmp_path):
    small = ("--processes", 2, "--cpu-devices", 1, "--layers", 1, "--steps", 1, "--out", tmp_path)
    result = bench("--suite", "generation", "--part", "forward", *small)
    assert re.search(r"forward +compiler +ok .*\nforward +manual +ok ", result.stdout), (
        result.stdout
    )

    np.save(tmp_path / "tokens.npy", inputs.text_batches(None, 5, 2, 8, vocabulary=256))
    flags = {**TINY, "mesh": "data=1,model=2", "cpu_devices": 2, "layers": 1, "zero": 0}
    row = runner.run_case(Case("", "", "decode", flags, tp="manual"), None, tmp_path, 900)
    assert None not in (row.step_ms, row.prefill_ms, row.copy_bytes_per_s), row.error


def test_results_of_format_1_open_whole():
    record, table = results_file.read_results(ROOT / "tests/fixtures/bench_v1.json")
    assert re.search(r"llama-tiny +jshard +ok +3\.0 .* 5,310 +2\.00x", table)
    rows = [results_file.read_row(row) for row in record["rows"]]
    again = results_file.make_record("cpu", record["hardware"], None, rows)
    assert (again.keys(), again["rows"]) == (record.keys(), record["rows"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "jshard-bench", "version": 2}', "format version 2"),
        ('{"format": "jshard-bench", "version": 1, "suite": "c', "not a file of results"),
        ("[]", "not a file of results"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ShardingError, match=message):
        results_file.read_results(tmp_path / "a.json")
