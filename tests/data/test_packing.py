import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jshard
from jshard.data import encode_chat, load_template, load_tokenizer, packing, read
from tests.data.samples import chat, json_lines, write, write_tokenizer

MARKUP = 23  # the tokens of a chat with no words
LENGTHS = {
    "uniform": lambda rng, count: rng.integers(20, 900, count),
    "short": lambda rng, count: rng.integers(20, 300, count),
    "middling": lambda rng, count: rng.integers(150, 600, count),
    "long tail": lambda rng, count: rng.lognormal(5.5, 0.9, count).astype(int).clip(8, 1024),
}


@given(st.lists(st.integers(1, 50), max_size=60))
def test_each_chat_is_packed_once_and_whole(lengths):
    rows = list(packing.pack(lengths, 50))
    assert sorted(i for row in rows for i in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[i] for i in row) <= 50 for row in rows)


@pytest.mark.parametrize("count", [1000, 10_000])
@pytest.mark.parametrize("kind", LENGTHS)
def test_mixed_lengths_waste_under_three_percent(kind, count):
    lengths = LENGTHS[kind](np.random.default_rng(0), count).tolist()
    assert sum(lengths) / (1024 * len(list(packing.pack(lengths, 1024)))) > 0.97


def test_chats_too_long_to_pair_waste_little_more_than_they_must():
    """Martello and Toth's bound: a chat that leaves less room than `least` wastes that room."""
    lengths = np.random.default_rng(0).integers(20, 1025, 1000)
    fewest = max(
        np.where(lengths > 1024 - least, 1024, lengths)[lengths >= least].sum() / 1024
        for least in range(513)
    )
    assert fewest <= len(list(packing.pack(lengths.tolist(), 1024))) < 1.005 * fewest


def chats_in(batches):
    """The tokens and the targets of each segment that has a target."""
    return sorted(
        (tokens[segments == i].tolist(), mask[segments == i].tolist())
        for batch in batches
        for tokens, mask, segments in zip(*map(batch.get, ("tokens", "mask", "segments")), strict=1)
        for i in set(segments[mask])
    )


def test_an_epoch_and_a_validation_hold_each_chat_once_in_its_own_segment(monkeypatch):
    monkeypatch.setattr(packing, "_CHATS_AT_ONCE", 16)
    template = load_template(load_tokenizer(write_tokenizer("model")))
    records = [chat(str(i), "a" * i) for i in range(50)]
    dataset = read(write("a.jsonl", json_lines(records)), "model", seq=128, held_out=0.2)
    alone = [tuple(x.tolist() for x in encode_chat(record, template)) for record in records]
    assert chats_in(dataset.batches(4, epochs=1)) == sorted(alone[:40])
    assert chats_in(dataset.held_out.validation_batches(3)) == sorted(alone[40:])


def test_chats_that_are_cut_or_have_no_target_are_counted_and_told(capsys):
    records = [chat("Q", "A"), chat("Q"), chat("Q", "A" * 99), chat("Q" * 99, "A")]
    name, model = write("a.jsonl", json_lines(records)), write_tokenizer("model")
    for _ in range(2):  # The second time, from the cache.
        counts = read(name, model, seq=32).counts
        assert counts == {
            **{"chats": 2, "tokens": MARKUP + 1 + 32, "padding": 32 - MARKUP - 1},
            **{"targets": 2 + 11, "cut": 1, "no_target": 2, "lost_targets": 89 + 2},
        }
        told = capsys.readouterr().err
        assert "Cut at --seq 32: 1 chat, first at a.jsonl, line 3." in told
        assert "no target within --seq 32: 2 chats, first at a.jsonl, line 2." in told


@pytest.mark.parametrize(
    ("record", "message"),
    [(chat("Q"), "none has a turn of the assistant's"), (chat("Q" * 99, "A"), "Give a larger one")],
)
def test_chats_with_nothing_to_learn_are_refused(record, message):
    with pytest.raises(jshard.ShardingError, match=message):
        read(write("a.jsonl", json_lines([record])), write_tokenizer("model"), seq=32)
