"""Embeds padded batches of sentences, with one compiled MiniLM. Downloads the weights (90 MB)."""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import samewise

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = [
    ["A cat sleeps on the sofa.", "Interest rates rose again in March, to the surprise of nobody.", "A kitten naps."],
    ["How do I reset my password?", "The train leaves at noon.", "Hello!", "I forgot my login and cannot sign in."],
]


def embeddings(hidden_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The direction of the mean of each sentence's tokens."""
    return torch.nn.functional.normalize((hidden_states * mask.unsqueeze(-1)).sum(dim=1))


tokenizer = AutoTokenizer.from_pretrained(NAME, trust_remote_code=False)
model = AutoModel.from_pretrained(NAME, trust_remote_code=False).eval()
example = tokenizer(["One example is enough."], return_tensors="pt")
fast = samewise.compile(model, (), example_kwargs=dict(example), fallback=False)

for sentences in BATCHES:
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    output = fast(**tokens)
    vectors = embeddings(output.last_hidden_state, tokens["attention_mask"])
    print(sentences[0])
    for sentence, similarity in zip(sentences[1:], vectors[1:] @ vectors[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")

    with torch.no_grad():
        expected = model(**tokens)
    if type(output) is not type(expected) or output.keys() != expected.keys():
        sys.exit("Eager PyTorch returns another kind of object.")
    for name, tensor in expected.items():
        torch.testing.assert_close(output[name], tensor, rtol=0, atol=1e-4 * tensor.abs().max().item())

print(f"The same as eager PyTorch. Variants compiled: {fast.variants}.")
