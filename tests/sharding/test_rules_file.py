import pytest
from jax.sharding import PartitionSpec as P

import jshard

TEXT = """version = 1
[rules]  # the first match wins
"z/kernel" = "None, model"
"**/größe" = "replica+data,None"
"@residual" = "()"
"""
RULES = [
    ("z/kernel", P(None, "model")),
    ("**/größe", P(("replica", "data"), None)),
    ("@residual", P()),
]


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n\r\n")])
def test_a_file_of_version_1_as_people_save_it(tmp_path, text):
    (tmp_path / "rules.toml").write_bytes(text.encode())
    assert list(jshard.read_rules(tmp_path / "rules.toml").items()) == RULES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version = 2\n[rules]", "version 2"),
        (b'"a" = "model"', "outside the .rules. table"),
        (b"[rules]\na = 3", "'a' must be a quoted"),
        (b'[rules]\na = "P(model)"', "Cannot read the spec"),
        (b"[rules]\na/b = 'model'", "line 2"),
        (b"", "no .rules. table"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (b"#" * (2**22 + 1), "longer than"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "rules.toml").write_bytes(content)
    with pytest.raises(jshard.ShardingError, match=f"(?s)rules.toml.*{message}"):
        jshard.read_rules(tmp_path / "rules.toml")
