"""Several modules of LLVM IR -> one object file."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from llvmlite import binding

from samewise.codegen import llvm
from samewise.codegen.baseline import baseline_of
from samewise.codegen.targets import Target


def object_file(texts: Sequence[str], public: Collection[str], target: Target) -> bytes:
    """Only the `public` functions are seen from outside, so that one program can link several models.

    They have the baseline's instructions alone, since they also run on a CPU that the model refuses.
    """
    context = binding.create_context()
    whole = binding.parse_assembly(texts[0], context)
    for text in texts[1:]:
        whole.link_in(binding.parse_assembly(text, context))
    for function in whole.functions:
        if not function.is_declaration and function.name not in public:
            function.linkage = "internal"
    heads = rf"^(define \w+ @(?:{'|'.join(public)})\(.*) {{$"
    text = re.sub(heads, rf'\1 "target-cpu"="{baseline_of(target).cpu}" {{', str(whole), flags=re.MULTILINE)
    return llvm.object_code(text, target)
