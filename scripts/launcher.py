"""Start a run's processes on this machine, to try out what a cluster would do."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from jshard import ShardingError
from jshard.trainer.ranks import share_of_gpus, visible_gpus
from jshard.utils.log import log

MAX_PROCESSES = 64
_LIFELINE = "JSHARD_LAUNCHER_PIPE"
_SECONDS_TO_FOLLOW = 15


def launch(arguments: Sequence[str], count: int, *, simulated: bool) -> int:
    """Run `jshard ARGUMENTS` as `count` processes. It gives the status of the first to fail."""
    if count > MAX_PROCESSES:
        raise ShardingError(
            f"--processes {count} is over the limit of {MAX_PROCESSES} on one machine. For many "
            "hosts, add --coordinator and --process-id."
        )
    visible = (
        0 if simulated or os.environ.get("JAX_PLATFORMS") == "cpu" else visible_gpus(os.environ)
    )
    if visible % count:
        raise ShardingError(
            f"{count} processes cannot share {visible} GPUs evenly. Change --processes, or "
            "simulate devices with --cpu-devices."
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    lifeline, _held_until_exit = os.pipe()
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(*_: object) -> None:
        for child in children:
            child.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    for i in range(count):
        env = {**os.environ, _LIFELINE: str(lifeline)}
        if gpus := share_of_gpus(i, count, os.environ):
            env["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, gpus))
        rank = ["--coordinator", coordinator, "--process-id", str(i)]
        command = [sys.executable, "-m", "jshard", *arguments, *rank]
        children.append(subprocess.Popen(command, env=env, pass_fds=[lifeline]))
    return _wait(children)


def die_with_launcher() -> None:
    """A launcher that is killed must leave no process behind to hold the run's folder."""
    if lifeline := os.environ.pop(_LIFELINE, None):

        def watch() -> None:
            os.read(int(lifeline), 1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, math.inf
    while True:
        codes = [child.poll() for child in children]
        if not status and (failed := [(code, i) for i, code in enumerate(codes) if code]):
            status, i = min(failed)
            deadline = time.monotonic() + _SECONDS_TO_FOLLOW
            if status < 0:
                log(f"Process {i} was ended by a signal: {signal.strsignal(-status)}.")
        if None not in codes:
            return 128 - status if status < 0 else status
        if time.monotonic() > deadline:
            for child in children:
                child.kill()
        time.sleep(0.05)
