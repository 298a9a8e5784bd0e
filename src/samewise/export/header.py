"""The C header of an exported model."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from samewise.codegen.targets import Target
from samewise.export.interface import DTYPE_CODES, MAX_RANK, MAX_THREADS, Status
from samewise.export.programs import CodePath, Port

_MEANINGS = {
    Status.OK: "",
    Status.BAD_INPUT: "eager PyTorch would raise, or an argument is invalid",
    Status.NOT_SAVED: "the model was not saved for these dtypes or ranks, or for this path of its Python",
    Status.NO_MEMORY: "",
    Status.BAD_WEIGHTS: "the file cannot be read, is damaged, or is of another export",
    Status.BAD_CPU: "this CPU lacks instructions that the model was exported for",
}


def header_text(name: str, paths: Sequence[CodePath], target: Target) -> str:
    dtypes = ", ".join(f"SAMEWISE_{dtype.name}={code}" for dtype, code in DTYPE_CODES.items())
    dtypes = textwrap.fill(dtypes, 110, initial_indent="    ", subsequent_indent="    ").replace("=", " = ")
    statuses = "\n".join(
        f"    SAMEWISE_{status.name} = {status.value}," + (f" /* {meaning} */" if meaning else "")
        for status, meaning in _MEANINGS.items()
    )
    forms = dict.fromkeys(_ports("inputs", path.inputs) + _ports("outputs", path.outputs) for path in paths)
    ports = " * or\n".join(forms)
    return f"""\
/* Written by samewise, for CPUs with {target.name}. Link with: {name}.o -lm -lpthread */
#ifndef SAMEWISE_MODEL_{name}_H
#define SAMEWISE_MODEL_{name}_H

#include <stdint.h>

#ifndef SAMEWISE_TYPES
#define SAMEWISE_TYPES

enum {{
{statuses}
}};

enum {{
{dtypes}
}};

/* Contiguous, with the last axis innermost. A number is a tensor of rank 0. A complex one is as in C. */
typedef struct samewise_tensor {{
    void *data;
    int64_t dtype, rank, shape[{MAX_RANK}];
}} samewise_tensor;

#endif

#ifdef __cplusplus
extern "C" {{
#endif

/*
{ports} */
enum {{ {name}_INPUTS = {len(paths[0].inputs)}, {name}_OUTPUTS = {len(paths[0].outputs)} }};

typedef struct {name}_handle {name}_handle;

/* Both return SAMEWISE_OK, or else an error, and then set *message to a constant string unless message is NULL. */

/* Reads {name}.weights from the path. One call of the model uses up to `threads` threads, from 1 to {MAX_THREADS}. */
int {name}_open(const char *path, int threads, {name}_handle **handle, const char **message);

/* Fills in each output, whose data the caller must free(); after an error it is NULL. Any threads may call at once. */
int {name}_run({name}_handle *handle, const samewise_tensor *inputs, samewise_tensor *outputs, const char **message);

void {name}_close({name}_handle *handle);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _ports(array: str, ports: Sequence[Port]) -> str:
    lines = (f"{array}[{k}]: {port.name}, {port.dtype} of rank {len(port.shape)}" for k, port in enumerate(ports))
    # A name is the user's text, which must not end the comment or the line.
    return "".join(" * " + re.sub(r"[^ -~]|[*/?\\]", "_", line) + "\n" for line in lines)
