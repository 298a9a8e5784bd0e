"""A chat with a small language model, whose `generate` runs in compiled code. Downloads the weights (270 MB)."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import samewise

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = samewise.accelerate(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
streamer, messages = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []

print("Ask something, and end with Ctrl-D.")
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=200, streamer=streamer)[0, prompt["input_ids"].shape[1] :]
    messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
