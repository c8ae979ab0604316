"""Arithmetic on PartitionSpecs, and their one-line text form."""

import math
import re
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import axes_in, dims_of, spec_of, without


def one_layer(spec: PartitionSpec) -> PartitionSpec:
    return spec_of(dims_of(spec)[1:])


def shard_size(shape: Sequence[int], spec: PartitionSpec, axes: Axes) -> int:
    """How many elements one device holds."""
    return math.prod(shape) // axes.size(axes_in(spec))


def as_used(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    """A weight's `spec` once ZeRO has gathered it. Experts stay on their own devices."""
    return without(spec, set(axes.gradient) - set(expert_split(spec, axes)))


def expert_split(spec: PartitionSpec, axes: Axes) -> tuple[str, ...]:
    """The axes that split a weight by expert: those that come first on its experts' dimension."""
    return axes.experts if dims_of(spec, 1)[experts_dim(spec)][:1] == axes.experts else ()


def experts_dim(spec: PartitionSpec) -> int:
    """The leading one, but in a stack of layers' experts that nobody declared."""
    return int(len(spec) == 4 and not dims_of(spec)[0])


def zero_axes(spec: PartitionSpec, axes: Axes) -> tuple[str, ...]:
    """The axes over which ZeRO stores a weight that is used as `spec`."""
    return tuple(name for name in axes.storage if name not in expert_split(spec, axes))


def split_over_data(shape: Sequence[int], spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    """`spec` with ZeRO's axes, as a rule just `data`, added on a dimension that they divide."""
    names = zero_axes(spec, axes)
    if 0 in shape or not set(names).isdisjoint(axes_in(spec)):
        return spec
    dims = list(dims_of(spec, len(shape)))
    while names:
        if fits := [i for i, n in enumerate(shape) if n % axes.size((*dims[i], *names)) == 0]:
            break
        names = names[1:]
    else:
        return spec
    # A gather along the leading dimension needs no transpose. A short leading dimension may be a
    # stack of layers that nobody declared, though, and that must stay whole.
    is_short = [not dims[i] and n * 16 < max(shape) for i, n in enumerate(shape)]
    best = min(fits, key=lambda i: (is_short[i], axes.size(dims[i]) > 1, i))
    dims[best] = (*dims[best], *names)
    return spec_of(dims)


def format_spec(spec: PartitionSpec) -> str:
    """The text that `parse_spec` reads."""
    return ",".join("+".join(dim) or "None" for dim in dims_of(spec)) or "()"


def parse_spec(text: str) -> PartitionSpec:
    """Read `None,model` or `replica+data,None`. `()` is replicated, at any rank."""
    entries = [[name.strip() for name in entry.split("+")] for entry in text.split(",")]
    if entries == [["()"]]:
        return PartitionSpec()
    if not all(re.fullmatch(r"[\w.-]+", name) for entry in entries for name in entry):
        raise ShardingError(
            f"Cannot read the spec {text!r}. Write an axis or None for each dimension, as in "
            "None,model; join two axes of one dimension with +; write () for replicated."
        )
    return spec_of([name for name in entry if name.lower() != "none"] for entry in entries)
