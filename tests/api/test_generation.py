"""`generate` gives eager's tokens, from small seeded models of several architectures."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import samewise
from lowering_all import like, target_with

pytestmark = pytest.mark.filterwarnings("error::samewise.FallbackWarning")

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQUENCES = {"vocab_size": 99, "d_model": 32, "decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}
CONFIGS = {
    "llama": SIZES,
    "qwen3": SIZES | {"head_dim": 16},
    "gemma3_text": SIZES
    | {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": SIZES,
    "mixtral": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.3, "pad_token_id": 0},
    "t5": SEQUENCES | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0},
}


@functools.cache
def pair_of(name):
    """An accelerated model, and its twin."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name])).eval()
    return samewise.accelerate(copy.deepcopy(model)), model


def prompt(batch, length, padding=0):
    ids = torch.randint(3, 99, (batch, length))
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_same_tokens(pair, inputs, count=18, **settings):
    tokens = []
    for model in pair:
        torch.manual_seed(1)
        tokens.append(model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **settings).tolist())
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("name", CONFIGS)
def test_tokens_are_eagers_and_new_sizes_add_no_variant(name):
    pair = pair_of(name)

    def at(batch, length):
        assert_same_tokens(pair, prompt(1, length), do_sample=False)
        assert_same_tokens(pair, prompt(batch, length, padding=2), do_sample=True)
        assert_same_tokens(pair, prompt(1, length), num_beams=batch)
        return pair[0].forward.variants

    # A sliding window has paths of its own for a short prompt and for a long one.
    assert at(2, 5) <= at(3, 14) == at(4, 9) == at(2, 21) <= (9 if "gemma" in name else 5)
    assert not pair[0].forward.fallbacks


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_second_turn_goes_on_from_the_cache_and_eager_can_too(name):
    (fast, plain), first, more = pair_of(name), prompt(1, 30), torch.randint(3, 99, (1, 7))
    settings = {"min_new_tokens": 9, "max_new_tokens": 9, "do_sample": False, "return_dict_in_generate": True}
    # The keyword has had two names.
    key = "cache" if "cache" in plain.generate(**first, **settings) else "past_key_values"
    found = []
    for one, other in [(plain, plain), (fast, fast), (fast, plain), (plain, fast)]:
        turn = one.generate(**first, **settings)
        found.append(other.generate(torch.cat([turn.sequences, more], 1), **{key: turn[key]}, **settings).sequences)
    assert all(torch.equal(each, found[0]) for each in found)


def test_two_threads_generate_at_once_to_streamers():
    class Streamer(list):
        put, end = list.append, list.reverse

    (fast, plain), prompts = pair_of("llama"), [prompt(1, length) for length in (5, 20, 9, 14)]

    def streamed(model, inputs):
        model.generate(
            **inputs, min_new_tokens=30, max_new_tokens=30, do_sample=False, streamer=(streamer := Streamer())
        )
        return [each.tolist() for each in streamer]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(streamed, [fast] * 4, prompts)) == [streamed(plain, each) for each in prompts]


@target_with(**like("avx2"))
def test_prompts_calibrate_decoding_too():
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "initializer_range": 0.02}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    prompts = [prompt(1, 64) for _ in range(4)]
    fast = samewise.accelerate(copy.deepcopy(plain), tolerance=0.02, calibration=prompts)
    settings = {"output_logits": True, "return_dict_in_generate": True}
    steps = fast.generate(**prompt(1, 9), min_new_tokens=20, max_new_tokens=20, **settings)
    with torch.no_grad():
        expected = plain(steps.sequences).logits[0, 8:-1]
    assert 1e-4 < (torch.cat(steps.logits) - expected).norm() / expected.norm() < 0.02
    # For the prompts alone, the wider weights would be as fast.
    assert "int8 weights" in {layer.format for layer in fast.forward.precision.layers}
