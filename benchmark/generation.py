"""Greedy generation with the `torch.compile` backend against eager: `python -m benchmark.generation`."""

from __future__ import annotations

import argparse
import os
import time
from unittest import mock

import torch
import transformers

from samewise.options import read_options
from samewise.runtime.engine import Engine
from samewise.runtime.variant import Variant

PROMPTS = ("The history of the bicycle begins", "Water boils at a lower temperature on a mountain, because")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    threads = Engine(read_options(threads=options.threads)).threads
    os.environ["SAMEWISE_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, trust_remote_code=False).eval()

    def generate(prompt: str) -> tuple[str, float]:
        inputs, start = tokenizer(prompt, return_tensors="pt"), time.perf_counter()
        lengths = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
        tokens = model.generate(**inputs, **lengths, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0]), time.perf_counter() - start

    eager = [generate(prompt) for prompt in PROMPTS * 2]
    model.forward = torch.compile(model.forward, backend="samewise", options={"fallback": False})
    with mock.patch.object(Variant, "__init__", autospec=True, side_effect=Variant.__init__) as traces:
        for prompt, (expected, theirs) in zip(PROMPTS * 2, eager, strict=True):
            text, ours = generate(prompt)
            print(
                f"{'same' if text == expected else 'OTHER'} text; {traces.call_count} traces so far; ms per token: "
                f"eager {1e3 * theirs / options.tokens:.1f}, samewise {1e3 * ours / options.tokens:.1f}"
            )
    print(text)


if __name__ == "__main__":
    main()
