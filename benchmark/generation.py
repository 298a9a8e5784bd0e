"""Races `generate` against llama.cpp and CTranslate2. It needs Linux.

  python -m benchmark.generation [MODEL] [--engines A,B] [--context TOKENS]

MODEL is a causal model's name, `billion` for a seeded Llama of that many parameters, `t5` or `whisper`. The prompt has
256 tokens. Decoding is timed over 64 tokens after a context, and its share of the bandwidth counts one pass over the
weights as they are held. "Same" is for how many of 50 prefixes of a text the next token is float32 eager's.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import samewise
from benchmark import machine, memory, turns
from benchmark.generators import converted, generator
from benchmark.tables import duration, markdown, megabytes

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEERS = "llama.cpp:F32,ctranslate2:float32,llama.cpp:Q8_0,ctranslate2:int8"
_PROMPT, _SHORT, _NEW, _CHOICES = 256, 16, 64, 50
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_BILLION |= {"num_key_value_heads": 8, "vocab_size": 49152, "tie_word_embeddings": True}
_SEQUENCES = {"t5": "google-t5/t5-small", "whisper": "openai/whisper-tiny"}
_TEXT = "translate English to German: The garden behind the house has old trees, which give shade to the children."

Prepared = tuple[turns.Figures, Callable[[], turns.Figures]]


def _causal(name: str, engine: str, context: int, folder: str) -> Prepared:
    torch.manual_seed(0)
    if name == "billion":
        model, name = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_BILLION)).eval(), _DEFAULT_MODEL
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer, keys = (
        transformers.AutoTokenizer.from_pretrained(name),
        ("assignment", "types", "import", "try", "class"),
    )
    text, *others = (tokenizer(" ".join(topics[key].split()))["input_ids"] for key in keys)
    with torch.no_grad():
        choices = model(torch.tensor([text[: _SHORT + _CHOICES]])).logits[0, _SHORT:].argmax(-1).tolist()
    memory.reset_peak()
    before, made = memory.peak_bytes(), []

    def first_reply() -> None:
        made.append(generator(engine, name, model, folder, [each[:_PROMPT] for each in others]))
        made[0](text[:_SHORT], _SHORT)

    facts, (generate,) = {"ready": turns.seconds(first_reply)}, made
    memory.reset_peak()
    facts["memory"] = memory.peak_bytes() - before
    facts["weights"] = _bytes_for_each_token(model) if engine.startswith("samewise") else 0
    facts["same"] = sum(generate(text[: _SHORT + n + 1], 1) == [choice] for n, choice in enumerate(choices))
    long = (text * (context // len(text) + 2))[: context + 1]

    def turn() -> turns.Figures:
        # The prompts begin differently, so that no engine can reuse the last one's cache.
        first, whole = (turns.seconds(lambda n=n: generate(long[n > 1 :][:context], n)) for n in (1, _NEW + 1))
        prompt = turns.seconds(lambda: generate(text[2 : _PROMPT + 2], 1))
        return {"prompt": _PROMPT / prompt, "decode": _NEW / (whole - first)}

    return facts, turn


def _bytes_for_each_token(model: Any) -> int:
    """Those of the products' weights in the latest variant, which decodes."""
    program = model.forward._all_variants()[-1].program
    kernels = (kernel for segment in program.segments for kernel in segment.kernels if kernel.flops != 0)
    constants = program.executable.constants
    nodes = {kernel.node for kernel in kernels}
    return sum(constants[tensor].nbytes for node in nodes for tensor in node.inputs if tensor in constants)


def _sequence(kind: str, engine: str, folder: str) -> Prepared:
    """Whisper is told the language, and hears 30 seconds of noise."""
    name, tokens = _SEQUENCES[kind], 32
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    if engine.startswith("ctranslate2"):
        import ctranslate2

        settings = {"compute_type": engine.partition(":")[2], "intra_threads": machine.cores()}
        peer = (ctranslate2.Translator if kind == "t5" else ctranslate2.models.Whisper)(
            converted(name, folder), **settings
        )
        start = tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        )
        source = tokenizer.convert_ids_to_tokens(tokenizer(_TEXT)["input_ids"])

        def run() -> int:
            if kind == "t5":
                lengths = {"min_decoding_length": tokens, "max_decoding_length": tokens}
                return len(peer.translate_batch([source], beam_size=1, **lengths)[0].hypotheses[0])
            heard, unending = ctranslate2.StorageView.from_array(features.numpy()), [tokenizer.eos_token_id]
            found = peer.generate(heard, [start], beam_size=1, max_length=2 * tokens, suppress_tokens=unending)
            return len(found[0].sequences_ids[0])

    else:
        kinds = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}
        model = kinds[kind].from_pretrained(name).eval()
        model = samewise.accelerate(model) if engine == "samewise" else model
        inputs = (
            tokenizer(_TEXT, return_tensors="pt") if kind == "t5" else {"input_features": features, "language": "en"}
        )

        def run() -> int:
            return model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens).shape[1] - (kind == "t5")

    return {"ready": turns.seconds(run), "tokens": run()}, lambda: {"seconds": turns.seconds(run)}


def _causal_row(found: turns.Figures, bandwidth: float) -> list[str]:
    share = f"{found['decode'] * found['weights'] / bandwidth:.0%}" if found["weights"] else ""
    rates = f"{found['prompt']:.0f}", f"{found['decode']:.1f}", share, str(found["same"])
    return [*rates, f"{found['ready']:.1f} s", megabytes(found["memory"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=_DEFAULT_MODEL)
    parser.add_argument(
        "--engines", help=f"default: samewise,samewise@0.05,eager,{_PEERS}, or those that fit the model"
    )
    parser.add_argument("--context", type=int, default=_SHORT, help="tokens before decoding is timed")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    name, is_causal = options.model, options.model not in _SEQUENCES
    if engine := options.serve:
        turns.serve(lambda at: _causal(name, engine, options.context, at) if is_causal else _sequence(name, engine, at))
        return
    usual = {_DEFAULT_MODEL: f"samewise,samewise@0.05,eager,{_PEERS}", "billion": "samewise,eager"}
    engines = (options.engines or usual.get(name, "samewise,eager,ctranslate2:float32")).split(",")
    command = [sys.executable, "-m", "benchmark.generation", name, "--context", str(options.context), "--serve"]
    results = turns.race({engine: [*command, engine] for engine in engines}, options.turns)
    failures = [f"{engine}: {found['failed']}" for engine, found in results.items() if "failed" in found]
    results = {engine: found for engine, found in results.items() if "failed" not in found}
    if is_causal:
        bandwidth = machine.read_bandwidth(machine.cores())
        print(f"{machine.processor()}, {machine.cores()} threads, which read {bandwidth / 1e9:.0f} GB/s.\n")
        header = ["Engine", "Prompt", "Decode", "Of bandwidth", "Same", "First reply", "Memory"]
        rows = [[engine, *_causal_row(found, bandwidth)] for engine, found in results.items()]
    else:
        header = ["Engine", "End to end", "Tokens", "First reply"]
        rows = [[k, duration(x["seconds"]), str(x["tokens"]), f"{x['ready']:.1f} s"] for k, x in results.items()]
    print(markdown(header, rows), *failures, sep="\n")


if __name__ == "__main__":
    main()
