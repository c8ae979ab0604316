"""Write a model as a folder that transformers loads."""

import collections
import functools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors.numpy import save_file

from jshard import ShardingError
from jshard.data.template import ChatTemplate
from jshard.data.tokenizer import Tokenizer
from jshard.models.decoder import Decoder
from jshard.models.family import Tensor
from jshard.models.hub.config import settings_for
from jshard.models.hub.places import tensors_of
from jshard.models.hub.text_files import text_files
from jshard.models.lora import adapter_of, is_adapter
from jshard.models.sharding import to_host
from jshard.sharding.planner import float_dtype
from jshard.utils import disk, processes
from jshard.utils import hub_files as files
from jshard.utils.trees import Leaf, describe_leaves, leaves_with_paths

_PARTIAL = ".partial"


def export(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    source: files.Source | None = None,
    tokenizer: files.Source | Tokenizer | None = None,
    chat_template: files.Source | ChatTemplate | None = None,
    stop: Iterable[int] = (),
    file_bytes: int = 2**31,
) -> Path:
    """Write `model`, from any mesh, to a new or empty folder: unpadded, and with LoRA merged.

    Args:
      model: from `load` or `create`, or a train state's `params`. Every process must call this.
      folder: gets its config.json last, so a folder with one is whole.
      dtype: of the files. By default nothing is rounded: a tensor goes back in the dtype that it
        was loaded from if that holds its values exactly, and otherwise in its own.
      source: the checkpoint whose tokenizer and other settings are copied. By default, the one
        that the model was loaded from.
      tokenizer: "bytes", a tokenizer.json, a folder or a hub name, in place of the source's.
      chat_template: a Jinja file, or a folder or hub name with one, in place of the tokenizer's.
      stop: the tokens that training put after a text. They join those at which generation stops.
      file_bytes: about how much goes in one file, and so is held on the host at once.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(f"export takes one of jshard's models, not a {type(model).__name__}.")
    folder, dtype = Path(folder).expanduser(), float_dtype("dtype", dtype)
    source = model.origin.source if source is None else source
    inherited = files.read_json(files.require_file(source, "config.json")) if source else {}
    extras, tokens = text_files(source, tokenizer, chat_template, stop, model.config.vocabulary)
    settings = settings_for(model.config, inherited) | tokens
    writer = _Writer(folder)
    processes.on_first(writer.begin)
    try:
        for tensors in _in_files(_tensors(model, dtype), file_bytes):
            processes.on_first(functools.partial(writer.add, tensors))
            tensors.clear()
        processes.on_first(lambda: writer.finish(settings, extras))
    finally:
        if processes.is_first():
            shutil.rmtree(folder / _PARTIAL, ignore_errors=True)
    return folder


def require_empty(folder: Path) -> None:
    """What an export that was killed has left does not count."""
    with disk.explained(f"write to {folder}"):
        if folder.exists() and any(path.name != _PARTIAL for path in folder.iterdir()):
            raise ShardingError(f"{folder} is not empty. Export to a new folder.")


def _tensors(model: Decoder, dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
    leaves = [leaf for leaf in describe_leaves(model) if not is_adapter(leaf.path)]
    arrays, wanted = dict(leaves_with_paths(model)), tensors_of(leaves, model.config)
    parts: dict[str, list[tuple[Tensor, Leaf, int]]] = collections.defaultdict(list)
    for leaf in leaves:
        for layer, tensor in enumerate(wanted[leaf.path]):
            parts[tensor.name].append((tensor, leaf, layer))

    def value(leaf: Leaf, layer: int) -> np.ndarray:
        def fetch(x: jax.Array) -> np.ndarray:
            return to_host(x[layer] if leaf.stacked else x)

        weight = fetch(arrays[leaf.path])
        if adapter := adapter_of(model, leaf):
            a, b = (fetch(x[...]).astype(np.float32) for x in (adapter.a, adapter.b))
            return weight.astype(np.float32) + adapter.scale * np.tensordot(a, b, 1)
        return weight

    for name, pieces in parts.items():
        whole = _fused([(tensor, value(leaf, layer)) for tensor, leaf, layer in pieces])
        spelling, loaded_from = model.origin.tensors.get(name, (name, whole.dtype))
        with np.errstate(over="ignore"):
            narrow = whole.astype(loaded_from if dtype is None else dtype, copy=False)
        if dtype is None:
            is_exact = narrow is whole or narrow.astype(whole.dtype).tobytes() == whole.tobytes()
            narrow = narrow if is_exact else whole
        elif np.isinf(narrow).sum() > np.isinf(whole).sum():
            raise ShardingError(f"{name} has values too large for {dtype}. Choose a wider dtype.")
        yield spelling, narrow


def _fused(pieces: list[tuple[Tensor, np.ndarray]]) -> np.ndarray:
    """The stored tensor that these parameters are parts of."""
    whole = np.zeros(
        pieces[0][0].shape, functools.reduce(jnp.promote_types, (x.dtype for _, x in pieces))
    )
    for tensor, value in pieces:
        view = tensor.inward(whole)
        is_padded = view.size != math.prod(value.shape)
        value = value[tuple(map(slice, view.shape))] if is_padded else value.reshape(view.shape)
        if tensor.outward:
            whole[...] = tensor.outward(value)
        elif np.may_share_memory(view, whole):
            view[...] = value
        else:
            raise ShardingError(
                f"The Tensor {tensor.name} is not read by a view, so needs outward=."
            )
    return whole


def _in_files(
    tensors: Iterator[tuple[str, np.ndarray]], file_bytes: int
) -> Iterator[dict[str, np.ndarray]]:
    held: dict[str, np.ndarray] = {}
    size = 0
    for name, array in tensors:
        if held and size + array.nbytes > file_bytes:
            yield held
            held, size = {}, 0
        held[name], size = array, size + array.nbytes
    yield held


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._partial = folder, folder / _PARTIAL
        self._names: list[list[str]] = []  # of the tensors in each file
        self._dtype: Any = None
        self._bytes = 0

    def begin(self) -> None:
        require_empty(self._folder)
        with disk.explained(f"write to {self._folder}"):
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir(parents=True)

    def add(self, tensors: dict[str, np.ndarray]) -> None:
        try:
            save_file(tensors, self._partial / str(len(self._names)), metadata={"format": "pt"})
        except (OSError, safetensors.SafetensorError) as error:
            raise ShardingError(f"Cannot write to {self._folder}: {error}.") from error
        self._names.append(list(tensors))
        for array in tensors.values():
            self._dtype = jnp.promote_types(self._dtype or array.dtype, array.dtype)
            self._bytes += array.nbytes

    def finish(self, settings: dict[str, Any], extras: dict[str, bytes]) -> None:
        count = len(self._names)
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if count == 1:
            names = ["model.safetensors"]
        else:
            places = {x: name for name, held in zip(names, self._names, strict=True) for x in held}
            index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
            extras = {**extras, "model.safetensors.index.json": json.dumps(index).encode()}
        # transformers loads in this dtype, so it must hold every tensor.
        settings = {**settings, "dtype": str(self._dtype), "torch_dtype": str(self._dtype)}
        extras = {**extras, "config.json": json.dumps(settings, indent=2).encode()}
        with disk.explained(f"write to {self._folder}"):
            for name, content in extras.items():
                (self._partial / name).parent.mkdir(exist_ok=True)
                (self._partial / name).write_bytes(content)
            for i, name in enumerate(names):
                shutil.copymode(self._partial / "config.json", self._partial / str(i))
                (self._partial / str(i)).rename(self._partial / name)
            for name in [*names, *extras]:
                disk.sync(self._partial / name)
            for name in dict.fromkeys(Path(x).parts[0] for x in [*names, *extras]):
                (self._partial / name).rename(self._folder / name)
