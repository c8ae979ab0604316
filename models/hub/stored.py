"""A checkpoint's tensors by their full names, and whether they fit its config."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jshard import ShardingError
from jshard.models.family import Tensor
from jshard.models.hub.multimodal import is_multimodal, text_name
from jshard.models.hub.quantized import read_quantization, widened
from jshard.models.hub.safetensors_files import DTYPES, Stored, listed, read_header
from jshard.models.layers.config import Config
from jshard.models.registry import find_family
from jshard.utils.files import hub as files


class Contents(NamedTuple):
    weights: dict[str, Stored]  # by their names in a checkpoint of the text model alone
    carried: list[Stored]  # which only an export reads, such as a vision tower's

    @property
    def spellings(self) -> dict[str, tuple[str, Any]]:
        """For `Origin.tensors`."""
        return {name: (x.name, jnp.dtype(DTYPES[x.dtype])) for name, x in self.weights.items()}


def find_tensors(source: files.Source, config: Config) -> Contents:
    family, contents = find_family(config), Contents({}, [])
    settings = files.read_json(files.require_file(source, "config.json"))
    in_files: dict[str, Stored] = {}
    for stored in (each for path in files.weight_files(source) for each in read_header(path)):
        _add(in_files, stored.name, stored)
    for stored in widened(in_files, read_quantization(settings)).values():
        name, is_head = text_name(stored.name), stored.name.startswith("lm_head.")
        if name is None and (is_head or not is_multimodal(settings)):
            is_full = is_head or stored.name.startswith(family.prefix)
            name = stored.name if is_full else family.prefix + stored.name
        if name is None or (family.is_carried and family.is_carried(config, name)):
            contents.carried.append(stored)
        elif not name.endswith(family.ignored):
            _add(contents.weights, name, stored)
    return contents


def _add(found: dict[str, Stored], name: str, stored: Stored) -> None:
    if found.setdefault(name, stored) is not stored:
        raise ShardingError(f"{name} is in both {found[name].path} and {stored.path}.")


def narrowest_dtype(source: files.Source, config: Config) -> Any:
    """That which holds every weight exactly. A quantized one counts as bfloat16."""
    found = find_tensors(source, config).weights.values()
    dtypes: list[Any] = [DTYPES[x.dtype] for x in found if x.dtype in DTYPES] or [jnp.float32]
    return functools.reduce(jnp.promote_types, dtypes)


def check_tensors(
    source: files.Source, found: Mapping[str, Stored], wanted: Iterable[Tensor]
) -> None:
    shapes = {tensor.name: tensor.shape for tensor in wanted}
    faults = [f"{name} is missing" for name in shapes if name not in found]
    for name, stored in found.items():
        if name not in shapes:
            faults.append(f"{name} is not a weight of this model")
        elif stored.shape != shapes[name]:
            faults.append(f"{name} has shape {stored.shape}, not {shapes[name]}")
        elif stored.dtype not in DTYPES:
            faults.append(f"{name} is {stored.dtype}, not one of {', '.join(DTYPES)}")
    if faults:
        raise ShardingError(
            f"The weights of {source} do not fit its config.json: {listed(faults, '; ')}."
        )


def are_equal(one: Stored, other: Stored) -> bool:
    """Compared a few rows at a time, so that neither is ever whole in memory."""
    if one.shape != other.shape or not DTYPES.keys() >= {one.dtype, other.dtype}:
        return False
    step = max(1, 2**22 // math.prod(one.shape[1:]))
    rows = (slice(start, start + step) for start in range(0, one.shape[0], step))
    return all(np.array_equal(one.map()[each], other.map()[each]) for each in rows)
