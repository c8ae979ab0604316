"""A fixed sample of the generated programs. `python -m tests.generated` runs any number."""

import pytest

from tests.generated.cases import Case


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 28))]
)
def test_an_odd_program_equals_one_device(seed):
    case = Case(seed)
    print(case)
    case.check()
