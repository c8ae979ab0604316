"""A case as a job: on the devices that are here, or on GPUs that are not."""

from typing import Any

from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard.hardware.gpu import Hardware
from jshard.hardware.profiles import find_hardware
from jshard.models.finetuning.devices import attached_mesh, compilable_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.scripts.bench.case import Case


def default_dtype(mesh: Mesh | AbstractMesh, hardware: Hardware | None = None) -> str:
    """What `jshard train` would compute in there. Every contender is then told the same."""
    return make_job(JobFlags(layers=1), mesh, hardware=hardware).plan.compute_dtype.name


def attached_job(case: Case) -> Job:
    flags = JobFlags(**case.flags)
    return make_job(flags, attached_mesh(flags))


def compile_only_job(case: Case, cluster: ClusterFlags) -> Job:
    flags, hardware = JobFlags(**case.flags), find_hardware(cluster.hardware or "h100")
    return make_job(flags, compilable_mesh(flags, cluster, hardware), hardware=hardware)


def predicted(report: jshard.Report) -> dict[str, Any]:
    return {
        "status": "ok" if report.fits else "out of memory",
        "step_ms": report.step_ms,
        "peak_bytes": report.peak_bytes,
        "notes": {"compute_ms": report.compute_ms, "exposed_ms": report.exposed_ms},
    }
