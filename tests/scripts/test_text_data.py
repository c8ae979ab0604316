import itertools

import numpy as np
import pytest

import jshard
from jshard.data.codec import encode_bytes
from jshard.scripts import text_data

TEXT = "naïve 分片 🙂\n\nsecond line\n" * 30_000


def read(path):
    return text_data.read_tokens(path, encode_bytes)


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")], ids=["clean", "windows"]
)
def test_a_file_as_people_save_it(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read(tmp_path / "a.txt").tobytes() == TEXT.encode()


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("naïve".encode("utf-16"))
    with pytest.raises(jshard.ShardingError, match=r"a\.txt is not UTF-8"):
        read(path)
    with pytest.raises(jshard.ShardingError, match="Is a directory"):
        read(tmp_path)
    with path.open("wb") as file:
        file.truncate(text_data.MAX_FILE_BYTES + 1)
    with pytest.raises(jshard.ShardingError, match="over the limit"):
        read(path)


def test_too_little_text_or_too_large_a_token_is_refused():
    with pytest.raises(jshard.ShardingError, match="0 tokens, fewer than one sequence of 8"):
        text_data.check_tokens(encode_bytes(""), 8, 256)
    with pytest.raises(jshard.ShardingError, match="the token 256"):
        text_data.check_tokens(np.arange(257), 8, 256)


def test_each_sequence_comes_once_an_epoch_in_a_seeded_order():
    def starts(seed):
        batches = itertools.islice(text_data.batches(np.arange(26), 4, 4, seed), 3)
        return np.concatenate([batch["tokens"][:, 0] for batch in batches]).tolist()

    assert sorted(starts(0)[:6]) == sorted(starts(0)[6:]) == [0, 4, 8, 12, 16, 20]
    assert starts(0) == starts(0) != starts(1)
