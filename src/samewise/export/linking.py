"""Several modules of LLVM IR -> one object file."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from samewise.codegen import llvm
from samewise.codegen.baseline import baseline_of
from samewise.codegen.targets import Target


def object_file(texts: Sequence[str], public: Collection[str], target: Target) -> bytes:
    """Only the `public` functions are seen from outside, so that one program can link several models.

    They have the baseline's instructions alone, since they also run on a CPU that the model refuses.
    """
    with llvm.parsed(*texts) as (whole, _):
        for function in whole.functions:
            if not function.is_declaration and function.name not in public:
                function.linkage = "internal"
        text = str(whole)
    heads = rf"^(define \w+ @(?:{'|'.join(public)})\(.*) {{$"
    text = re.sub(heads, rf'\1 "target-cpu"="{baseline_of(target).cpu}" {{', text, flags=re.MULTILINE)
    return llvm.object_code(text, target)
