import collections

import numpy as np
import pytest

import jshard
from jshard.data import mix, read


def numbered(first, count, **options):
    """Sequences of two tokens, both of which are the sequence's number."""
    np.save(name := f"{first}.npy", np.arange(first, first + count).repeat(2))
    return read(name, seq=2, vocabulary=2**16, **options)


def numbers(batches):
    return [
        int(row[0])
        for batch in batches
        for row, mask in zip(batch["tokens"], batch.get("mask", batch["tokens"] >= 0), strict=True)
        if mask.any()
    ]


def test_the_order_depends_on_the_seed_and_the_position_alone():
    dataset = numbered(0, 100)
    order = numbers(dataset.batches(8)[:25])
    first, second = order[:100], order[100:]
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second != numbers(dataset.batches(100, seed=1)[:1]) != first
    later = dataset.batches(6).part(range, 11, {"sequences": 88})
    assert numbers(later[:5]) == order[88:118]
    own = dataset.batches(8).part(lambda _: [2, 3], 0, {})
    assert numbers(own[:25]) == np.reshape(order, (25, 8))[:, 2:4].ravel().tolist()


def test_each_epoch_has_each_sequence_exactly_once():
    dataset = numbered(1, 10)
    batches = dataset.batches(4, epochs=2)
    assert len(batches) == dataset.steps(4, epochs=2) == 6
    first, second = numbers(batches[:3]), numbers(batches[3:])
    assert sorted(first) == sorted(second) == list(range(1, 11))
    assert first != second


def test_a_documents_segment_ends_with_its_separator():
    np.save("a.npy", [1, 9, 2, 2, 9, 9, 3])
    batch = read("a.npy", seq=7, end_of_text=9, mask_documents=True).batches(1)[0]
    assert batch["segments"].tolist() == [[0, 0, 1, 1, 1, 2, 3]]


def test_held_out_sequences_are_counted_once_and_never_trained_on():
    dataset = numbered(0, 20, held_out=0.3)
    assert sorted(numbers(dataset.batches(4, epochs=1))) == list(range(14))
    assert numbers(dataset.held_out.validation_batches(4)) == list(range(14, 20))
    assert numbers(dataset.held_out.validation_batches(4, limit=2)) == [14, 17]


@pytest.mark.parametrize("weights", [(3, 1, 4), (0.001, 0.5, 0.499), (1, 1, 1)])
def test_each_source_gives_its_weights_share_whatever_its_size(weights):
    sources = [numbered(0, 9000), numbered(10**4, 40), numbered(2 * 10**4, 3000)]
    drawn = numbers(mix(sources, weights).batches(100)[:4])
    shares = np.bincount(np.array(drawn) // 10**4)
    np.testing.assert_allclose(shares, np.multiply(weights, 400 / sum(weights)), atol=2)
    repeats = collections.Counter(x for x in drawn if x // 10**4 == 1)
    assert len(repeats) == 40
    assert max(repeats.values()) - min(repeats.values()) <= 1


def test_without_weights_an_epoch_has_all_of_each_source():
    both = mix([numbered(1, 3), numbered(100, 2)])
    assert sorted(numbers(both.batches(2, epochs=1))) == [1, 2, 3, 100, 101]


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, np.nan], [1, np.inf], [1, 1e9]])
def test_weights_that_make_no_mixture_are_refused(weights):
    with pytest.raises(jshard.ShardingError, match="weights"):
        mix([numbered(0, 2), numbered(10, 2)], weights)
