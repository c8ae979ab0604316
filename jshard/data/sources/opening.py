"""A file's bytes, decompressed, and what its first bytes show it to be."""

import contextlib
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from jshard.utils.errors import ShardingError
from jshard.utils.files.disk import explained, open_small

Compression = Literal["gz", "bz2", "xz", "zst"]

HEAD_BYTES = 2**16
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$", re.IGNORECASE)
_COMPRESSIONS: dict[Compression, bytes] = {
    "gz": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
}
_UNPACK = "Unpack it, and give the files inside."
_NEVER_DATA = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`."
    ),
    rb"[./]*(git/)?annex/objects/": "a git-annex pointer. Run `git annex get`.",
    rb".{257}ustar(\x00| {2}\x00)": f"a tar archive. {_UNPACK}",
    rb"PK\x03\x04.\x00": f"a zip archive, as .npz, .pt, .xlsx and .docx files are too. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Use gzip, bzip2, xz or Zstandard.",
    rb"%PDF-\d": "a PDF. Extract its text.",
    rb"\{\\rtf1": "an RTF document. Save it as plain text in UTF-8.",
    rb"SQLite format 3\x00": "an SQLite database. Export its table as CSV or Parquet.",
    rb"\x89HDF\r\n": "an HDF5 file. Save its tokens as .npy.",
}
_NEVER_UTF8 = {
    rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff": "UTF-32 text. Save it as UTF-8.",
    rb"\xff\xfe|\xfe\xff|([^\0]\0){4}|(\0[^\0]){4}": "UTF-16 text. Save it as UTF-8.",
}


def compression_of(path: Path, name: str) -> Compression | None:
    """By its content, since a download is often unpacked or packed and keeps its name."""
    with explained(f"read {name}"), open_small(path) as file:
        head = file.read(16)
    return next((kind for kind, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_bytes(
    path: Path, name: str, compression: Compression | None, peeks: bool = False
) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content, and the file as it is stored, whose position shows the progress."""
    with explained(f"read {name}"), open_small(path) if peeks else path.open("rb") as stored:
        if compression is None:
            yield stored, stored
            return
        import xopen

        try:
            with xopen.xopen(stored, "rb", format=compression, threads=0) as content:
                yield content, stored
        except Exception as error:
            # Each of xopen's backends, chosen when it is installed, has an error class of its own.
            from_backend = re.search("zstd|isal|zlib", type(error).__module__, re.IGNORECASE)
            if from_backend or isinstance(error, EOFError | zlib.error | lzma.LZMAError):
                raise ShardingError(f"Cannot read {name}: it is damaged ({error}).") from error
            raise


def as_text(content: Any, newline: str | None = None) -> TextIO:
    """Bytes that are not UTF-8 come through as surrogates, for `check_text` to find the line of."""
    return io.TextIOWrapper(content, "utf-8-sig", "surrogateescape", newline)


def refuse_other_kinds(head: bytes, name: str, *, is_text: bool) -> None:
    for magic, kind in (_NEVER_DATA | (_NEVER_UTF8 if is_text else {})).items():
        if re.match(magic, head, re.DOTALL):
            raise ShardingError(f"{name} is {kind}")
    if is_text and head.count(0) > max(4, len(head) // 20):
        raise ShardingError(
            f"{name} is binary data or UTF-16, and not UTF-8 text. Save it as UTF-8, or for raw "
            "tokens give --data-format uint16, uint32 or uint64."
        )
