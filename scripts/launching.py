"""How a command that may span processes begins."""

import contextlib
import dataclasses
import os
import sys
from typing import Annotated

import typer
from typer import Option

from jshard.scripts import launcher
from jshard.trainer.cluster import DEFAULT_PEER_TIMEOUT, joined_as
from jshard.trainer.ranks import Rank, find_rank


@dataclasses.dataclass(frozen=True)
class HostFlags:
    """How the processes find each other. Slurm and Open MPI need none of these."""

    processes: Annotated[
        int | None,
        Option(min=1, help="How many in all. With no --coordinator, start them on this machine."),
    ] = None
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where process 0 listens.")
    ] = None
    process_id: Annotated[int | None, Option(min=0, help="This one's number, from 0.")] = None
    peer_timeout: Annotated[
        int, Option(min=5, max=86_400, help="Seconds of silence after which a process is dead.")
    ] = DEFAULT_PEER_TIMEOUT


def rank_or_launch(hosts: HostFlags, *, simulated: bool) -> Rank | None:
    """This process's place, or None if it is alone. One that is to start the others exits here."""
    rank = find_rank(os.environ, hosts.processes, hosts.coordinator, hosts.process_id)
    if rank is None and (count := hosts.processes or 1) > 1:
        raise typer.Exit(launcher.launch(sys.argv[1:], count, simulated=simulated))
    launcher.die_with_launcher()
    return rank


def joined(rank: Rank | None, peer_timeout: int) -> contextlib.AbstractContextManager[None]:
    if rank:
        _keep_stdout_clean()
    return joined_as(rank, peer_timeout)


def _keep_stdout_clean() -> None:
    """Gloo prints connection notices to stdout, as NCCL does, which would spoil --json."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2 if "NCCL_DEBUG" in os.environ else os.open(os.devnull, os.O_WRONLY), 1)
