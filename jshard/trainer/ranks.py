"""This process's place in a run, from its arguments or from what Slurm or Open MPI tells it."""

import dataclasses
import glob
import re
import zlib
from collections.abc import Mapping

from jshard.utils.errors import ShardingError

Environment = Mapping[str, str]

_FIRST_PORT, _PORTS = 61_440, 4096  # Above those that Linux hands out by itself.


@dataclasses.dataclass(frozen=True)
class Rank:
    processes: int
    process_id: int
    coordinator: str | None  # None if JAX works it out, by `detection`
    detection: str = "deactivate"  # Always named: left to guess, JAX asks cloud providers too.
    gpus: tuple[int, ...] = ()  # which of the visible ones to use, if not all


def find_rank(
    env: Environment,
    processes: int | None = None,
    given: str | None = None,
    process_id: int | None = None,
) -> Rank | None:
    """None if this process is alone, or is to start the others. `given` is the coordinator."""
    coordinator = given or env.get("JAX_COORDINATOR_ADDRESS")
    address = re.fullmatch(r"\S+:([0-9]{1,5})", coordinator or "")
    if coordinator and not (address and 0 < int(address[1]) < 2**16):
        raise ShardingError(f"--coordinator {coordinator} must be HOST:PORT.")
    if process_id is not None:
        if not (coordinator and processes):
            raise ShardingError("--process-id needs --processes and --coordinator.")
        if process_id >= processes:
            raise ShardingError(f"--process-id counts from 0, so must be below {processes}.")
        rank = Rank(processes, process_id, coordinator)
        return rank if processes > 1 else None
    if processes == 1:
        return None
    # mpirun starts its helpers with srun, so under both it is Open MPI that knows the ranks.
    found = _open_mpi(env, coordinator) or _slurm(env, coordinator)
    if found and processes not in (None, found.processes):
        raise ShardingError(
            f"--processes is {processes}, but {found.processes} were started. Leave it out."
        )
    if not found and given:
        raise ShardingError("--coordinator needs --processes and --process-id.")
    return found


def visible_gpus(env: Environment) -> int:
    """They are counted before JAX starts, as it takes every one that it is not told to leave."""
    listed = env.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return sum(name not in ("", "-1") for name in listed.split(","))


def share_of_gpus(local_id: int, neighbours: int, env: Environment) -> tuple[int, ...]:
    """JAX's detection gives each process one GPU, even if that leaves seven of eight idle."""
    visible = visible_gpus(env)
    are_dealt = visible < max(neighbours, int(env.get("SLURM_GPUS_ON_NODE", 0)))
    if neighbours == 1 or are_dealt:
        return ()
    each = visible // neighbours
    return tuple(range(local_id * each, (local_id + 1) * each))


def _slurm(env: Environment, coordinator: str | None) -> Rank | None:
    """A batch script has most of the variables too, but only srun's tasks have a step."""
    count = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
    if count == 1 or "SLURM_STEP_NODELIST" not in env or "OMPI_COMM_WORLD_SIZE" in env:
        return None
    # Such as 8(x3),4: three hosts with eight tasks, then one with four.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(each) for each, hosts in groups for _ in range(int(hosts or 1))]
    local_id, host = int(env["SLURM_LOCALID"]), int(env.get("SLURM_NODEID", 0))
    gpus = share_of_gpus(local_id, tasks[host], env) if tasks else (local_id,)
    return Rank(count, int(env["SLURM_PROCID"]), coordinator, "slurm", gpus)


def _open_mpi(env: Environment, coordinator: str | None) -> Rank | None:
    count = int(env.get("OMPI_COMM_WORLD_SIZE", 1))
    if count == 1:
        return None
    neighbours = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    gpus = share_of_gpus(int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), neighbours, env)
    rank = Rank(count, int(env["OMPI_COMM_WORLD_RANK"]), coordinator, gpus=gpus)
    if coordinator:
        return rank
    job = env.get("PMIX_NAMESPACE", "")
    port = env.get("JAX_COORDINATOR_PORT") or _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
    if job and neighbours == count:
        return dataclasses.replace(rank, coordinator=f"127.0.0.1:{port}")
    if "OMPI_MCA_orte_hnp_uri" in env:
        return dataclasses.replace(rank, detection="ompi")
    # JAX needs mpi4py for version 5, which names a job after mpirun's host and process.
    if found := re.fullmatch(r"(?:prterun|mpirun|mpiexec)-(.+)-\d+@\d+", job):
        return dataclasses.replace(rank, coordinator=f"{found[1]}:{port}")
    raise ShardingError("Open MPI does not say where rank 0 is. Give --coordinator HOST:PORT.")
