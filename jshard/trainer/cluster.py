"""Join the other processes of a run, and never wait for ever for one that has gone."""

import contextlib
import hashlib
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jshard.hardware.runtime import has_started
from jshard.sharding.plan import Plan
from jshard.trainer.ranks import Rank, find_rank
from jshard.utils.errors import ShardingError
from jshard.utils.log import log, silence
from jshard.utils.runtime import compile_cache
from jshard.utils.runtime import processes as all_processes
from jshard.utils.text import printable

DEFAULT_PEER_TIMEOUT = 60
_SECONDS_TO_LEAVE = 5


def join_cluster(
    *,
    processes: int | None = None,
    coordinator: str | None = None,
    process_id: int | None = None,
    peer_timeout: int = DEFAULT_PEER_TIMEOUT,
) -> contextlib.AbstractContextManager[None]:
    """Put a program's whole work in this block, before anything uses JAX.

    Under Slurm or Open MPI it needs no arguments, and a process that is alone is left so. Only
    process 0 logs. Any error ends the process, which would otherwise wait for the others.

    Args:
      processes, coordinator, process_id: how many there are, `HOST:PORT` of process 0, and this
        one's number, where no scheduler says.
      peer_timeout: seconds of silence after which a process counts as dead.
    """
    rank = find_rank(os.environ, processes, coordinator, process_id)
    if rank is None and (processes or 1) > 1:
        raise ShardingError(f"processes={processes} needs coordinator= and process_id=.")
    return joined_as(rank, peer_timeout)


@contextlib.contextmanager
def joined_as(rank: Rank | None, peer_timeout: int) -> Iterator[None]:
    if rank is None:
        yield
        return
    if has_started():
        raise ShardingError("JAX has started alone. Call join_cluster before anything uses it.")
    if rank.process_id:
        silence()
        warnings.simplefilter("ignore")
    # That service would swallow SIGTERM, even while there is nothing to save.
    jax.config.update("jax_enable_preemption_service", False)
    # Until `use_compile_cache` has seen that all share it, JAX's own setting could hang them.
    compile_cache.set_enabled(False)
    is_local = (rank.coordinator or "").startswith(("127.", "localhost:"))
    log(f"Waiting for all {rank.processes} processes.")
    try:
        jax.distributed.initialize(
            rank.coordinator,
            rank.processes,
            rank.process_id,
            None if "JAX_LOCAL_DEVICE_IDS" in os.environ else list(rank.gpus),
            cluster_detection_method=rank.detection,
            coordinator_bind_address=rank.coordinator if is_local else None,
            heartbeat_timeout_seconds=peer_timeout,
        )
        yield
    except ShardingError:
        # On its way out JAX waits for the others, which may be waiting for this one's next step.
        timer = threading.Timer(_SECONDS_TO_LEAVE, os._exit, [2])
        timer.daemon = True
        timer.start()
        raise
    except KeyboardInterrupt:
        _leave("Interrupted.", 128 + signal.SIGINT)
    except Exception as error:
        if not isinstance(error, jax.errors.JaxRuntimeError) and "Gloo" not in str(error):
            _leave(traceback.format_exc())
        _leave(
            f"error: Process {rank.process_id} cannot go on, most likely because another has "
            "died. Run the same command to resume from the last checkpoint. The cause: "
            + printable(str(error).partition("\n")[0])
        )


def require_same_settings(plan: Plan, settings: Mapping[str, Any], what: str) -> None:
    """Processes that differ in these would wait for each other for ever, or learn nonsense."""
    if jax.process_count() == 1:
        return
    if len({device.process_index for device in plan.mesh.devices.flat}) < jax.process_count():
        raise ShardingError("The mesh leaves a process with no device. Set one axis to -1.")
    mine = {name: str(x) for name, x in settings.items()}
    mine["the plan"] = hashlib.sha256(plan.to_json().encode()).hexdigest()[:8]
    first, *others = all_processes.gather(mine)
    for i, other in enumerate(others, start=1):
        for name in (name for name in first if first[name] != other.get(name)):
            raise ShardingError(
                f"Process 0 has {first[name]} for {name}, and process {i} has {other.get(name)}. "
                f"Give them all the same {what}."
            )


def _leave(message: str, status: int = 1) -> None:
    try:
        print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(status)
