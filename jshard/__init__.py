"""Shard a Flax model over a mesh from a table of rules or by the solver, and train it with ZeRO."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jshard import _checkout, manual, nn
from jshard.hardware.cards import HARDWARE
from jshard.hardware.compile_only import absent_devices
from jshard.hardware.gpu import Hardware
from jshard.hardware.measure import measure_hardware
from jshard.inspection.inspector import inspect
from jshard.inspection.report import Report
from jshard.nn.activations import constrain
from jshard.nn.layers import run_layers
from jshard.sharding.mesh import make_mesh
from jshard.sharding.plan import Plan
from jshard.sharding.plan.loading import plan_from_json
from jshard.sharding.plan.planner import make_plan
from jshard.sharding.plan.rules_file import read_rules
from jshard.solver.solve import solve
from jshard.step.applied import apply
from jshard.step.batch import shard_batch
from jshard.step.losses import AfterStep, Max, Mean, Output, Sum
from jshard.step.state import TrainState, abstract_state, init_state
from jshard.step.train_step import make_train_step
from jshard.step.xla_options import compiler_options
from jshard.utils.errors import ShardingError, ShardingWarning

_checkout.find_siblings()

__all__ = [
    "HARDWARE",
    "AfterStep",
    "Hardware",
    "Max",
    "Mean",
    "Output",
    "Plan",
    "Report",
    "ShardingError",
    "ShardingWarning",
    "Sum",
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
    "nn",
    "plan_from_json",
    "read_rules",
    "run_layers",
    "shard_batch",
    "solve",
]


def __getattr__(name: str) -> _ModuleType:
    """These are slow to import, so each is imported when it is first used."""
    if name in ("checkpoints", "data", "models", "trainer"):
        return _importlib.import_module(f"jshard.{name}")
    raise AttributeError(f"module 'jshard' has no attribute {name!r}")
