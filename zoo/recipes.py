"""Libraries' own entry points, with `samewise.accelerate` on the modules under them, as in docs/accelerate.md."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from zoo.families import enliven
from zoo.pretrained import recordings
from zoo.subject import Recipe

_SENTENCES = [
    "Hello",
    "Anna has lived in Berlin since she left Siemens.",
    "The quick brown fox jumps over the lazy dog, and then it takes the night train to Paris, which is late again.",
    "What a dull film.",
    "",
] * 3


def names() -> list[str]:
    return list(_RECIPES)


def build(name: str, is_small: bool) -> Recipe:
    return _RECIPES[name]()


def _sentence_transformer() -> Recipe:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return Recipe([model], [lambda: model.encode(_SENTENCES, batch_size=4), lambda: model.encode(_SENTENCES[1])])


def _cross_encoder() -> Recipe:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = list(zip(_SENTENCES, _SENTENCES[::-1], strict=True))
    return Recipe([model], [lambda: model.predict(pairs, batch_size=4), lambda: model.predict(pairs[1:2])])


def _photographs() -> list[Any]:
    import skimage.data
    from PIL import Image

    return [Image.fromarray(each()) for each in (skimage.data.chelsea, skimage.data.astronaut, skimage.data.coffee)]


def _pipeline(task: str, name: str, inputs: Callable[[], list[Any]]) -> Recipe:
    import transformers

    pipe, given = transformers.pipeline(task, model=name, device="cpu"), inputs()
    return Recipe([pipe.model], [lambda: pipe(given), lambda: pipe(given, batch_size=2)])


def _generation(name: str) -> Recipe:
    import transformers

    is_causal = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if is_causal else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(texts: list[str], **settings: Any) -> Any:
        prompts = tokenizer(
            [f"translate English to German: {text}" for text in texts], padding=True, return_tensors="pt"
        )
        return model.generate(**prompts, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id, **settings)

    uses = [(_SENTENCES[1:2], {}), (_SENTENCES[:3], {}), (_SENTENCES[2:3], {"do_sample": True})]
    uses += [(_SENTENCES[1:3], {"num_beams": 3})]
    return Recipe([model], [functools.partial(generate, texts, **settings) for texts, settings in uses])


def _diffusion() -> Recipe:
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DConditionModel(16, block_out_channels=(32, 64), cross_attention_dim=32, **blocks).eval()
    vae = diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, (32, 64)).eval()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipe.set_progress_bar_config(disable=True)
    prompts = {"prompt_embeds": torch.randn(1, 7, 32), "negative_prompt_embeds": torch.randn(1, 7, 32)}

    def draw(height: int, width: int) -> Any:
        return pipe(**prompts, height=height, width=width, num_inference_steps=4, output_type="np").images

    return Recipe([pipe.unet, pipe.vae], [lambda: draw(64, 64), lambda: draw(48, 80)])


def _ultralytics() -> Recipe:
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=tempfile.gettempdir())
    import ultralytics

    yolo, photographs = ultralytics.YOLO("yolo11n.yaml"), _photographs()
    enliven(yolo.model, torch.rand(2, 3, 128, 128))

    def predict(images: list[Any]) -> Any:
        return [each.boxes.data for each in yolo.predict(images, imgsz=320, conf=1e-4, max_det=5, verbose=False)]

    def in_use() -> list[torch.nn.Module]:
        """Its predictor works on a copy of the model, which is accelerated as the model was."""
        return [yolo.predictor.model.model]

    def anew() -> None:
        yolo.predictor = None

    uses = [photographs[:1], photographs[1:2], photographs[1:2], photographs[:1] * 2]
    return Recipe([yolo.model], [functools.partial(predict, images) for images in uses], anew, in_use)


_SPEECH = "automatic-speech-recognition"
_PIPELINES = {
    "text-classification": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", lambda: _SENTENCES[:4]),
    "ner": ("dslim/bert-base-NER", lambda: _SENTENCES[:4]),
    "image-classification": ("microsoft/resnet-50", _photographs),
}
_RECIPES: dict[str, Callable[[], Recipe]] = {
    "SentenceTransformer.encode": _sentence_transformer,
    "CrossEncoder.predict": _cross_encoder,
    **{f"pipeline {task}": functools.partial(_pipeline, task, *rest) for task, rest in _PIPELINES.items()},
    "pipeline wav2vec2": functools.partial(_pipeline, _SPEECH, "facebook/wav2vec2-base-960h", recordings),
    "pipeline whisper": functools.partial(_pipeline, _SPEECH, "openai/whisper-tiny", recordings),
    **{
        f"generate {name}": functools.partial(_generation, name)
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small")
    },
    "StableDiffusionPipeline": _diffusion,
    "YOLO.predict": _ultralytics,
}
