import threading
import types

import jax
import pytest

from jshard.utils.runtime import watchdog
from tests.helpers import python
from tests.scripts.runs import saved_steps

LOGGER = -1  # a thread's id
STUCK = """
import sys, threading, time, jax
jax.config.update("jax_num_cpu_devices", 8)
from jshard.utils.runtime import watchdog
from tests.trainer import toy

def stuck_reader(step):
    if step == 5:
        watchdog._running[0].seconds = 2  # A busy machine may be slow to get this far.
        threading.Event().wait()
    return toy.batch_at(step)

def write_a_log():
    while True:
        with open("/dev/null", "w") as file:
            file.write("." * 2**20)
        time.sleep(0.01)

def busy_callback(state, row):
    if row["step"] == 3:
        watchdog._running[0].seconds, watchdog._running[0]._tick = 6, 0.2
        end = time.monotonic() + 7
        while time.monotonic() < end:
            pass

threading.Thread(target=write_a_log, daemon=True).start()
toy.train(stuck_reader, out=sys.argv[1], save_every=2, hang_timeout=600, callbacks=busy_callback)
"""
KEEPS_THE_GIL = """
import ctypes
from jshard.utils.runtime import watchdog
with watchdog.watching(2, "--flag"):
    ctypes.PyDLL(None).sleep(100)
"""


@pytest.mark.slow
def test_a_stuck_run_prints_its_threads_and_exits_with_a_whole_checkpoint(tmp_path):
    done = python("-c", STUCK, tmp_path)
    assert done.returncode == 1, done.stderr
    assert saved_steps(tmp_path)[-1] in (2, 4)
    assert ("raise hang_timeout=" in done.stderr, "in stuck_reader" in done.stderr) == (True, True)


@pytest.mark.slow
def test_native_code_that_keeps_the_gil_is_ended_too():
    done = python("-c", KEEPS_THE_GIL)
    assert (done.returncode, 'File "<string>", line 5' in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("cores", "is_computing", "bytes_a_second", "is_ended"),
    [
        (1, True, 0, False),
        (0, False, 2**20, False),
        (0, True, 0, True),  # A compilation waits for another host.
        (1, False, 100, True),  # A thread spins while it waits for a GPU.
    ],
)
@pytest.mark.parametrize("is_by_a_logger", [False, True])
def test_what_counts_as_progress(
    cores, is_computing, bytes_a_second, is_ended, is_by_a_logger, monkeypatch
):
    now, exits = [0.0], []

    def wait(seconds):
        now[0] += seconds
        return bool(exits) or now[0] > 1000

    def used():
        return watchdog.Activity(cores * now[0], bytes_a_second * now[0])

    thread = LOGGER if is_by_a_logger else threading.get_native_id()
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(watchdog, "of_process", used)
    monkeypatch.setattr(watchdog, "of_threads", lambda: {thread: used()})
    dog = watchdog._Watchdog(100, "--flag")
    dog.is_over, dog._exit = types.SimpleNamespace(wait=wait), lambda: exits.append(now[0])
    dog.computations = [{LOGGER}] * is_computing
    dog.run()
    assert exits == [105] * (is_ended or is_by_a_logger)


def test_jax_tells_it_of_each_compilation():
    with watchdog.watching(600, "--flag"):
        [dog], under_way = watchdog._running, []
        jax.jit(lambda x: under_way.append(len(dog.computations)) or x + 1)(1)
        assert (under_way, dog.computations) == ([1], [])
