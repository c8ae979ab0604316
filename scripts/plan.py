"""`jshard plan`."""

import json

from jshard.scripts.devices import absent_hardware, absent_mesh, attached_mesh
from jshard.scripts.flags import AsJson, ClusterFlags, JobFlags
from jshard.scripts.job import make_job
from jshard.text import format_bytes


def plan_command(flags: JobFlags, cluster: ClusterFlags, as_json: AsJson = False) -> None:
    """Show where each parameter would be stored and used, from shapes alone."""
    hardware = absent_hardware(cluster)
    plan = make_job(flags, absent_mesh(flags, cluster) if hardware else attached_mesh(flags)).plan
    if as_json:
        print(json.dumps({**json.loads(plan.to_json()), "model": flags.model}))
        return
    print(plan)
    if hardware:
        needed, size = sum(plan.bytes_per_device.values()), hardware.memory_bytes
        verdict = "does not fit" if needed > size else f"leaves {format_bytes(size - needed)} of"
        print(f"\nBefore activations, this {verdict} one {hardware.name}'s {format_bytes(size)}.")
