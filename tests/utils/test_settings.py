import tomllib

import pytest

from jshard.utils.files.settings import parse_toml

DEEP = 200_000


@pytest.mark.parametrize(
    "form",
    [
        "a = {opened}{closed}",
        "{key} = 1",
        "[{key}]",
        "[[{key}]]",
        "a = {{{key} = 1}}",
        "{quoted}=1",
    ],
)
def test_deep_nesting_of_each_kind_is_refused(form):
    key, quoted = ".".join("a" * DEEP), ".".join(['"="'] * DEEP)
    with pytest.raises(ValueError, match="nested more than 100 levels deep"):
        parse_toml(form.format(opened="[" * DEEP, closed="]" * DEEP, key=key, quoted=quoted))


def test_brackets_and_dots_that_do_not_nest_are_left_alone():
    noise, numbers = "[{." * 99, [0.5] * 99
    lines = [
        'a = "\\"{0}" # {0}',
        "b = '{0}\\'",
        'c = """\n"{0}""""',
        "d = '''\n'{0}'''",
        "e = {1}",
    ]
    text = "\n".join(lines).format(noise, numbers)
    assert parse_toml(text) == tomllib.loads(text)
