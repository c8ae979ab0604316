"""Where devices lie in a cluster."""

from collections.abc import Iterable
from typing import Any


def by_host(devices: Iterable[Any]) -> list[Any]:
    """A launcher may deal processes to hosts in turn, but a GPU's slice is its NVLink domain."""
    return sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id))
