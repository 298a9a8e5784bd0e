"""Races `SentenceTransformer.encode` on 1,000 sentences of Python's manual, against the library's own back ends.

    python -m benchmark.sentences [--peers PYTHON]

Those pin other releases of transformers, so PYTHON is an interpreter that has sentence-transformers[onnx,openvino].
"""

from __future__ import annotations

import argparse
import random
import re
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

from benchmark import turns

_ENGINES = ("samewise", "eager", "onnx", "openvino")
_FLOAT32 = {
    "openvino": {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}},
    "onnx": {"provider": "CPUExecutionProvider"},
}


def _sentences() -> list[str]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return random.Random(0).sample(sorted(set(re.findall(r"(?<=\. )[A-Z][^.]{10,600}\.", text))), 1000)


def _prepare(model: str, engine: str) -> tuple[turns.Figures, Callable[[], turns.Figures]]:
    from sentence_transformers import SentenceTransformer

    sentences, plain = _sentences(), SentenceTransformer(model, device="cpu")
    expected = plain.encode(sentences[:64])
    if engine in _FLOAT32:
        encoder = SentenceTransformer(model, device="cpu", backend=engine, model_kwargs=_FLOAT32[engine])
    elif engine == "samewise":
        import samewise

        encoder = samewise.accelerate(plain)
    else:
        encoder = plain

    def turn() -> turns.Figures:
        batched = turns.seconds(lambda: encoder.encode(sentences, batch_size=32))
        return {"batched": batched, "singly": turns.seconds(lambda: [encoder.encode(each) for each in sentences])}

    return {"error": float(abs(encoder.encode(sentences[:64]) - expected).max())}, turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--engines", default=_ENGINES, type=lambda text: text.split(","))
    parser.add_argument("--turns", default=3, type=int)
    parser.add_argument("--serve", choices=_ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        turns.serve(lambda _: _prepare(options.model, options.serve))
        return
    from benchmark.tables import markdown

    command = ["-m", "benchmark.sentences", "--model", options.model, "--serve"]
    commands = {
        name: [options.peers if name in _FLOAT32 else sys.executable, *command, name] for name in options.engines
    }
    rows = [
        [name, found["failed"], "", ""]
        if "failed" in found
        else [name, f"{found['batched']:.2f} s", f"{found['singly']:.2f} s", f"{found['error']:.0e}"]
        for name, found in turns.race(commands, options.turns).items()
    ]
    print(markdown(["Engine", "In batches of 32", "Singly", "Error"], rows))


if __name__ == "__main__":
    main()
