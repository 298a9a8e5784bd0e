import torch

from sameness import assert_same_as_eager

CALLS = [(torch.ones(n),) for n in (8, 2, 5, 8)]


def test_size_in_the_key_of_a_dictionary_is_guarded():
    assert_same_as_eager(lambda x: x * {"5": 3.0}.get(str(len(x)), 1.0) + (f"{x.shape}" == "torch.Size([2])"), *CALLS)


def test_size_in_a_message_costs_no_variant():
    def model(x):
        message = f"got {x.shape}"
        torch._assert(x.shape[0] > 0, message + f" with {x.shape[0]:,} rows")
        return x + 1

    assert_same_as_eager(model, *CALLS, variants=1)


def test_text_of_an_element_is_made_anew_in_each_call():
    calls = [(torch.tensor([1.0, value]),) for value in (2.5, -4.0, 2.5)]
    assert_same_as_eager(lambda x: x + float(f"{x[1]:.1f}"), *calls, variants=2)


def test_a_printed_tensor_costs_no_variant():
    def model(x):
        print(x, f"{x} {x.sum():.1f}")
        return x + 1

    assert_same_as_eager(model, *CALLS, variants=1)
