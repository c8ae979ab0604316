"""The part of a Plan that model code sees while it is traced."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.plan import Plan
from jshard.sharding.rules import Rule
from jshard.utils.current_mesh import abstract_mesh


@dataclasses.dataclass(frozen=True)
class Scope:
    axes: Axes
    activations: tuple[Rule, ...]
    remat: str | None
    overlap: bool
    for_solver: bool = False  # traced for the solver to price, and never run
    context_method: str | None = None
    offloads_activations: bool = False
    has_fp8: bool = False
    compute_dtype: Any = None
    # By path, for an optimizer. A wrong one only costs traffic, so it is not in the cache's keys.
    stored: Mapping[str, PartitionSpec] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def recomputes_mlps(self) -> bool:
        return self.remat in ("attention", "full") or (self.offloads_activations and not self.remat)


# Unlike a context variable this is part of JAX's cache keys, so that an inner jit or checkpoint
# does not reuse one plan's trace under another.
_current = jax.make_user_context(None)


def current_scope() -> Scope | None:
    return _current.value


@contextlib.contextmanager
def following(plan: Plan, *, for_solver: bool = False) -> Iterator[None]:
    settings = plan.remat, plan.overlap, for_solver, plan.context_method
    uses = "activations" in plan.offload, any(p.fp8 for p in plan.placements)
    stored = {p.path: p.stored for p in plan.placements}
    scope = Scope(plan.axes, plan.activations, *settings, *uses, plan.compute_dtype, stored)
    with _current(scope), abstract_mesh(plan.mesh.abstract_mesh):
        yield
