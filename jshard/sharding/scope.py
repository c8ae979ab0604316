"""The part of a Plan that model code sees while it is traced."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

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
    scope = Scope(plan.axes, plan.activations, *settings, *uses)
    with _current(scope), abstract_mesh(plan.mesh.abstract_mesh):
        yield
