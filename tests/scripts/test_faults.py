"""Real processes, which are really killed, frozen, and given disks that really fill."""

import json
import re
import signal
import socket

import numpy as np
import psutil
import pytest

from tests.scripts.runs import Run, numbers, rows, saved_steps, snapshot, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """It is too long to finish, so that it cannot end before its fault does."""
    endless = "--batch 8 --seq 16 --layers 1 --steps 1000000 --warmup-steps 2 --lr 0.001 --json"
    cache = tmp_path_factory.mktemp("compiled")
    return (*endless.split(), "--mesh", "data=-1,model=2", "--compile-cache", cache)


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    """The first steps of one process of 8 devices that never saves or stops, but only pauses."""
    out = tmp_path_factory.mktemp("unbroken")
    with Run(*command, "--cpu-devices", 8, "--out", out, "--save-every", 0) as run:

        def first(count):
            run.process.send_signal(signal.SIGCONT)
            run.until(lambda: len(rows(out)) >= count)
            run.process.send_signal(signal.SIGSTOP)
            return numbers(out)[:count]

        first(1)
        yield first


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_a_kill_a_stop_and_damage_leave_the_run_bit_identical(command, unbroken, tmp_path):
    out = tmp_path / "run"
    command = (*command, "--cpu-devices", 8, "--out", out, "--save-every", 3, "--keep", 2)
    with Run(*command) as run:
        run.until(lambda: saved_steps(out) and list(out.glob("checkpoints/*.partial*")))
        run.ended(by=signal.SIGKILL)
    last, reached = saved_steps(out)[-1], len(rows(out))
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')

    with Run(*command) as run:
        run.until_steps_after_resuming(out, 4)
        assert f"checkpoint of step {last}." in run.stderr
        assert (f"reached step {reached}, so" in run.stderr) == (reached > last)
        assert run.ended(by=signal.SIGTERM) == 128 + signal.SIGTERM
        summary = json.loads(run.stdout)
    before, newest = saved_steps(out)
    assert (summary["stopped_by"], summary["steps"], len(rows(out))) == ("SIGTERM", newest, newest)

    for path in out.glob(f"checkpoints/step-{newest:08d}/ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with Run("--config", out / "config.toml") as run:
        run.until_steps_after_resuming(out, 4)
        run.process.send_signal(signal.SIGSTOP)
        run.until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED)
        with Run(*command) as intruder:
            untouched = snapshot(out)
            assert (intruder.ended(), "still alive" in intruder.stderr) == (2, True)
            assert snapshot(out) == untouched
        run.process.send_signal(signal.SIGCONT)
        assert run.ended(by=signal.SIGINT) == 128 + signal.SIGINT
        assert re.search(rf"0{newest} is damaged.*checkpoint of step {before}\.", run.stderr, re.S)
        assert "Traceback" not in run.stderr
    assert numbers(out) == unbroken(len(rows(out)))


def test_a_full_disk_keeps_the_last_whole_checkpoint(command, unbroken, tmp_path):
    # The disk exists only for this shell. It holds one checkpoint of 2.8 MB, and part of another.
    disk, out = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4m small "$0" && "$@"; s=$?; cp -r "$0" "$0/../copy"; exit $s'
    small_disk = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, disk)
    command = (*command, "--cpu-devices", 8, "--save-every", 3, "--keep", 1)
    with Run(*command, "--out", disk, prefix=small_disk) as run:
        assert run.ended() == 2, run.stderr
        assert re.search(r"No space left on device\..* last whole checkpoint.* step 3", run.stderr)
        assert "Traceback" not in run.stderr
    assert sorted(x.name for x in out.glob("checkpoints/*")) == ["lock", "step-00000003"]
    with Run(*command[4:], "--out", out) as run:  # It keeps its own --batch and --seq.
        run.until_steps_after_resuming(out, 4)
        assert "what came after step 3 is lost" in run.stderr
    assert numbers(out) == unbroken(len(rows(out)))


def slurm(task, port):
    step = {"STEP_NODELIST": "127.0.0.1", "STEP_TASKS_PER_NODE": 2, "NTASKS": 2, "JOB_ID": 1}
    env = {f"SLURM_{k}": str(v) for k, v in {**step, "PROCID": task, "LOCALID": task}.items()}
    bind = f"127.0.0.1:{port}"
    return {**env, "JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": bind}


def test_two_processes_of_four_devices_equal_one_of_eight(command, unbroken, tmp_path):
    out, port = tmp_path / "run", free_port()
    command = (*command, "--cpu-devices", 4, "--out", out, "--save-every", 3)
    with Run(*command, env=slurm(0, port)) as first, Run(*command, env=slurm(1, port)) as second:
        first.until(lambda: len(saved_steps(out)) >= 2)
        second.ended(by=signal.SIGKILL)
        assert first.ended() != 0
        assert "Traceback" not in first.stderr
        assert "8 simulated CPU devices in 2 processes" in first.stderr
        assert "Training" not in second.stderr

    # Only the second process reads these shards, and it must turn the first back too.
    *_, before, newest = saved_steps(out)
    for path in out.glob(f"checkpoints/step-{newest:08d}/ocdbt.process_1/d/*"):
        path.write_bytes(b"")
    with Run(*command, "--processes", 2) as launcher:
        launcher.until_steps_after_resuming(out, 4)
        psutil.Process(launcher.process.pid).children()[-1].terminate()
        assert launcher.ended() == 128 + signal.SIGTERM, launcher.stderr
        summary = json.loads(launcher.stdout)
    assert (summary["resumed_from"], summary["steps"]) == (before, saved_steps(out)[-1])
    np.testing.assert_allclose(numbers(out), unbroken(summary["steps"]), rtol=1e-4)


def test_a_pipeline_over_two_processes_resumes_after_a_kill_and_equals_one_device(
    command, tmp_path
):
    out, deeper = tmp_path / "run", (*command, "--layers", 3, "--model", "gpt2-tiny")
    stages = ("--mesh", "stage=2,context=2", "--microbatches", 4, "--held-out", 0.001)
    pipelined = (*deeper, *stages, "--cpu-devices", 2, "--processes", 2, "--validate-every", 4)
    with Run(*pipelined, "--out", out, "--save-every", 3) as launcher:
        launcher.until(lambda: len(rows(out)) > 4 and saved_steps(out))
        psutil.Process(launcher.process.pid).children()[-1].kill()
        assert launcher.ended() != 0
    with Run(*pipelined, "--out", out, "--save-every", 3) as launcher:
        launcher.until_steps_after_resuming(out, 2)
    alone = ("--mesh", "data=1", "--cpu-devices", 1, *stages[-2:], "--validate-every", 4)
    with Run(*deeper, *alone, "--out", tmp_path / "alone") as run:
        run.until(lambda: len(rows(tmp_path / "alone")) >= len(rows(out)))
    for found, expected in zip(rows(out), rows(tmp_path / "alone"), strict=False):
        for name in {"loss", "validation_loss"} & expected.keys():
            assert found[name] == pytest.approx(expected[name], abs=1e-5)


def test_a_host_that_goes_silent_ends_the_others(command):
    address = f"127.0.0.1:{free_port()}"
    command = (*command, "--cpu-devices", 1, "--peer-timeout", 20, "--processes", 2)
    first, second = (Run(*command, "--coordinator", address, "--process-id", i) for i in range(2))
    with first, second:
        first.until(lambda: "Training" in first.stderr)
        second.process.send_signal(signal.SIGSTOP)
        assert first.ended() != 0
        assert "heartbeat" in first.stderr


def test_processes_with_different_flags_are_refused(command):
    place = ("--cpu-devices", 1, "--processes", 2, "--coordinator", f"127.0.0.1:{free_port()}")
    first, second = (Run(*command, *place, "--process-id", i, "--seed", i) for i in range(2))
    with first, second:
        assert (first.ended(), second.ended()) == (2, 2)
        assert "Process 0 has 0 for --seed, and process 1 has 1" in first.stderr


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_launcher_leaves_no_process_behind(command):
    with Run(*command, "--cpu-devices", 1, "--processes", 2) as launcher:
        launcher.until(lambda: "Waiting for all 2" in launcher.stderr)
        children = psutil.Process(launcher.process.pid).children()
        assert list(map(is_running, children)) == [True, True]
        launcher.ended(by=signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, children)))
