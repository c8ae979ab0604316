"""Put the LoRA that PEFT wrote on a model."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.models.hub.adapter_config import BASE_OVERRIDES, AdapterConfig, read_adapter_config
from jshard.models.hub.adapter_places import (
    HEAD,
    PREFIX,
    WEIGHTS,
    AdaptedMatrix,
    Indices,
    by_expert,
    factor_names,
    indices_of,
    matrices_in_checkpoint,
    wrapper_of,
)
from jshard.models.hub.config import with_overrides
from jshard.models.hub.loading import read_slice
from jshard.models.hub.multimodal import text_name, whole_name
from jshard.models.hub.safetensors_files import DTYPES, Stored, listed, read_header
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import Adapter, base_weight
from jshard.models.lora import freeze, has_lora, owner_of
from jshard.models.places import module_of, tensors_of
from jshard.models.registry import find_family
from jshard.models.vocabulary import laid_out_like, with_tables
from jshard.sharding.plan.planner import float_dtype
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError, ShardingWarning
from jshard.utils.files import hub as files
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import describe_leaves, is_scales


@no_mesh()
def load_adapter(model: Decoder, source: files.Source, *, dtype: Any = None) -> Decoder:
    """A frozen copy of `model` with the LoRA in a folder that PEFT wrote, or with that hub name.

    The adapter and its `modules_to_save` can be trained further. The frozen weights are cast to
    `dtype`, as in `add_lora`.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(
            f"load_adapter takes one of jshard's models, not a {type(model).__name__}."
        )
    if has_lora(model):
        raise ShardingError("This model has LoRA already. Export it to merge that, and load it.")
    dtype, config = float_dtype("dtype", dtype), read_adapter_config(source)
    reader = _Reader(config)
    model = reader.with_tables_to_fit(model)
    model, trained = reader.with_whole_weights(model)
    model = freeze(model, dtype, trained)
    if overrides := config.settings.get(BASE_OVERRIDES):
        extended = with_overrides(model.config, overrides)
        model.config = extended if extended.context >= model.config.context else model.config
    for matrix in matrices_in_checkpoint(model):
        if adapter := reader.adapter_for(matrix):
            owner_of(model, matrix.leaf.path).lora = adapter
    reader.check_all_was_read(model)
    return model


def adapter_weights(source: files.Source) -> Path:
    if path := files.find_file(source, WEIGHTS):
        return path
    raise ShardingError(
        f"The adapter {source} has no {WEIGHTS}. Pickled weights (.bin) are never loaded: "
        "save them again with PEFT's save_pretrained."
    )


class _Factors(NamedTuple):
    down: np.ndarray  # experts or 1, rank, inputs
    up: np.ndarray  # experts or 1, outputs, rank
    scale: float
    at: Indices


def _speller(example: str) -> Callable[[str], str]:
    """transformers once put the text model's prefix ahead of all else."""
    return whole_name if example.startswith("model.") else "language_model.{}".format


class _Reader:
    def __init__(self, config: AdapterConfig) -> None:
        self._used = set[str]()
        self._factors: dict[str, Stored] = {}
        self._of_base: dict[str, Stored] = {}  # in place of the base's weights
        self._saved: dict[str, Stored] = {}  # of modules_to_save, which are copies that train
        named = {
            x.name.removeprefix(PREFIX): x for x in read_header(adapter_weights(config.source))
        }
        self._of_towers: list[str] = []
        if spelling := next(filter(text_name, named), None):  # Its base is multimodal.
            config = dataclasses.replace(config, spelt=_speller(spelling))
            self._of_towers = [x for x in named if not (text_name(x) or x.startswith(HEAD))]
            named = {text_name(x) or x: y for x, y in named.items() if x not in self._of_towers}
        self._config = config
        for name, stored in named.items():
            plain = name
            for wrapper in (".base_layer.", ".original_module.", ".modules_to_save."):
                plain = plain.replace(wrapper, ".")
            if ".lora_" in name:
                self._factors[name] = stored
            elif config.is_saved(module_of(plain)) and ".original_module." not in name:
                self._saved[plain] = stored
            else:
                self._of_base[plain] = stored

    def with_tables_to_fit(self, model: Decoder) -> Decoder:
        """The adapter may have resized the vocabulary, or treat a tied head and table apart."""
        config, head = model.config, f"{HEAD}.weight"
        table = find_family(config).tensors(config)["embed/embedding"].name
        is_tied = config.tied and self._keeps_tied(table, head)
        if config.tied and (shared := self._of_base.get(table) or self._of_base.get(head)):
            self._of_base |= {table: shared, head: shared}
        if is_tied:
            for found in (self._of_base, self._saved):
                found.pop(head, None)
            for name in factor_names(HEAD, is_table=False):
                self._factors.pop(name, None)
        whole = [(self._of_base | self._saved).get(x) for x in (table, head)[: 2 - is_tied]]
        sizes = {x.shape[0] if x and x.shape else config.vocabulary for x in whole}
        vocabulary = sizes.pop() if len(sizes) == 1 else config.vocabulary
        new = dataclasses.replace(config, tied=is_tied, vocabulary=vocabulary)
        if new == config:
            return model
        embedding = model.embed.embedding[...]
        kernel: Any = paced(embedding.T) if config.tied else base_weight(model.lm_head)
        if vocabulary != config.vocabulary:  # Both are about to be read, so only layout matters.
            shape = (new.padded_vocabulary, new.width)
            embedding = laid_out_like(np.zeros(shape, embedding.dtype), embedding)
            kernel = None if is_tied else laid_out_like(np.zeros(shape[::-1], kernel.dtype), kernel)
        return with_tables(model, new, embedding, kernel)

    def _keeps_tied(self, table: str, head: str) -> bool:
        on_table = factor_names(module_of(table), is_table=True)[0] in self._factors
        on_head = factor_names(HEAD, is_table=False)[0] in self._factors
        if self._config.settings.get("ensure_weight_tying"):
            # PEFT knows a table by this name, or else by the head's being named with it.
            is_known = on_head or head in self._saved or ".embed_tokens." in table
            if is_known and (on_table or (table in self._saved and not on_head)):
                return True
        return not (on_table or on_head or {table, head} & self._saved.keys())

    def with_whole_weights(self, model: Decoder) -> tuple[Decoder, set[str]]:
        """The model with the weights that the adapter holds whole, and which of those train."""
        leaves, (values, structure) = describe_leaves(model), jax.tree.flatten(model)
        tensors = tensors_of([x for x in leaves if not is_scales(x.path)], model.config)
        whole, trained = self._of_base | self._saved, set()
        for i, leaf in enumerate(leaves):
            wanted, shape = tensors.get(leaf.path, []), leaf.shape[leaf.stacked :]
            is_saved = [self._config.is_saved(module_of(x.name)) for x in wanted]
            if not any(is_saved) and not any(x.name in whole for x in wanted):
                continue
            if jnp.issubdtype(leaf.dtype, jnp.integer):
                raise self._error(f"it holds all of {leaf.path}, which is quantized in the model")
            if len(set(is_saved)) > 1:
                raise self._error(f"modules_to_save has only some layers of {leaf.path}, a stack")
            dtype = jnp.promote_types(leaf.dtype, jnp.float32) if is_saved[0] else leaf.dtype
            every = (slice(None),) * len(shape)
            layers = [
                read_slice(self._take(whole, x.name, x.shape), x, shape, dtype, every)
                for x in wanted
            ]
            values[i] = laid_out_like(np.stack(layers) if leaf.stacked else layers[0], values[i])
            if is_saved[0] or any(x.name in self._saved for x in wanted):
                trained.add(leaf.path)
        return jax.tree.unflatten(structure, values), trained

    def adapter_for(self, matrix: AdaptedMatrix) -> Adapter | None:
        """A stack's layers are padded to one rank with zeros, which get no gradient."""
        found = {i: x for i in range(len(matrix.modules)) if (x := self._factors_of(matrix, i))}
        if not found:
            return None
        shape, split = matrix.shape, matrix.input_dims
        leading = len(matrix.modules), math.prod(matrix.experts)
        most = max(x.down.shape[1] for x in found.values())
        scale = max((x.scale for x in found.values()), key=abs)
        a = np.zeros((*leading, math.prod(shape[:split]), most), np.float32)
        b = np.zeros((*leading, most, math.prod(shape[split:])), np.float32)
        for layer, (down, up, own_scale, at) in found.items():
            a[layer, :, : len(at.inputs), : down.shape[1]] = down.mT[:, at.inputs]
            b[layer, :, : down.shape[1], : len(at.outputs)] = (
                own_scale / (scale or 1) * up[:, at.outputs].mT
            )
        stack = (*leading[: matrix.leaf.stacked], *matrix.experts)
        a, b = a.reshape(*stack, *shape[:split], most), b.reshape(*stack, most, *shape[split:])
        dropout = 0.0 if matrix.is_table or matrix.is_parameter else self._config.dropout
        return Adapter(
            jnp.asarray(a), jnp.asarray(b), scale, stacked=matrix.leaf.stacked, dropout=dropout
        )

    def _factors_of(self, matrix: AdaptedMatrix, layer: int) -> _Factors | None:
        config, name, tensor = self._config, matrix.modules[layer], matrix.tensors[layer]
        owners, experts = [name], math.prod(matrix.experts)
        if matrix.is_parameter and config.is_target_parameter(name):
            owners = [wrapper_of(name, config.is_target_parameter)]
        elif matrix.is_parameter:  # Until transformers 5, each expert was a module, as on the hub.
            tensor, experts = matrix.on_the_hub[layer], 1
            name, *_ = owners = [module_of(x.name) for x in tensor.pieces()]
            if factor_names(name, False)[0] not in self._factors or not self._is_target(
                name, matrix
            ):
                return None
        elif not self._is_target(name, matrix):
            return None
        at, rank = indices_of(matrix, tensor), config.rank(name) * experts
        shapes, pairs = ((rank, at.module_inputs), (at.module_outputs, rank)), []
        for owner in owners:
            wanted = zip(factor_names(owner, matrix.is_table), shapes, strict=True)
            down, up = (np.asarray(self._take(self._factors, *x).map(), np.float32) for x in wanted)
            pairs.append(by_expert(down, up, experts))
        downs, ups = zip(*pairs, strict=True)
        return _Factors(np.concatenate(downs), np.concatenate(ups), config.scale(name), at)

    def _is_target(self, module: str, matrix: AdaptedMatrix) -> bool:
        is_linear = not matrix.is_table and module != HEAD
        is_named = self._config.is_target(module, is_linear=is_linear)
        is_stored = factor_names(module, matrix.is_table)[0] in self._factors
        return is_stored if is_named is None else is_named

    def _take(self, found: dict[str, Stored], name: str, shape: tuple[int, ...]) -> Stored:
        if name not in found:
            raise self._error(f"{name} is missing")
        if found[name].shape != shape:
            raise self._error(f"{name} has shape {found[name].shape}, not {shape}")
        if found[name].dtype not in DTYPES:
            raise self._error(f"{name} is {found[name].dtype}, not one of {', '.join(DTYPES)}")
        self._used.add(name)
        return found[name]

    def check_all_was_read(self, model: Decoder) -> None:
        if not has_lora(model):
            raise self._error("its target_modules name none of the model's matrices")
        known = {
            name
            for matrix in matrices_in_checkpoint(model)
            for module in matrix.modules
            for name in factor_names(module, matrix.is_table)
        }
        unread = sorted({*self._factors, *self._of_base, *self._saved} - self._used)
        if unknown := [name for name in unread if name not in known]:
            raise self._error(f"there is no place for {listed(unknown, ', ')}")
        if self._of_towers:
            message = (
                f"The adapter {self._config.source} has {listed(self._of_towers, ', ')} outside "
                "the text model. They are left out."
            )
            warnings.warn(message, ShardingWarning, stacklevel=3)
        if unread:
            message = (
                f"The config of the adapter {self._config.source} does not target "
                f"{listed(unread, ', ')}. As in PEFT, they are left out."
            )
            warnings.warn(message, ShardingWarning, stacklevel=3)

    def _error(self, fault: str) -> ShardingError:
        base = f" It was made for {self._config.base}." if self._config.base else ""
        return ShardingError(
            f"The adapter {self._config.source} does not fit this model: {fault}.{base}"
        )
