"""Every format gives the tokens that the same records give in JSON Lines, or is refused."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import ipc, parquet

import jshard
from jshard.data.sources import json_records, text
from tests.data.samples import DOCUMENTS, END, EXPECTED, JSONL, bytes_of, tokens_of, write

RECORDS = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]
TABLE = pyarrow.Table.from_pylist(RECORDS)
LONG_TEXT = "\n\n".join(DOCUMENTS * 8_000)  # It takes more than one piece.


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def delimited(separator):
    table = csv.DictWriter(file := io.StringIO(), ["id", "text"], delimiter=separator)
    table.writeheader()
    table.writerows(RECORDS)
    return file.getvalue().encode()


def arrow(new, file):
    with new(file, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)


def npy(array):
    return saved(lambda file: np.save(file, array, allow_pickle=True))


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(write("inside.txt", "words " * 100))


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inside.txt", "words")


FORMATS = {
    "jsonl": JSONL.encode(),
    "json": json.dumps(RECORDS, indent=2).encode(),
    "csv": delimited(","),
    "tsv": delimited("\t"),
    "parquet": saved(lambda file: parquet.write_table(TABLE, file, row_group_size=2)),
    "arrow": saved(lambda file: arrow(ipc.new_stream, file)),
    "feather": saved(lambda file: arrow(ipc.new_file, file)),
    "npy": npy(np.frombuffer(EXPECTED, np.uint8).astype(">i8")),
    "bin": np.frombuffer(EXPECTED, np.uint8).astype("<u2").tobytes(),
}
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
SAVED_AS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text.rstrip("\n"),
    "blank ends": lambda text: "\n \r\n" + text + "\n\t \n",
}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_under_each_compression(format, compression):
    content = COMPRESSIONS[compression](FORMATS[format])
    assert bytes_of(write(f"a.{format}{compression}", content)) == EXPECTED


@pytest.mark.parametrize("compression", ["", ".zst"])
@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "npy"])
def test_a_file_with_no_suffix_or_a_pipe_is_known_by_its_content(format, compression):
    content = COMPRESSIONS[compression](FORMATS[format])
    field = None if format == "npy" else "text"
    assert bytes_of(write("download", content), field=field) == EXPECTED
    os.mkfifo("pipe")
    threading.Thread(target=write, args=("pipe", content), daemon=True).start()
    assert bytes_of("pipe", field=field) == EXPECTED


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_files_that_were_joined_after_compressing(compression):
    once = COMPRESSIONS[compression](JSONL.encode())
    assert bytes_of(write(f"a.jsonl{compression}", once * 2)) == EXPECTED * 2


@pytest.mark.parametrize("compression", list(COMPRESSIONS)[1:])
def test_a_download_that_was_cut_short(compression):
    content = COMPRESSIONS[compression](json.dumps(list(range(10**5))).encode())
    with pytest.raises(jshard.ShardingError, match=r"Cannot read a\.txt"):
        bytes_of(write(f"a.txt{compression}", content[:-20]), format="text")


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them(how):
    save = SAVED_AS[how]
    assert bytes_of(write("a.jsonl", save(JSONL))) == EXPECTED
    assert bytes_of(write("a.json", save(FORMATS["json"].decode()))) == EXPECTED
    assert bytes_of(write("a.csv", save('id,text\n1,"a,b"\n2,c\n'))) == b"a,b\xffc\xff"
    assert bytes_of(write("a.txt", save(LONG_TEXT + "\n"))) == LONG_TEXT.encode() + END


@pytest.mark.parametrize(
    "content",
    [
        delimited(";"),
        delimited("\t"),
        b"sep=|\r\n" + delimited("|"),
        delimited(",").replace(b"\r\n", b",,\r\n,,,\r\n"),
    ],
    ids=["semicolons", "tabs", "stated", "empty cells"],
)
def test_a_table_as_spreadsheets_save_it(content):
    assert bytes_of(write("a.csv", content)) == EXPECTED


def test_json_lines_that_are_spaced_joined_or_in_another_field():
    spaced = JSONL.replace("}\n", '}\n \t\n{"text": ""}\n\ufeff')
    assert bytes_of(write("b.JSONL", spaced)) == EXPECTED
    assert bytes_of(write("d.txt", JSONL.replace('"text"', '"body"')), field="body") == EXPECTED
    assert bytes_of("d.txt", format="text").startswith(b'{"body"')


def test_a_json_array_is_the_same_wherever_its_pieces_end(monkeypatch):
    for size in range(1, 24):
        monkeypatch.setattr(json_records, "PIECE", size)
        records = [{**record, "more": [-1.5e3, True, None]} for record in RECORDS]
        assert list(jshard.data.read_records(write("a.json", json.dumps(records)))) == records


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [("<u2", 300), ("<i4", 300), ("<i8", 300), ("<i8", 10**5)]
)
def test_raw_tokens_of_any_width(dtype, vocabulary, compression):
    tokens = [0] * 40_000 + list(range(vocabulary - 300, vocabulary))
    content = COMPRESSIONS[compression](np.array(tokens, dtype).tobytes())
    assert tokens_of(write(f"a.bin{compression}", content), vocabulary=vocabulary) == tokens


def test_several_files_of_every_kind_make_one_array():
    write("parts/2.txt", "cd"), write("parts/1.txt", "ab"), write("parts/3.txt", "")
    np.save("x[1].npy", np.array([[1, 2], [3, 4]], ">i8"))
    np.array([5, 6], "<u2").tofile("y.bin")
    names = ["x[1].npy", "parts/*.txt", write("empty.bin", ""), "y.bin"]
    corpus = jshard.data.read(names, seq=1).sources[0].tokens
    expected = b"\1\2\3\4ab\xffcd\xff\5\6"
    for start, stop in itertools.combinations(range(len(expected) + 1), 2):
        assert corpus[start:stop].tolist() == list(expected[start:stop])


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"
FAULTS = [
    ("a.jsonl", lambda: '{"text": "a"}\n\n{"text": "b', r"a\.jsonl, line 3 is not JSON"),
    ("a.jsonl", lambda: '{"text": "a"}\n{"texts": 1}', r"line 2 has no field 'text'.* texts"),
    ("a.jsonl", lambda: '{"text": null}', "line 1: the field 'text' is null"),
    ("a.jsonl", lambda: '["a"]', "line 1 is not a JSON object"),
    ("a.jsonl", lambda: "[" * 10**5, "line 1 is not JSON"),
    ("a.jsonl", lambda: '\n{"text": "\\n\\ud800"}', r"a\.jsonl is not UTF-8 text, at line 2"),
    ("a.jsonl", lambda: '{"text": "a"}\n{"text": "\\n\\né"}', "line 2 has the token 195"),
    ("a.json", lambda: '[\n{"text": "a"},\n{"text": "b"}', r"a\.json, line 3 is not JSON"),
    ("a.json", lambda: '[\n{"text": "a"},\n', r"a\.json, line 3 is not JSON"),
    ("a.csv", lambda: 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 .* it has 3 cells, and the header 2"),
    ("a.csv", lambda: 'text\n"a\nb\n', "line 2 is not a row of the table"),
    ("a.csv", lambda: "text,text\na,b\n", "two columns named 'text'"),
    ("a.parquet", lambda: FORMATS["parquet"][:-20], r"Cannot read a\.parquet as parquet"),
    ("a.parquet", lambda: FORMATS["parquet"], r"a\.parquet, row 1 has the token 195"),
    ("a.arrow", lambda: FORMATS["arrow"][:-40], r"Cannot read a\.arrow as arrow"),
    ("a.txt", lambda: b"a\r\n" * 10**5 + b"caf\xe9", "not UTF-8 text, at line 100001"),
    ("a.txt", lambda: "\n\na\nb\né\nü", r"a\.txt, line 5 has the token 195, .* only 128"),
    ("a.npy", lambda: npy(np.array([1, 2, -1])), r"a\.npy, at index 2, has the token -1"),
    ("a.npy", lambda: npy(np.ones(2)), "holds float64"),
    ("a.npy", lambda: npy(np.array([{}])), "holds object"),
    ("a.npy", lambda: npy(np.arange(9))[:-8], "it has 8 of 9"),
    ("a.npy", lambda: "", r"Cannot read a\.npy as npy tokens"),
    ("a.bin", lambda: b"\1\0\x80\0", "at index 1, has the token 128"),
    ("a.bin", lambda: b"\1\0\1", r"Cannot read a\.bin as uint16 tokens"),
    ("a.bin", lambda: np.arange(99, dtype=">i4").tobytes(), "big-endian"),
    ("a.tar", lambda: saved(tar), "is a tar archive"),
    ("a.tgz", lambda: gzip.compress(saved(tar)), "is a tar archive"),
    ("a", lambda: saved(zipped), "is a zip archive"),
    ("a.txt", lambda: "分片".encode("utf-16"), "is UTF-16 text"),
    ("a.jsonl", lambda: JSONL.encode("utf-16-be"), "is UTF-16 text"),
    ("a.txt", lambda: "words".encode("utf-32"), "is UTF-32 text"),
    *[(f"a.{suffix}", lambda: LFS, "a Git LFS pointer") for suffix in ("txt", "parquet", "bin")],
    ("a", lambda: np.arange(99).tobytes(), "is binary data"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS)
def test_a_fault_is_named_with_its_file_and_line(name, content, message):
    with pytest.raises(jshard.ShardingError, match=message):
        tokens_of(write(name, content()), vocabulary=128)
    assert {path.suffix for path in Path("cache").rglob("*.*")} <= {".lock"}


def test_what_is_not_there_or_is_too_long_is_refused(monkeypatch):
    for pattern, message in [("*.txt", "no file matches"), ("a.txt", "No such"), (".", "a glob")]:
        with pytest.raises(jshard.ShardingError, match=message):
            tokens_of(pattern)
    monkeypatch.setattr(text, "MAX_RECORD", 20)
    with pytest.raises(jshard.ShardingError, match="line 1 is over the limit of 20"):
        tokens_of(write("a.jsonl", JSONL))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"field": "body"}, "--field body names"), ({"chat_template": "plain"}, "is for chats")],
)
def test_an_option_that_no_file_has_a_use_for_is_refused(options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        tokens_of(write("a.txt", "words"), **options)
