"""Code that asks whether it is being compiled, and then leaves something out."""

import torch


def token_count_is_checked_outside_compilation():
    """More features than placeholder tokens are an error in eager."""

    def model(ids, embeddings, features):
        slots = ids == 0
        if not torch.compiler.is_compiling() and slots.sum() != features.shape[0]:
            raise ValueError("placeholders and features differ in number")
        return embeddings.masked_scatter(slots[:, None], features)

    ids = torch.tensor([0, 5, 0])
    return model, [(ids, torch.randn(3, 2), torch.randn(2, 2)), (ids, torch.randn(3, 2), torch.randn(3, 2))]


def infinities_are_repaired_outside_compilation():
    """A rescue that depends on the data is left out for compilers."""

    def model(x):
        y = x.exp()
        if not torch.compiler.is_compiling() and y.isinf().any():
            y = y.clamp(max=1e4)
        return y

    return model, [(torch.tensor([0.0, 1.0]),), (torch.tensor([0.0, 100.0]),)]
