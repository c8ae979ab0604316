"""How a command that may span processes begins."""

import os
import sys

import typer

from jshard.scripts.training import launcher
from jshard.scripts.training.cluster import Rank, find_rank
from jshard.scripts.training.flags import HostFlags


def rank_or_launch(hosts: HostFlags, *, simulated: bool) -> Rank | None:
    """This process's place, or None if it is alone. One that is to start the others exits here."""
    rank = find_rank(hosts, os.environ)
    if rank is None and (count := hosts.processes or 1) > 1:
        raise typer.Exit(launcher.launch(sys.argv[1:], count, simulated=simulated))
    launcher.die_with_launcher()
    return rank
