import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jshard.utils.patterns import matches


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("a/*/c", "a/b/c", True),
        ("a/*", "a/b/c", False),
        ("b/c", "a/b/c", False),
        ("**/c", "c", True),
        ("a/**/c", "a/c", True),
        ("a/**", "a/b/c", True),
        ("**/o/kernel", "proj_o/kernel", False),
        ("w[0]*", "w[0]_a", True),
        ("w?*", "wx", False),
        ("a.b", "axb", False),
    ],
)
def test_wildcards(pattern, path, expected):
    assert matches(pattern, path) is expected


def test_only_a_wildcard_stands_for_a_stacked_index():
    assert matches("layers/*/q", "layers/q", stacked=True)
    assert matches("layers/q", "layers/q", stacked=True)
    assert not matches("layers/0/q", "layers/q", stacked=True)
    assert not matches("layers/*/q", "layers/q")


@given(
    st.lists(st.sampled_from(["a", "b", "*", "a*", "*b", "**"]), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "ab", "ba"]), min_size=1, max_size=5),
)
def test_it_agrees_with_a_regular_expression(parts, segments):
    regex = "".join("(/[^/]*)*" if p == "**" else "/" + p.replace("*", "[^/]*") for p in parts)
    path = "/".join(segments)
    assert matches("/".join(parts), path) == bool(re.fullmatch(regex, f"/{path}"))


def test_many_wildcards_do_not_backtrack():
    assert not matches("**/" * 200 + "*a" * 200 + "b", "a/" * 200 + "a" * 400)
