"""Runs every case in `cases/`."""

import pytest

from running_cases import assert_case_is_the_same, cases


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
@pytest.mark.parametrize("case", cases())
def test_case_is_the_same_as_eager(case):
    assert_case_is_the_same(case)
