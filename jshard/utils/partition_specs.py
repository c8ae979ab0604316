"""A PartitionSpec as the names on each dimension, and back."""

from collections.abc import Collection, Iterable, Sequence

from jax.sharding import PartitionSpec

# For each dimension, the mesh axes that split it, major first.
Dims = tuple[tuple[str, ...], ...]


def dims_of(spec: PartitionSpec, rank: int = 0) -> Dims:
    dims = tuple(() if e is None else (e,) if isinstance(e, str) else tuple(e) for e in spec)
    return dims + ((),) * (rank - len(dims))


def spec_of(dims: Iterable[Sequence[str]]) -> PartitionSpec:
    return PartitionSpec(*(None if not d else d[0] if len(d) == 1 else tuple(d) for d in dims))


def axes_in(spec: PartitionSpec) -> tuple[str, ...]:
    return tuple(name for dim in dims_of(spec) for name in dim)


def without(spec: PartitionSpec, names: Collection[str]) -> PartitionSpec:
    return spec_of([name for name in dim if name not in names] for dim in dims_of(spec))
