"""The cases, and a slice of conformance, through the GPU's code. Their tensors, and so their oracle, are on the CPU."""

import pytest

from running_cases import assert_case_is_the_same, assert_slice_conforms, cases


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
@pytest.mark.parametrize("case", cases())
def test_case_is_the_same_as_eager(gpu, case):
    assert_case_is_the_same(case, target=gpu.target)


def test_no_entry_in_a_slice_of_pytorchs_operator_samples_is_wrong(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEWISE_TARGET", gpu.target)
    assert_slice_conforms(tmp_path, 100, f"--device={gpu.device}", lacks=["no Fourier transform for the GPU"])
