"""The files of a Hugging Face checkpoint, in a folder or on the hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jshard.utils.errors import ShardingError

Source = str | os.PathLike[str]


def find_file(source: Source, name: str) -> Path | None:
    """The local path of one of the checkpoint's files, downloaded if need be."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not isinstance(source, str) or folder.exists():
        raise ShardingError(f"{source} is not a folder. Give the one that holds config.json.")
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise ShardingError(
            f"{source} is neither a folder nor a model's name on the hub."
        ) from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # Offline, the cache still remembers which files a model does not have.
        if not isinstance(huggingface_hub.try_to_load_from_cache(source, name), str | None):
            return None
        raise ShardingError(
            f"{source} is not a folder, and its {name} could not be had from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network. For a gated model, accept "
            "its licence on the hub and run `hf auth login`."
        ) from error


def require_file(source: Source, name: str) -> Path:
    path = find_file(source, name)
    if path is None:
        raise ShardingError(f"The checkpoint {source} has no {name}.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ShardingError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, dict):
        raise ShardingError(f"{path} must hold a JSON object.")
    return content


def weight_files(source: Source) -> Iterable[Path]:
    if single := find_file(source, "model.safetensors"):
        return [single]
    index = find_file(source, "model.safetensors.index.json")
    if index is None:
        raise ShardingError(
            f"The checkpoint {source} has no model.safetensors. Pickled weights (.bin, .pt) are "
            "never loaded: save them again with transformers' save_pretrained."
        )
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(x)).name != x for x in files.values()):
        raise ShardingError(f"{index} must have a weight_map from tensors to files beside it.")
    return [require_file(source, name) for name in sorted(set(files.values()))]
