"""A seeded slice of `make conformance`."""

from running_cases import assert_slice_conforms


def test_no_entry_in_a_slice_of_pytorchs_operator_samples_is_wrong(tmp_path):
    assert_slice_conforms(tmp_path, 200)
