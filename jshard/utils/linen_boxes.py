"""Keep Linen's boxes from constraining their weights: the plan lays those out."""

import contextlib
from collections.abc import Iterator
from typing import Any

from flax import linen

_BOXES = (linen.Partitioned, linen.LogicallyPartitioned)


def _value(box: Any, apply_constraint: bool = True) -> Any:
    return box.value


@contextlib.contextmanager
def unconstrained_boxes() -> Iterator[None]:
    """Flax has no switch for this, and also makes boxes of its own, to check each weight's shape.

    Under any mesh it would apply their names: those that the mesh lacks, and a DenseGeneral's to a
    kernel that is still flat.
    """
    methods: list[tuple[Any, Any]] = [(box, box.unbox) for box in _BOXES]
    patched = [(box, method) for box, method in methods if method is not _value]
    try:
        for box, _ in patched:
            box.unbox = _value
        yield
    finally:
        for box, method in patched:
            box.unbox = method
