"""Megatron's and llm.c's files, and batches whose size and mixture change."""

import collections
from pathlib import Path

import numpy as np
import pytest

import jshard
import jshard.data
from jshard.data.course import BatchSizes
from tests.data.samples import tokens_of, write, write_megatron

DOCUMENTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10], [11, 12]]


@pytest.mark.parametrize("name", ["corpus", "corpus.bin", "corpus.idx", "corpus*", "."])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatrons_pair_is_read_with_its_documents(name, dtype):
    write_megatron("in/corpus", DOCUMENTS, dtype)
    batch = jshard.data.read(f"in/{name}", seq=6, mask_documents=True).validation_batches(2)[0]
    assert batch["tokens"].tolist() == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]]
    assert batch["segments"].tolist() == [[0, 0, 0, 1, 2, 2], [0, 0, 0, 0, 1, 1]]


def test_a_shell_that_expands_a_glob_gives_the_pair_once():
    write_megatron("corpus", DOCUMENTS)
    assert tokens_of(["corpus.bin", "corpus.idx"]) == list(range(1, 13))


def test_a_run_of_an_earlier_release_goes_on_without_the_index():
    write_megatron("corpus", DOCUMENTS)
    earlier = jshard.data.read("corpus.bin", seq=6, run_version=3).digest
    assert earlier == jshard.data.read("corpus.bin", seq=6, format="uint16").digest


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_a_pair_with_one_file_cut_short_is_refused(suffix):
    write_megatron("corpus", DOCUMENTS)
    write(f"corpus.{suffix}", Path(f"corpus.{suffix}").read_bytes()[:-2])
    with pytest.raises(jshard.ShardingError, match="cut short"):
        jshard.data.read("corpus", seq=2)


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_a_shard_of_llm_c(magic, dtype):
    header = np.pad(np.array([magic, 1, 3], "<i4"), (0, 253)).tobytes()
    assert tokens_of(write("a.bin", header + np.array([7, 0, 9], dtype).tobytes())) == [7, 0, 9]
    with pytest.raises(jshard.ShardingError, match="cut short"):
        tokens_of(write("b.bin", header + np.array([7, 0], dtype).tobytes()))


def test_a_bad_token_that_the_start_did_not_see_is_refused_when_it_is_read():
    tokens = np.ones(2**16, int)
    tokens[5000] = 300
    write_megatron("corpus", [tokens])
    with pytest.raises(jshard.ShardingError, match="at index 5000, has the token 300"):
        jshard.data.read("corpus", seq=8).validation_batches(1)[625]


def test_a_large_corpus_is_not_read_through_unless_an_earlier_release_did_so():
    for name in "a.bin", "b.bin":
        with Path(name).open("wb") as file:
            file.write(np.array([1] * 5000 + [300], "<u2").tobytes())
            file.truncate(2**27 + 2)
    data = jshard.data.read("*.bin", seq=8)
    assert data.counts["tokens"] == 2**27 + 2
    assert "digest" not in data.batches(1).identity  # It would differ from that release's.
    with pytest.raises(jshard.ShardingError, match="at index 5000, has the token 300"):
        data.validation_batches(1)[625]
    for files, version in ("a.bin", None), ("*.bin", 3):
        with pytest.raises(jshard.ShardingError, match="at index 5000, has the token 300"):
            jshard.data.read(files, seq=8, run_version=version)


def numbered(*weights):
    """Each sequence is one token, whose hundreds are its source."""
    names = [f"{i}.npy" for i in range(len(weights))]
    for i, name in enumerate(names):
        if not Path(name).exists():
            np.save(name, np.arange(100) + 100 * i)
    return jshard.data.read(names, seq=1, vocabulary=300, weights=weights)


def taken(batches, steps):
    return [batches[i]["tokens"][:, 0].tolist() for i in range(steps)]


def test_each_source_goes_on_where_it_was_across_each_change_and_each_resume():
    course = {"ramp": [(2, 3), (4, 2)], "weights_at": {4: [1, 0, 1], 7: [1, 2, 1]}}
    batches = numbered(3, 1, 0).batches(8, **course)
    whole = taken(batches, 12)
    assert list(map(len, whole[:6])) == [2, 2, 2, 4, 4, 8]
    shares = [collections.Counter(x // 100 for x in whole[step]) for step in (3, 5, 8)]
    assert shares == [{0: 3, 1: 1}, {0: 4, 2: 4}, {0: 2, 1: 4, 2: 2}]
    for source in range(3):
        own = [x for batch in whole for x in batch if x // 100 == source]
        alone = numbered(*np.eye(3)[source]).batches(len(own))
        assert own == taken(alone, 1)[0]
    for step in range(1, 11):
        assert taken(batches.part(range, step, batches.position(step)), 12 - step) == whole[step:]


def test_a_resume_may_change_the_weights_and_a_branch_may_add_a_source():
    one = numbered(1).batches(4)
    later = numbered(1, 1).batches(4).part(range, 3, one.position(3))
    own = [x for batch in taken(later, 4) for x in batch if x < 100]
    assert own == np.ravel(taken(one, 5)[3:]).tolist()


def test_the_steps_that_some_sequences_take():
    sizes = BatchSizes(8, ((2, 3), (4, 2)))
    for sequences in range(40):
        steps = sizes.steps_for(sequences)
        assert sizes.before(steps) >= sequences
        assert not steps or sizes.before(steps - 1) < sequences


def test_a_position_from_before_mixtures_could_change_goes_on():
    batches = numbered(2, 1).batches(4)
    stored = {"since": 0, "weights": [0.666666666667, 0.333333333333], "taken": [0, 0]}
    later = batches.part(range, 5, {"sequences": 20, "mixture": stored})
    assert taken(later, 30) == taken(batches, 35)[5:]
