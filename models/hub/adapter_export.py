"""A model's LoRA alone, as PEFT stores it."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jshard.models.hub.adapter_config import settings_of_adapter
from jshard.models.hub.adapter_places import (
    HEAD,
    PREFIX,
    AdaptedMatrix,
    as_peft_stores,
    factor_names,
    indices_of,
    matrices_in_checkpoint,
    wrapper_of,
)
from jshard.models.hub.multimodal import whole_name
from jshard.models.hub.weights import whole_tensors
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import adapters_in
from jshard.models.lora import adapter_of, has_lora, is_beside_weight
from jshard.models.places import tensors_of
from jshard.models.sharding import to_host
from jshard.utils.errors import ShardingError
from jshard.utils.trees import describe_leaves


class _Factors(NamedTuple):
    down: np.ndarray  # PEFT's A: experts or 1, rank, inputs
    up: np.ndarray  # its B: experts or 1, outputs, rank
    scale: float


def adapter_files(
    model: Decoder, base_vocabulary: int | None, is_multimodal: bool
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
        joined[HEAD] = _Factors(up.mT, down.mT, scale)

    is_resized = base_vocabulary not in (None, model.config.vocabulary)
    tensors, saved = _whole(model, set(joined), table, is_resized)
    parameters = {module for x in matrices if x.is_parameter for module in x.modules}
    for module, (down, up, _) in joined.items():
        owner = wrapper_of(module, joined.__contains__) if module in parameters else module
        tensors.update(
            zip(factor_names(owner, module in tables), as_peft_stores(down, up), strict=True)
        )
    spelt = whole_name if is_multimodal else str
    shapes = {
        spelt(name): (x.down.shape[1], _plain(x.scale * x.down.shape[1]))
        for name, x in joined.items()
    }
    modules = {HEAD, *(spelt(module) for x in matrices for module in x.modules)}
    # PEFT takes a bare name for the experts' too, and any ending for a vision tower's.
    last_parts = None if is_multimodal else 2 if parameters else 1
    settings = settings_of_adapter(shapes, modules, set(map(spelt, parameters)), last_parts)
    settings["modules_to_save"] = sorted(map(spelt, saved)) or None
    settings["lora_dropout"] = max(x.dropout for x in adapters_in(model).values())
    layers = (
        x for x in matrices if not (x.is_table or x.is_parameter) and joined.keys() & x.modules
    )
    settings["fan_in_fan_out"] = any(not indices_of(x, x.tensors[0]).is_transposed for x in layers)
    if model.config.tied and (table in joined or table in saved):
        settings["ensure_weight_tying"] = True
    return {PREFIX + spelt(k): np.ascontiguousarray(x) for k, x in tensors.items()}, settings


def _factors_of(model: Decoder, matrix: AdaptedMatrix) -> Iterator[tuple[str, _Factors]]:
    """For each layer, over all the inputs and outputs of the module that the matrix is part of."""
    if (adapter := adapter_of(model, matrix.leaf)) is None:
        return
    leading, rank = (len(matrix.modules), math.prod(matrix.experts)), adapter.a.shape[-1]
    all_a = to_host(adapter.a[...]).reshape(*leading, -1, rank)
    all_b = to_host(adapter.b[...]).reshape(*leading, rank, -1)
    for module, tensor, a, b in zip(matrix.modules, matrix.tensors, all_a, all_b, strict=True):
        at = indices_of(matrix, tensor)
        a, b = a[:, : len(at.inputs)], b[..., : len(at.outputs)]
        is_used = a.any(axis=(0, 1)) | b.any(axis=(0, 2))  # The rest pads a stack to one rank.
        down = np.zeros((len(a), is_used.sum(), at.module_inputs), a.dtype)
        up = np.zeros((len(a), at.module_outputs, is_used.sum()), b.dtype)
        down[..., at.inputs], up[:, at.outputs] = a.mT[:, is_used], b[:, is_used].mT
        if is_used.any():
            yield module, _Factors(down, up, adapter.scale)


def _joined(parts: list[_Factors]) -> _Factors:
    """One update that is the sum of these. Their ranks add up, but for those that share an A."""
    scale, downs, ups = parts[0].scale, dict[bytes, np.ndarray](), dict[bytes, np.ndarray]()
    for part in parts:
        key, up = part.down.tobytes(), part.up * (part.scale / (scale or 1))
        downs[key], ups[key] = part.down, ups[key] + up if key in ups else up
    return _Factors(np.concatenate([*downs.values()], 1), np.concatenate([*ups.values()], 2), scale)


def _whole(
    model: Decoder, adapted: set[str], table: str, is_resized: bool
) -> tuple[dict[str, np.ndarray], set[str]]:
    """The weights that the base cannot give, and the modules among them that were trained."""
    leaves = [leaf for leaf in describe_leaves(model) if not is_beside_weight(leaf.path)]
    tensors = tensors_of(leaves, model.config)
    modules = {
        leaf.path: {x.name.rpartition(".")[0] for x in tensors[leaf.path]} for leaf in leaves
    }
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
