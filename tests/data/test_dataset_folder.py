"""Folders as the hub and the datasets library lay them out. Each file holds its own name."""

import os

import pytest

import jshard
from tests.data.samples import END, bytes_of, json_lines, write

CARD = """---
configs:
- config_name: other
  data_files: other/*
- config_name: default
  data_files:
  - {split: train_sft, path: data/sft-*}
  - {split: test_sft, path: [data/held.jsonl]}
---
# A dataset
"""
BESIDE = ["README.md", ".gitattributes", "dataset_infos.json", ".cache/huggingface/train.json"]


def lay_out(names, folder="set"):
    for name in [*BESIDE, *names]:
        write(f"{folder}/{name}", json_lines([{"text": name}]))


def names_read(folder="set", **options):
    return [name.decode() for name in bytes_of(folder, **options).split(END)[:-1]]


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (
            ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
            ["data/validation-00000-of-00001.jsonl"],
            ["data/test-00000-of-00001.jsonl"],
        ),
        (["train/a.jsonl", "train/b.jsonl"], ["test/a.jsonl"], ["train/state.json"]),
        (["en/c4-train.00000.json"], ["en/c4-validation.00000.json"], ["load.py"]),
        (["contest.jsonl", "latest.jsonl"], ["dev.jsonl"], []),
    ],
)
def test_a_split_is_found_by_its_name(training, validation, others):
    lay_out([*training, *validation, *others])
    assert (names_read(), names_read(split="validation")) == (training, validation)


def test_the_card_names_the_files_of_the_default_subset():
    lay_out(["other/train.jsonl", "data/sft-0.jsonl", "data/train.jsonl", "data/held.jsonl"])
    write("set/README.md", CARD.replace("\n", "\r\n"))
    assert names_read() == ["data/sft-0.jsonl"]
    assert names_read(split="validation") == ["data/held.jsonl"]


def test_the_hubs_cache_is_read_at_its_main_revision():
    lay_out(["old.jsonl"], "set/snapshots/aaa")
    lay_out([], "set/snapshots/bbb")
    write("set/blobs/123", json_lines([{"text": "new"}]))
    os.symlink("../../blobs/123", "set/snapshots/bbb/train.jsonl")
    write("set/refs/main", "bbb")
    assert names_read() == ["new"]


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (CARD.replace("default", "second"), r"2 subsets \(other, second\) and no default"),
        (CARD.replace("data/sft-*", "../*"), "outside of its folder"),
        (CARD.replace("data/sft-*", "gone/*"), "lacks the files of its split 'train_sft'"),
        ("---\nconfigs: [[\n---\n", "Cannot read the configs"),
    ],
)
def test_a_folder_that_could_mean_several_things_is_refused(card, message):
    lay_out(["other/train.jsonl", "data/sft-0.jsonl", "data/held.jsonl"])
    write("set/README.md", card)
    with pytest.raises(jshard.ShardingError, match=message):
        names_read()


def test_training_files_are_never_taken_for_validation():
    lay_out(["train.jsonl"])
    with pytest.raises(jshard.ShardingError, match="not exactly one for validation"):
        names_read(split="validation")
