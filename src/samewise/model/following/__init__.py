"""Keeps a compiled model in step with the original: what a trace reads is a guard or an input.

`situations` chooses the guards and the inputs, `python` compares attributes and `weights` compares tensors. Both first
ask `words` whether any memory has changed, which takes a nanosecond or two for each word that `layouts` names.
"""
