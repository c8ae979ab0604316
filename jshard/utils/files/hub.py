"""The files of a Hugging Face checkpoint, in a folder or on the hub."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from jshard.utils.errors import ShardingError
from jshard.utils.files import disk
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import as_path
from jshard.utils.log import log

Source = str | os.PathLike[str]

PINNED: dict[str, str] = {}  # For these hub names, this commit is read in place of the newest.

_RECHECK_SECONDS = 60


class _NotFetched(ShardingError):
    """The model may have the file, but neither the hub nor its cache gave it."""


def find_file(source: Source, name: str, *, quiet: bool = False) -> Path | None:
    """The local path of a file that the checkpoint need not have, downloaded if need be.

    With no hub to ask, one that is not in the cache is None too, with a line on stderr. One that
    the hub withholds is refused. If it is `quiet`, the caller can do without it.
    """
    try:
        return _locate(source, name)
    except _NotFetched:
        if _snapshot(source) is None:  # Nothing of it has ever been had, so its name may be wrong.
            raise
        if not quiet:
            if _is_hub_up(str(source)):
                raise
            _report_lack(str(source), name)
        return None


def require_known(source: Source, name: str) -> None:
    """Refuse to go on with no way to tell whether the checkpoint has this file."""
    _locate(source, name)


def require_file(source: Source, name: str) -> Path:
    path = _locate(source, name)
    if path is None:
        raise ShardingError(f"The checkpoint {source} has no {name}.")
    return path


def find_folder(source: Source, name: str) -> list[Path]:
    """The files in a subfolder that the checkpoint need not have."""
    folder = as_path(source)
    if not folder.is_dir():
        if (listed := _listing(str(source))) is not None:
            inside = sorted(x for x in listed if x.rpartition("/")[0] == name)
            return [path for x in inside if (path := find_file(source, x))]
        folder = _snapshot(source) or folder
        # Only a model with a template in a file of its own can have further ones.
        if (folder / "chat_template.jinja").exists() and not (folder / name).is_dir():
            _report_lack(str(source), f"{name}/")
    return sorted(path for path in (folder / name).glob("*") if path.is_file())


def revision_of(source: str) -> str | None:
    """The commit that a hub name's files have come from."""
    if "/" not in source or as_path(source).exists():
        return None
    return snapshot.name if (snapshot := _snapshot(source)) else None


def absolute(source: Source) -> str:
    """A name for it that works from any folder."""
    folder = as_path(source)
    return disk.absolute(folder) if folder.exists() else str(source)


@functools.cache  # so that each is said once
def _report_lack(source: Source, name: str) -> None:
    log(
        f"Going on without {name} of {source}, which is not in the cache and could not be fetched. "
        f"If the model has one, run `hf download {source}` where the hub can be reached."
    )


def _locate(source: Source, name: str) -> Path | None:
    """None only if the checkpoint is known to have no such file."""
    folder = as_path(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not isinstance(source, str) or is_url(source) or folder.exists():
        raise ShardingError(f"{source} is not a folder. Give the one that holds config.json.")
    is_down = False
    try:
        is_down = not _is_hub_up(source)
        options: Any = {"revision": PINNED.get(source), "local_files_only": is_down}
        return Path(huggingface_hub.hf_hub_download(source, name, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise ShardingError(
            f"{source} is neither a folder nor a model's name on the hub."
        ) from error
    except Exception as error:  # The HTTP library's own errors come through too.
        if _is_known_missing(source, name, error):
            return None
        cause = "it is offline or cannot be reached" if is_down else type(error).__name__
        raise _NotFetched(
            f"{source} is not a folder, and its {name} could not be had from the Hugging Face hub "
            f"({cause}) or its cache. Check the name and the network. For a gated model, accept "
            "its licence on the hub and run `hf auth login`."
        ) from error


def _is_known_missing(source: str, name: str, error: Exception) -> bool:
    # A mirror's 404 lacks the header by which the library tells a missing file from a failure.
    if _status(error.__cause__) == 404 and name != "config.json":
        return True
    if not isinstance(_cached(source, name), str | None):
        return True
    listed = _listing(source)
    return listed is not None and name not in listed


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cached(source: str, name: str) -> Any:
    return huggingface_hub.try_to_load_from_cache(source, name, revision=PINNED.get(source))


def _snapshot(source: Source) -> Path | None:
    """The cache's folder of the model."""
    names = ("config.json", "tokenizer.json", "adapter_config.json")
    paths = (_cached(str(source), name) for name in names)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _listing(source: str) -> list[str] | None:
    """The model's files, by the hub or else by the list that some downloads leave in the cache."""
    with contextlib.suppress(Exception):
        if _is_hub_up(source):
            return huggingface_hub.list_repo_files(source, revision=PINNED.get(source))
    with contextlib.suppress(Exception):
        return [
            file.path
            for file in huggingface_hub.get_cached_repo_tree(source, revision=PINNED.get(source))
        ]
    return None


def _is_hub_up(source: str) -> bool:
    """Asked once, since the library would retry each file that is not cached for half a minute."""
    url = huggingface_hub.hf_hub_url(source, "config.json")
    return not constants.HF_HUB_OFFLINE and _answers(url, time.monotonic() // _RECHECK_SECONDS)


@functools.lru_cache(maxsize=16)
def _answers(url: str, _period: float) -> bool:
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return (_status(error) or 500) < 500
    return True


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ShardingError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, dict):
        raise ShardingError(f"{path} must hold a JSON object.")
    return content


def weight_files(source: Source) -> Iterable[Path]:
    named = read_json(require_file(source, "config.json")).get("transformers_weights")
    if named and (Path(str(named)).name != named or ".safetensors" not in named):
        raise ShardingError(f"In {source}, transformers_weights must name safetensors beside it.")
    names = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
    # The search raises, on its second pass, if a file may exist but could not be fetched.
    searches = (functools.partial(find_file, quiet=True), _locate)
    index = next((path for find in searches for x in names if (path := find(source, x))), None)
    if index is None:
        raise ShardingError(
            f"The checkpoint {source} has no {names[0]}. Pickled weights (.bin, .pt) are "
            "never loaded: save them again with transformers' save_pretrained. To train its "
            "config from random weights, give --from-scratch."
        )
    if index.suffix == ".safetensors":
        return [index]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(x)).name != x for x in files.values()):
        raise ShardingError(f"{index} must have a weight_map from tensors to files beside it.")
    return [require_file(source, name) for name in sorted(set(files.values()))]
