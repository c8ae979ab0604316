"""Join the other processes of a run, and never wait for ever for one that has gone."""

import contextlib
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator

import jax

from jshard import ShardingError
from jshard.scripts.job import Job
from jshard.scripts.training.cluster import Rank
from jshard.scripts.training.flags import TrainFlags
from jshard.trainer.run import require_same_settings
from jshard.trainer.settings import Caller
from jshard.utils.log import log, silence
from jshard.utils.runtime import compile_cache
from jshard.utils.text import printable

_SECONDS_TO_LEAVE = 5
# Flags in which hosts may differ. Their data is compared by its tokens.
_OWN = (
    *("data", "validation_data", "tokenizer", "chat_template", "data_cache"),
    *("compile_cache", "profile", "hang_timeout"),
)


@contextlib.contextmanager
def joined(rank: Rank | None, peer_timeout: int) -> Iterator[None]:
    """Call it before JAX starts. Only process 0 logs, but any process tells of its own error."""
    if rank is None:
        yield
        return
    if rank.process_id:
        silence()
        warnings.simplefilter("ignore")
    _keep_stdout_clean()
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


def require_agreement(job: Job, run: TrainFlags) -> None:
    flags = {Caller.COMMAND.option(name): x for name, x in vars(run).items() if name not in _OWN}
    require_same_settings(job.plan, {**flags, "the batch": f"{job.batch} x {job.seq}"}, "flags")


def _leave(message: str, status: int = 1) -> None:
    try:
        print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _keep_stdout_clean() -> None:
    """Gloo and NCCL print to the descriptor itself, which would spoil --json. Gloo only chats."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2 if "NCCL_DEBUG" in os.environ else os.open(os.devnull, os.O_WRONLY), 1)
