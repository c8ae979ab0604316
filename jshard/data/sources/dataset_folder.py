"""The files of one split in a dataset's folder, as the hub and the datasets library lay it out."""

import collections
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from jshard.utils.errors import ShardingError
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import explained
from jshard.utils.log import log
from jshard.utils.text import counted

Split = Literal["train", "validation"]

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config|metadata|stats|croissant)\.json"
    r"|(readme|licen[cs]e|notice|requirements)(\..*)?|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_MAX_CARD = 2**24


def files_of_split(
    folder: Path, split: Split, format_of: Callable[[Path], str | None]
) -> list[Path]:
    """Those that the dataset's card lists, or else those that are named for the split."""
    if (folder / "refs/main").is_file():  # The hub's cache keeps each revision in its own folder.
        with explained(f"read {folder}"):
            folder = folder / "snapshots" / (folder / "refs/main").read_text().strip()
    every = _files(folder, "**")
    splits = _in_card(folder) or _by_name(folder, [path for path in every if format_of(path)])
    if not splits:
        raise ShardingError(
            f"The folder {folder} has no JSON, CSV, Parquet, Arrow, .txt or token files. For "
            f"others, give a glob: '{folder / '*.md'}'."
        )
    name = _choose(list(splits), split, folder)
    if not splits[name]:
        raise ShardingError(f"{folder} lacks the files of its split {name!r}. Download them.")
    # Some datasets have the same records in two formats.
    counts = collections.Counter(str(format_of(path)) for path in splits[name])
    commonest = max(counts, key=lambda kind: (counts[kind], kind == "parquet", kind == "jsonl"))
    files = [path for path in splits[name] if str(format_of(path)) == commonest]
    _report_missing_shards(files)
    left = sorted(set(every) - set(files))
    others = f", and leaving {len(left):,} such as {left[0].relative_to(folder)}" if left else ""
    of = f" of the split {name!r}" if name else ""
    log(f"Taking {counted(len(files), 'file')}{of} from {folder}{others}.")
    return files


def _files(folder: Path, pattern: str) -> list[Path]:
    """By name. Hidden files and folders are left out, as glob leaves them."""
    pattern = pattern.replace("**.", "**/*.")
    if is_url(folder):
        inside = (
            str(path.relative_to(folder)) for path in folder.glob(re.sub(r"\*\*$", "**/*", pattern))
        )
        names = [name for name in inside if "/." not in f"/{name}"]
    else:
        names = glob.glob(pattern, root_dir=folder, recursive=True)
    paths = (folder / name for name in sorted(names) if not name.startswith("__"))
    return [path for path in paths if not (path.is_dir() or _NOT_DATA.fullmatch(path.name))]


def _split_in(text: str) -> str:
    found = (
        name
        for name, words in _WORDS.items()
        if re.search(rf"(^|[-._ 0-9/])({words})($|[-._ 0-9/])", text.lower())
    )
    return next(found, "")


def _by_name(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    splits = collections.defaultdict(list)
    for path in files:
        shard = re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", path.name)
        parents = str(path.parent.relative_to(folder))
        own = shard[1] if shard and _split_in(shard[1]) else _split_in(path.name)
        splits[_split_in(parents) or own].append(path)
    return splits


def _choose(names: list[str], split: Split, folder: Path) -> str:
    for wanted in ("train", "") if split == "train" else ("validation", "test"):
        found = [wanted] if wanted in names else [x for x in names if _split_in(x) == wanted]
        if len(found) == 1:
            return found[0]
        if found:
            break
    # A folder of one split, such as dataset/test, was chosen for what it is.
    if len(names) == 1 and (split == "train" or _split_in(names[0]) != "train"):
        return names[0]
    raise ShardingError(
        f"{folder} has the splits {', '.join(map(repr, names))}, and not exactly one for "
        f"{split.replace('train', 'training')}. Name the files with a glob."
    )


def _in_card(folder: Path) -> dict[str, list[Path]]:
    """The splits of the default subset, if the YAML at the top of README.md lists any."""
    import yaml

    if not (card := folder / "README.md").is_file():
        return {}
    with explained(f"read {card}"), card.open(encoding="utf-8-sig", errors="replace") as file:
        header = re.match(r"\s*---\n(.*?)\n---", file.read(_MAX_CARD), re.DOTALL)
    try:
        subsets = ((header and yaml.safe_load(header[1])) or {}).get("configs")
        return _splits_of(_default(subsets, folder), folder) if subsets else {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ShardingError(
            f"Cannot read the configs at the top of {card} ({error}). Name the files with a glob."
        ) from error


def _default(subsets: list[Any], folder: Path) -> Any:
    """The one that is marked, or of which alone the files were downloaded."""
    here = [x for x in subsets if any(_splits_of(x, folder).values())] or subsets
    marked = [x for x in here if x.get("default") or x.get("config_name") == "default"]
    if marked or len(here) == 1:
        return (marked or here)[0]
    names = ", ".join(f"{x['config_name']:.40}" for x in here[:8] if type(x["config_name"]) is str)
    raise ShardingError(
        f"{folder} has {len(here)} subsets ({names}) and no default. Give the folder of one."
    )


def _splits_of(subset: Any, folder: Path) -> dict[str, list[Path]]:
    base, listed = folder / subset.get("data_dir", ""), subset.get("data_files")
    if listed is None:
        return _by_name(base, _files(base, "**")) if base != folder else {}
    if isinstance(listed, dict):
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    elif isinstance(listed, str) or isinstance(listed[0], str):
        listed = [{"split": "train", "path": listed}]
    splits = {}
    for entry in listed:
        patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        for pattern in patterns:
            place = os.path.normpath(os.path.join(subset.get("data_dir", ""), pattern))
            if os.path.isabs(place) or place.startswith(".."):
                raise ShardingError(f"{folder}/README.md names {place}, outside of its folder.")
        splits[entry["split"]] = list(dict.fromkeys(x for p in patterns for x in _files(base, p)))
    return splits


def _report_missing_shards(files: list[Path]) -> None:
    """A part of a large dataset is often fetched on purpose, so this only tells."""
    totals = {int(found[1]) for path in files if (found := re.search(r"-of-(\d{5})", path.name))}
    if len(totals) == 1 and len(files) < (total := totals.pop()):
        log(f"Only {len(files):,} of the split's {total:,} shards are in {files[0].parent}.")
