"""Each engine as a function from a prompt and a count to that many greedy tokens, as lists."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import samewise
from benchmark import machine

Generate = Callable[[list[int], int], list[int]]

_LONGEST_CONTEXT = 2304


def generator(engine: str, name: str, model: Any, folder: str, prompts: list[list[int]]) -> Generate:
    """`engine` is eager, samewise, samewise@TOLERANCE, llama.cpp:TYPE or ctranslate2:TYPE."""
    family, _, kind = engine.partition(":")
    if family == "llama.cpp":
        return _llama_cpp(model, kind, folder)
    if family == "ctranslate2":
        return _ctranslate2(name, kind, folder)
    if engine != "eager":
        tolerance, calibration = engine.partition("@")[2], [(torch.tensor([each]),) for each in prompts]
        samewise.accelerate(model, **({"tolerance": float(tolerance), "calibration": calibration} if tolerance else {}))

    def generate(prompt: list[int], count: int) -> list[int]:
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return tokens[0, len(prompt) :].tolist()

    return generate


def converted(name: str, folder: str) -> str:
    """The folder of a model in CTranslate2's format."""
    import ctranslate2

    return ctranslate2.converters.TransformersConverter(name).convert(f"{folder}/converted")


def _ctranslate2(name: str, kind: str, folder: str) -> Generate:
    import ctranslate2

    peer = ctranslate2.Generator(path := converted(name, folder), compute_type=kind, intra_threads=machine.cores())
    words = json.loads(Path(path, "vocabulary.json").read_text())

    def generate(prompt: list[int], count: int) -> list[int]:
        lengths = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
        return peer.generate_batch([[words[token] for token in prompt]], **lengths)[0].sequences_ids[0]

    return generate


def _write_gguf(model: Any, path: str) -> None:
    """The weights and sizes of a model of Llama's architecture, without a tokeniser."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, where transformers rotates halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_cpp(model: Any, kind: str, folder: str) -> Generate:
    import llama_cpp as peer
    import numpy as np

    whole, quantised = f"{folder}/whole.gguf", f"{folder}/quantised.gguf"
    _write_gguf(model, whole)
    settings = peer.llama_model_quantize_default_params()
    settings.ftype = getattr(peer, "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}")
    if peer.llama_model_quantize(whole.encode(), quantised.encode(), settings):
        raise RuntimeError(f"llama.cpp cannot make a model of {kind}")
    peer.llama_backend_init()
    settings, loading = peer.llama_context_default_params(), peer.llama_model_default_params()
    settings.n_threads = settings.n_threads_batch = machine.cores()
    settings.n_ctx = settings.n_batch = _LONGEST_CONTEXT
    # Its AMX kernels crash in 0.3.38 under GCC 12.
    loading.use_extra_bufts = "amx_int8" not in Path("/proc/cpuinfo").read_text()
    context = peer.llama_init_from_model(peer.llama_model_load_from_file(quantised.encode(), loading), settings)

    def next_token(tokens: list[int]) -> int:
        array = (peer.llama_token * len(tokens))(*tokens)  # The batch only points at it.
        if peer.llama_decode(context, peer.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp has failed to decode")
        return int(np.ctypeslib.as_array(peer.llama_get_logits_ith(context, -1), (model.config.vocab_size,)).argmax())

    def generate(prompt: list[int], count: int) -> list[int]:
        peer.llama_memory_clear(peer.llama_get_memory(context), False)
        new = [next_token(prompt)]
        while len(new) < count:
            new.append(next_token(new[-1:]))
        return new

    return generate
