"""Pretrained Hugging Face models, on text, photographs and speech. The weights are downloaded (2 GB in all).

The speech is a folder of 16-bit mono WAV files: ZOO_SPEECH, or by default the spoken channel names of `alsa-utils`.
"""

from __future__ import annotations

import os
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from zoo.subject import Call, Subject

_RATE = 16_000
_TEXTS = [
    ["It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness."],
    ["Call me Ishmael.", "All happy families are alike; each unhappy family is unhappy in its own way."],
    ["Hello"],
]


def names() -> list[str]:
    return list(_MODELS)


def build(name: str, is_small: bool) -> Subject:
    import transformers

    model_class, calls = _MODELS[name]
    model = getattr(transformers, model_class).from_pretrained(name, trust_remote_code=False).eval()
    example, *others = (Call(kwargs=dict(each)) for each in calls(name, model))
    return Subject(model, example, others)


def _text(name: str, model: Any) -> list[Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(texts, padding=True, return_tensors="pt") for texts in _TEXTS]


def _text_to_text(name: str, model: Any) -> list[Any]:
    return [{**each, "decoder_input_ids": each.input_ids[:, :7].clone()} for each in _text(name, model)]


def _photographs(*sizes: tuple[int, int, int], masked: bool = False) -> Callable[[str, Any], list[Any]]:
    def calls(name: str, model: Any) -> list[Any]:
        import skimage.data

        photographs = [skimage.data.chelsea(), skimage.data.astronaut(), skimage.data.coffee()]
        images = [torch.from_numpy(each).permute(2, 0, 1)[None].contiguous() / 127.5 - 1 for each in photographs]
        found = []
        for count, *size in sizes:
            pixels = torch.cat([functional.interpolate(image, size, mode="area") for image in images[:count]])
            mask = {"pixel_mask": torch.ones(count, *size, dtype=torch.int64)} if masked else {}
            found.append({"pixel_values": pixels, **mask})
        return found

    return calls


def recordings() -> list[np.ndarray]:
    from scipy.signal import resample_poly

    folder = Path(os.environ.get("ZOO_SPEECH", "/usr/share/sounds/alsa"))
    clips = []
    for path in sorted(folder.glob("*.wav"))[:3]:
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
            clips.append(resample_poly(samples, _RATE, file.getframerate()).astype(np.float32))
    if len(clips) < 3:
        raise FileNotFoundError(f"{folder} must hold three WAV files of speech: install alsa-utils, or set ZOO_SPEECH")
    return clips


def _speech(name: str, model: Any) -> list[Any]:
    from transformers import AutoFeatureExtractor

    extract, clips = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False), recordings()
    padding = "max_length" if model.config.is_encoder_decoder else True
    batches = [[np.concatenate(clips)], clips[:2], clips[2:]]
    return [extract(batch, sampling_rate=_RATE, padding=padding, return_tensors="pt") for batch in batches]


def _speech_to_text(name: str, model: Any) -> list[Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokens = tokenizer(" Front center, front left", return_tensors="pt").input_ids
    return [
        {**each, "decoder_input_ids": tokens[:, :length].repeat(len(each.input_features), 1)}
        for each, length in zip(_speech(name, model), (7, 4, 1), strict=True)
    ]


_MODELS: dict[str, tuple[str, Callable[[str, Any], list[Any]]]] = {
    "google-bert/bert-base-uncased": ("AutoModel", _text),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        _photographs((1, 224, 224), (2, 224, 224), (1, 224, 256)),
    ),
    "facebook/dinov2-small": ("AutoModel", _photographs((1, 224, 224), (2, 154, 210), (1, 99, 301))),
    "facebook/detr-resnet-50": (
        "AutoModelForObjectDetection",
        _photographs((1, 320, 480), (2, 161, 243), (1, 300, 200), masked=True),
    ),
    "openai-community/gpt2": ("AutoModelForCausalLM", _text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", _text_to_text),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", _speech_to_text),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", _speech),
}
