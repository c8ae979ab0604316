import ast
import gzip
import json

import jax
import pytest

import jshard
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from jshard.scripts.bench import inputs, results, results_file
from jshard.scripts.bench.case import Row
from jshard.scripts.bench.suites import SUITES
from jshard.scripts.gpu_host import findings, imports

RUN = {"model": "m", "batch": 2, "seq": 8, "steps": 9, "first_loss": 5, "loss": 3}
RUN = json.dumps({**RUN, "tokens_per_s": 60_000, "mfu": 0.55})


def output(stdout, folder):
    return findings.Output(stdout, folder, folder, is_rehearsal=False)


def benchmark(folder, suite, part, *figures, table="The table"):
    cases = [case for case in SUITES[suite](1, False) if case.part == part]
    rows = [Row(case, **x) for case, x in zip(cases, figures, strict=False)]
    record = results_file.make_record(suite, {"platform": "gpu"}, None, results.compared(rows))
    (folder / "gpu-1.json").write_text(json.dumps(record))
    return findings.of_benchmark(output(table, folder))


def rates(*values):
    return [{"tokens_per_s": x} if x else {"status": "failed"} for x in values]


def test_the_target_is_the_faster_peer(tmp_path):
    found = benchmark(tmp_path, "gpu", "gpt2", *rates(104, 80, 100))
    assert found.is_ok
    assert found.lines[1:] == [
        "jshard is 1.300x hand-written JAX.",
        "jshard is 1.040x PyTorch.",
        "Target of 1.05 x the faster peer: MISSED, at 1.040.",
    ]
    assert "met, at 1.060" in benchmark(tmp_path, "gpu", "gpt2", *rates(106, 80, 100)).lines[-1]


def test_no_target_is_met_against_a_peer_that_did_not_finish(tmp_path):
    failed = benchmark(tmp_path, "gpu", "gpt2", *rates(200, 80, None))
    cut_short = benchmark(tmp_path, "gpu", "gpt2", *rates(200, 80), table="")
    assert not failed.is_ok
    assert all("unknown" in found.lines[-1] for found in (failed, cut_short))


def test_fp8_and_decoding_have_their_own_targets(tmp_path):
    verdict = benchmark(tmp_path, "gpu", "fp8", *rates(100, 125)).lines[-1]
    assert verdict == "Target of 1.3 x bfloat16: MISSED, at 1.250."
    decoded = {"tokens_per_s": 200, "weight_bytes_per_s": 81, "copy_bytes_per_s": 100}
    verdict = benchmark(tmp_path, "generation", "batch-1", decoded, table="").lines[-1]
    assert verdict == "Target of 0.8 of copy bandwidth: met, at 0.810."


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "is_tuned"), [("bfloat16", True), ("float32", False)])
@pytest.mark.each_jax
def test_the_tuned_path_is_told_from_the_compilers_dump(tmp_path, dtype, is_tuned):
    mesh = jshard.make_mesh(devices=jshard.absent_devices("h100", 1))
    job, tx = make_job(JobFlags(layers=1, batch=2, seq=128, dtype=dtype), mesh), inputs.optimizer()
    step = job.jitted_step(tx).lower(
        jshard.abstract_state(job.create, tx, job.plan), job.batch_shapes
    )
    step.compile({"xla_dump_to": str(tmp_path / "dump"), "xla_dump_hlo_module_re": "step"})
    found = findings.of_training(output(RUN, tmp_path))
    assert (found.figures["bfloat16_matmuls"] > 20) == is_tuned
    # Newer versions compile cuDNN's kernel only for a GPU that is attached.
    assert found.is_ok == (is_tuned and jax.__version_info__ < (0, 12))


def test_a_profile_counts_each_of_one_gpus_kernels_once(tmp_path):
    def track(pid, tid, device, name):
        return [
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": device}},
            {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}},
        ]

    def kernel(pid, tid, name, start, ms):
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start * 1e3, "dur": ms * 1e3}

    events = [
        *track(1, 1, "/device:GPU:0", "Stream #13(Compute)"),
        *track(1, 2, "/device:GPU:0", "Stream #14(Compute)"),
        *track(1, 3, "/device:GPU:0", "XLA Modules"),
        *track(2, 1, "/device:GPU:1", "Stream #13(Compute)"),
        kernel(1, 1, "nvjet_tst_256x128", 0, 4),
        kernel(1, 2, "ncclDevKernel_AllGather", 1, 2),
        kernel(1, 1, "cudnn_generated_fort_native_sdpa_sm90_flash_fprop", 4, 1),
        kernel(1, 1, "loop_add_fusion_1", 7, 1),
        kernel(1, 1, "loop_add_fusion_22", 8, 2),
        kernel(1, 3, "jit_step", 0, 10),
        kernel(2, 1, "nvjet_tst_256x128", 0, 4),
        {},
    ]
    path = tmp_path / "perfetto_trace.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    lines = [" ".join(line.split()) for line in findings.of_profile(output("", tmp_path)).lines]
    assert lines[0] == "The traced steps took 10.0 ms, and no kernel ran for 20.0%."
    assert lines[2:6] == [
        "4.00 40.0% 1 matmuls",
        "3.00 30.0% 2 the rest",
        "2.00 20.0% 1 collectives",
        "1.00 10.0% 1 attention",
    ]
    assert "3.00 30.0% 2 loop_add_fusion" in lines
    assert (tmp_path / findings.TRACE).read_bytes() == path.read_bytes()


def test_late_imports_are_found_and_optional_ones_are_not():
    source = "import os, jshard.nn\ndef f():\n from a.b import c\n"
    source += "try: import d\nexcept ImportError: pass\nif sys.version_info > (4,): import e"
    assert list(imports.imported_by(ast.parse(source))) == ["a.b"]
