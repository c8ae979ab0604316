"""Spend spare memory on speed: let the last layers keep more, and so recompute less."""

from collections.abc import Callable

from jshard.sharding.plan import Plan
from jshard.solver.search.estimate import price
from jshard.solver.search.request import Priced

# Memory is nearly linear in the number of layers, so a second guess is seldom needed.
_GUESSES = 3
_WORTHWHILE = 0.005


def can_mix(plan: Plan) -> bool:
    """Below ZeRO 3, microbatches would gather a whole stack of mixed layers at once."""
    return plan.zero == 3 or plan.microbatches == 1


def with_mixed_remat(
    fitting: Priced, layers: int, lighter: str, deadline: Callable[[], float]
) -> Priced | None:
    """A quicker layout that gives some layers of `fitting` the `lighter` remat, if one fits."""
    request, plan = fitting.request, fitting.outline
    spare, unlimited = request.memory - fitting.peak, request.with_memory(2**62)
    other = price(unlimited.changed(remat=lighter), deadline)
    count = min(layers - 1, layers * spare // max(1, other.peak - fitting.peak))
    gain = (fitting.seconds - other.seconds) * count / layers
    for _ in range(_GUESSES):
        if count < 1 or gain < _WORTHWHILE * fitting.seconds:
            break
        remat = f"{plan.remat}:{layers - count},{lighter}"
        mixed = price(unlimited.changed(remat=remat), deadline).limited_to(request.memory)
        if mixed.fits:
            return mixed if mixed.seconds < fitting.seconds else None
        count = min(count - 1, count * spare // (mixed.peak - fitting.peak))
    return None
