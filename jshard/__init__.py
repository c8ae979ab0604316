"""Shard a Flax model over a mesh from a table of rules or by the solver, and train it with ZeRO."""

from pathlib import Path as _Path

from jshard import manual
from jshard.absent import absent_devices
from jshard.activations import constrain
from jshard.applied import apply
from jshard.batch import shard_batch
from jshard.errors import ShardingError, ShardingWarning
from jshard.hardware import HARDWARE, Hardware
from jshard.inspection.inspector import inspect
from jshard.inspection.report import Report
from jshard.layers import run_layers
from jshard.losses import Mean, Output
from jshard.measure import measure_hardware
from jshard.mesh import make_mesh
from jshard.plan import Plan
from jshard.plan_json import plan_from_json
from jshard.planner import make_plan
from jshard.rules_file import read_rules
from jshard.solver.solve import solve
from jshard.state import TrainState, abstract_state, init_state
from jshard.step import make_train_step
from jshard.xla_options import compiler_options

# In a checkout, jshard.models and jshard.scripts lie beside this folder rather than in it.
_here = _Path(__file__).parent
if not (_here / "models" / "__init__.py").exists():
    __path__.append(str(_here.parent))

__all__ = [
    "HARDWARE",
    "Hardware",
    "Mean",
    "Output",
    "Plan",
    "Report",
    "ShardingError",
    "ShardingWarning",
    "TrainState",
    "absent_devices",
    "abstract_state",
    "apply",
    "compiler_options",
    "constrain",
    "init_state",
    "inspect",
    "make_mesh",
    "make_plan",
    "make_train_step",
    "manual",
    "measure_hardware",
    "plan_from_json",
    "read_rules",
    "run_layers",
    "shard_batch",
    "solve",
]
