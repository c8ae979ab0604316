"""A model's LoRA alone, as PEFT stores it."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jshard.models.hub.adapter_config import settings_of_adapter
from jshard.models.hub.adapter_places import (
    HEAD,
    PREFIX,
    AdaptedMatrix,
    factor_names,
    indices_of,
    matrices_in_checkpoint,
    module_of,
)
from jshard.models.hub.places import tensors_of
from jshard.models.hub.weights import whole_tensors
from jshard.models.layers.decoder import Decoder
from jshard.models.lora import adapter_of, has_lora, is_adapter
from jshard.models.sharding import to_host
from jshard.utils.errors import ShardingError
from jshard.utils.trees import describe_leaves


class _Factors(NamedTuple):
    down: np.ndarray  # PEFT's A: rank, inputs
    up: np.ndarray  # its B: outputs, rank
    scale: float


def adapter_files(
    model: Decoder, base_vocabulary: int | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors of adapter_model.safetensors, and the fields of adapter_config.json."""
    if not has_lora(model):
        raise ShardingError(
            "This model has no LoRA, so there is no adapter to write. Export it whole, or train "
            "it with --lora-rank."
        )
    matrices = matrices_in_checkpoint(model)
    tables = {module for x in matrices if x.is_table for module in x.modules}
    table = next(x.modules[0] for x in matrices if x.leaf.path == "embed/embedding")
    parts = collections.defaultdict(list)
    for matrix in matrices:
        for module, factors in _factors_of(model, matrix):
            parts[module].append(factors)
    joined = {module: _joined(found) for module, found in parts.items()}
    if model.config.tied and table in joined:  # The update of the table is the head's too.
        down, up, scale = joined[table]
        joined[HEAD] = _Factors(up.T, down.T, scale)

    is_resized = base_vocabulary not in (None, model.config.vocabulary)
    tensors, saved = _whole(model, set(joined), table, is_resized)
    for module, (down, up, _) in joined.items():
        tensors.update(zip(factor_names(module, module in tables), (down, up), strict=True))
    shapes = {module: (len(x.down), _plain(x.scale * len(x.down))) for module, x in joined.items()}
    modules = {HEAD, *(module for x in matrices for module in x.modules)}
    settings = settings_of_adapter(shapes, modules, saved)
    layers = (x for x in matrices if not x.is_table and joined.keys() & x.modules)
    settings["fan_in_fan_out"] = any(not indices_of(x).is_transposed for x in layers)
    if model.config.tied and (table in joined or table in saved):
        settings["ensure_weight_tying"] = True
    return {PREFIX + k: np.ascontiguousarray(x) for k, x in tensors.items()}, settings


def _factors_of(model: Decoder, matrix: AdaptedMatrix) -> Iterator[tuple[str, _Factors]]:
    """For each layer, over all the inputs and outputs of the module that the matrix is part of."""
    if (adapter := adapter_of(model, matrix.leaf)) is None:
        return
    at, count, rank = indices_of(matrix), len(matrix.modules), adapter.a.shape[-1]
    all_a = to_host(adapter.a[...]).reshape(count, -1, rank)[:, : len(at.inputs)]
    all_b = to_host(adapter.b[...]).reshape(count, rank, -1)[..., : len(at.outputs)]
    for module, a, b in zip(matrix.modules, all_a, all_b, strict=True):
        is_used = a.any(axis=0) | b.any(axis=1)  # The rest pads a stack to one rank.
        down = np.zeros((is_used.sum(), at.module_inputs), a.dtype)
        up = np.zeros((at.module_outputs, is_used.sum()), b.dtype)
        down[:, at.inputs], up[at.outputs] = a.T[is_used], b[is_used].T
        if is_used.any():
            yield module, _Factors(down, up, adapter.scale)


def _joined(parts: list[_Factors]) -> _Factors:
    """One update that is the sum of these. Their ranks add up, but for those that share an A."""
    scale, downs, ups = parts[0].scale, dict[bytes, np.ndarray](), dict[bytes, np.ndarray]()
    for part in parts:
        key, up = part.down.tobytes(), part.up * (part.scale / (scale or 1))
        downs[key], ups[key] = part.down, ups[key] + up if key in ups else up
    return _Factors(np.concatenate([*downs.values()]), np.concatenate([*ups.values()], 1), scale)


def _whole(
    model: Decoder, adapted: set[str], table: str, is_resized: bool
) -> tuple[dict[str, np.ndarray], set[str]]:
    """The weights that the base cannot give, and the modules among them that were trained."""
    leaves = [leaf for leaf in describe_leaves(model) if not is_adapter(leaf.path)]
    tensors = tensors_of(leaves, model.config)
    modules = {leaf.path: {module_of(x.name) for x in tensors[leaf.path]} for leaf in leaves}
    saved = {module for leaf in leaves if leaf.trainable for module in modules[leaf.path]}
    if both := sorted(saved & adapted):
        raise ShardingError(
            f"{both[0]} has LoRA and weights of its own that train, which PEFT cannot store. "
            "Export the model whole."
        )
    # As PEFT does: an adapter that came with tables of its own must not lose them.
    kept = saved | ({table, HEAD} if is_resized else {table, HEAD} & adapted)
    found = dict(whole_tensors(model, [x for x in leaves if modules[x.path] & kept], merge=False))
    if model.config.tied and table in kept:
        found[f"{HEAD}.weight"] = found[f"{table}.weight"]
        saved |= {HEAD} if table in saved else set()
    names = {f"{module}.weight": f"{module}.base_layer.weight" for module in adapted}
    return {names.get(name, name): x for name, x in found.items()}, saved


def _plain(number: float) -> float:
    """Some readers want alpha to be an integer."""
    return round(number) if abs(number - round(number)) < 1e-9 else number
