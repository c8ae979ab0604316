"""A fixed sample of the generated programs. `python -m tests.generated` runs any number."""

import pytest

from tests.generated import recognizable
from tests.generated.cases import Case
from tests.generated.control_flow import NESTING
from tests.generated.crossed import FIRST_SEED, Crossed
from tests.helpers import python


@pytest.mark.parametrize(
    "seed",
    [*range(12), 81_039, *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 28))],
)
def test_an_odd_program_equals_one_device(seed):
    case = Case(seed)
    print(case)
    case.check()


@pytest.mark.parametrize("seed", [*range(FIRST_SEED, FIRST_SEED + 6), 100_111])
def test_kernels_and_state_on_any_axes_equal_one_device(seed):
    case = Crossed(seed)
    print(case)
    case.check()


@pytest.mark.parametrize("seed", range(recognizable.FIRST_SEED, recognizable.FIRST_SEED + 4))
def test_attention_heads_and_their_look_alikes_equal_one_device(seed):
    case = Case(seed, (recognizable.RECOGNIZABLE, NESTING))
    print(case)
    case.check()


@pytest.mark.slow
def test_the_command_runs_the_seeds_that_it_is_given():
    result = python("-m", "tests.generated", 5001, 2)
    assert result.stdout.endswith("2 run, 0 failed []\n"), result.stdout + result.stderr
