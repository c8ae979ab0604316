"""Write a model as a folder that transformers loads."""

import dataclasses
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors.numpy import save_file

from jshard import ShardingError
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.models.family import Settings
from jshard.models.hub.adapter_config import BASE_OVERRIDES
from jshard.models.hub.adapter_config import FILE as ADAPTER_CONFIG
from jshard.models.hub.adapter_export import adapter_files
from jshard.models.hub.adapter_places import WEIGHTS as ADAPTER_WEIGHTS
from jshard.models.hub.config import context_overrides, is_part_of, read_config, settings_for
from jshard.models.hub.multimodal import PROCESSOR_FILES
from jshard.models.hub.safetensors_files import Stored
from jshard.models.hub.stored import find_tensors
from jshard.models.hub.text_files import read_files, text_files
from jshard.models.hub.weights import narrowed, whole_tensors
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import buffer_paths
from jshard.models.lora import is_beside_weight
from jshard.models.places import tensors_of
from jshard.models.registry import find_family
from jshard.sharding.plan.planner import float_dtype
from jshard.utils.current_mesh import no_mesh
from jshard.utils.files import disk
from jshard.utils.files import hub as files
from jshard.utils.files.buckets import is_url
from jshard.utils.log import log
from jshard.utils.runtime import processes
from jshard.utils.trees import describe_leaves

_PARTIAL = ".partial"


@no_mesh()
def export(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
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
      adapter: write only the LoRA, as PEFT loads it, and the tokenizer.
      dtype: of the files. By default nothing is rounded: a tensor goes back in the dtype that it
        was loaded from if that holds its values exactly, and otherwise in its own.
      source: the checkpoint whose tokenizer and other settings are copied. By default, the one
        that the model was loaded from. So are its tensors that the model does not use, such as a
        vision tower's.
      tokenizer: "bytes", a tokenizer.json, a folder or a hub name, in place of the source's.
      chat_template: a Jinja file, or a folder or hub name with one, in place of the tokenizer's.
      stop: the tokens that training put after a text. They join those at which generation stops.
      file_bytes: about how much goes in one file, and so is held on the host at once.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(f"export takes one of jshard's models, not a {type(model).__name__}.")
    folder, dtype = disk.named_path("folder", folder), float_dtype("dtype", dtype)
    source = model.origin.source if source is None else source
    tokenizer = tokenizer or model.origin.tokenizer
    stop = [*stop, *model.origin.ends]
    if chat_template is None and isinstance(tokenizer, Tokenizer) and tokenizer.templates:
        chat_template = load_template(tokenizer)
    inherited = files.read_json(files.require_file(source, "config.json")) if source else {}
    extras, tokens = text_files(source, tokenizer, chat_template, stop, model.config)
    target = folder
    if is_url(target):  # Process 0 writes it whole, and then sends it.
        processes.on_first(lambda: require_empty(target))
        folder = Path(tempfile.mkdtemp(prefix="jshard-export-"))
    writer = _Writer(folder)
    groups: Iterable[dict[str, np.ndarray]]
    if adapter:
        vocabulary = read_config(source).vocabulary if source else None
        tensors, settings = adapter_files(model, vocabulary, is_part_of(model.config, inherited))
        settings["base_model_name_or_path"] = source and files.absolute(source)
        if source and (overrides := context_overrides(model.config, read_config(source))):
            settings[BASE_OVERRIDES] = overrides
            log(f"PEFT does not read {BASE_OVERRIDES}. Load its base with {overrides}.")
        groups = [{name: narrowed(name, x, dtype) for name, x in tensors.items()}]
        finish = functools.partial(writer.finish_adapter, settings, extras)
    else:
        settings = settings_for(model.config, inherited) | tokens
        model, carried = _beside_source(model, source, inherited)
        if source and is_part_of(model.config, inherited):
            extras = (
                read_files({x: files.find_file(source, x, quiet=True) for x in PROCESSOR_FILES})
                | extras
            )
        groups = _in_files(_tensors(model, dtype, carried), file_bytes)
        apart = {*_of_own_dtype(model), *(x.name for x in carried)}
        finish = functools.partial(writer.finish_model, settings, extras, apart)
    processes.on_first(writer.begin)
    try:
        for tensors in groups:
            processes.on_first(functools.partial(writer.add, tensors))
            tensors.clear()
        processes.on_first(finish)
        if is_url(target):
            processes.on_first(lambda: _send(folder, target))
    finally:
        if is_url(target) or processes.is_first():
            shutil.rmtree(folder if is_url(target) else folder / _PARTIAL, ignore_errors=True)
    return target


def _send(folder: Path, target: Any) -> None:
    paths = (path for path in folder.rglob("*") if path.is_file())
    with disk.explained(f"write to {target}"):
        for path in sorted(paths, key=lambda x: x.name in ("config.json", "adapter_config.json")):
            target.fs.put_file(str(path), (target / str(path.relative_to(folder))).path)


def require_empty(folder: Path) -> None:
    """What an export that was killed has left does not count."""
    with disk.explained(f"write to {folder}"):
        if folder.exists() and any(path.name != _PARTIAL for path in folder.iterdir()):
            raise ShardingError(f"{folder} is not empty. Export to a new folder.")


def _beside_source(
    model: Decoder, source: files.Source | None, settings: Settings
) -> tuple[Decoder, list[Stored]]:
    """The model with its tensors spelt as the source's are, and those that only the source has."""
    is_alike = settings.get("model_type") == model.config.model_type
    may_carry = is_part_of(model.config, settings) or (
        is_alike and find_family(model.config).is_carried
    )
    if source is None or not may_carry or model.origin.is_from_scratch:
        return model, []
    contents, copy = find_tensors(source, read_config(source)), jax.tree.map(lambda x: x, model)
    copy.origin = dataclasses.replace(model.origin, tensors=contents.spellings)
    return copy, contents.carried


def _tensors(model: Decoder, dtype: Any, carried: list[Stored]) -> Iterator[tuple[str, np.ndarray]]:
    leaves = [leaf for leaf in describe_leaves(model) if not is_beside_weight(leaf.path)]
    buffers = _names_of(model, buffer_paths(model))
    for name, whole in whole_tensors(model, leaves, merge=True):
        spelling, loaded_from = model.origin.tensors.get(name, (name, None))
        yield spelling, narrowed(name, whole, None if spelling in buffers else dtype, loaded_from)
    for stored in carried:
        whole = np.array(stored.map(), order="C")
        yield stored.name, whole.astype(jnp.bfloat16) if stored.is_quantized else whole


def _of_own_dtype(model: Decoder) -> set[str]:
    """Buffers, and small weights that came in float32, as some do in a narrower checkpoint."""
    leaves = [x for x in describe_leaves(model) if not is_beside_weight(x.path)]
    small = {x.path for x in leaves if len(x.shape) == 1 + x.stacked or "/router/" in x.path}
    wide = {spelling for spelling, dtype in model.origin.tensors.values() if dtype == jnp.float32}
    return _names_of(model, buffer_paths(model)) | (_names_of(model, small) & wide)


def _names_of(model: Decoder, paths: set[str]) -> set[str]:
    leaves, spelt = [x for x in describe_leaves(model) if x.path in paths], model.origin.tensors
    names = (x.name for own in tensors_of(leaves, model.config, spelt).values() for x in own)
    return {spelt.get(name, (name,))[0] for name in names}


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
        self._dtypes: dict[str, Any] = {}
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
        for name, array in tensors.items():
            self._dtypes[name] = array.dtype
            self._bytes += array.nbytes

    def finish_adapter(self, settings: dict[str, Any], extras: dict[str, bytes]) -> None:
        config = json.dumps(settings, indent=2).encode()
        self._publish([ADAPTER_WEIGHTS], {**extras, ADAPTER_CONFIG: config})

    def finish_model(
        self, settings: dict[str, Any], extras: dict[str, bytes], apart: set[str]
    ) -> None:
        """The tensors in `apart` have no say in the checkpoint's dtype."""
        count = len(self._names)
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if count == 1:
            names = ["model.safetensors"]
        else:
            places = {x: name for name, held in zip(names, self._names, strict=True) for x in held}
            index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
            extras = {**extras, "model.safetensors.index.json": json.dumps(index).encode()}
        # transformers loads in this dtype, so it must hold every tensor.
        dtypes = {dtype for name, dtype in self._dtypes.items() if name not in apart}
        dtype = str(functools.reduce(jnp.promote_types, dtypes))
        settings = {**settings, "dtype": dtype, "torch_dtype": dtype}
        self._publish(names, {**extras, "config.json": json.dumps(settings, indent=2).encode()})

    def _publish(self, names: list[str], extras: dict[str, bytes]) -> None:
        """`names` are for the files of tensors. The last of `extras` is the last to appear."""
        with disk.explained(f"write to {self._folder}"):
            for name, content in extras.items():
                (self._partial / name).parent.mkdir(exist_ok=True)
                (self._partial / name).write_bytes(content)
            for i, name in enumerate(names):
                shutil.copymode(self._partial / [*extras][-1], self._partial / str(i))
                (self._partial / str(i)).rename(self._partial / name)
            for name in [*names, *extras]:
                disk.sync(self._partial / name)
            for name in dict.fromkeys(Path(x).parts[0] for x in [*names, *extras]):
                (self._partial / name).rename(self._folder / name)
