import doctest

import pytest

from jshard.step import losses
from jshard.utils import patterns, text


@pytest.mark.parametrize("module", [losses, patterns, text])
def test_the_examples_run(module):
    results = doctest.testmod(module)
    assert (results.failed, results.attempted > 0) == (0, True)
