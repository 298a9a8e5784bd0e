"""Writes a script that shows one finding with only PyTorch, cloudpickle, the engine and the model's libraries."""

from __future__ import annotations

import base64
import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samewise.verifying import engines
from samewise.verifying.outcomes import Arguments
from samewise.verifying.report import Finding
from samewise.verifying.worker import pack

_MOST_EMBEDDED_BYTES = 2**20

_HEAD = """\
from __future__ import annotations

import base64
import copy
import faulthandler
import io
import os
import sys

os.environ.update({environment!r})

import torch
import torch.utils._pytree as pytree
"""

_MAIN = '''\
def load():
    """The model, the engine if it is the user's own, the example and the call that differs. This is a pickle."""
    return torch.load({source}, weights_only=False)


def as_tensor(result):
    if str(getattr(result, "dtype", "")) == "bfloat16":  # An array of ml_dtypes.
        return torch.as_tensor(result.view("int16")).view(torch.bfloat16)
    return torch.as_tensor(result)


def run(label, function, arguments):
    args, kwargs = copy.deepcopy(arguments)
    try:
        results = [as_tensor(each) for each in pytree.tree_leaves(function(*args, **kwargs)) if each is not None]
    except Exception as error:
        print(f"{{label}} raises {{type(error).__name__}}: {{error}}", flush=True)
        return error
    for each in results:
        print(f"{{label}} returns {{each.dtype}}{{list(each.shape)}}: {{each}}", flush=True)
    return results, [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]


def main():
    faulthandler.enable()
    model, _, _, call = load()
    expected = run("eager", model, call)
    twin, own_engine, (args, kwargs), call = load()
    converted = {engine}(twin, args, **({{"example_kwargs": kwargs}} if kwargs else {{}}))
    if isinstance(twin, torch.nn.Module) and not all(map(torch.equal, twin.buffers(), load()[0].buffers())):
        for buffer, first in zip(twin.buffers(), load()[0].buffers()):
            buffer.copy_(first)
    got = run({name!r}, converted, call)
    if isinstance(got, Exception) != isinstance(expected, Exception):
        sys.exit("Only one of the two raises.")
    if isinstance(got, Exception):
        if {same_errors} and not isinstance(got, type(expected)):
            sys.exit("They raise different errors.")
    else:
        torch.testing.assert_close(got[0], expected[0], equal_nan=True)
        print("The results agree. Now the arguments and buffers, as the call left them:")
        torch.testing.assert_close(got[1], expected[1], equal_nan=True)
        if isinstance(model, torch.nn.Module):
            torch.testing.assert_close(twin.state_dict(), model.state_dict(), equal_nan=True)
    print("No difference.")
'''


def write_script(
    folder: Path,
    finding: Finding,
    name: str,
    engine: str | Callable[..., Any],
    model: Callable[..., Any],
    calls: tuple[Arguments, Arguments],
    with_code: bool,
) -> Path:
    """`calls` are the example and the call that differs. A large model goes into a file beside the script."""
    digest = hashlib.sha256(str(finding).encode(errors="replace")).hexdigest()[:8]
    path = folder / f"{re.sub('[^a-zA-Z0-9]+', '_', f'{name} {finding.kind}')}_{digest}.py"
    folder.mkdir(parents=True, exist_ok=True)
    data = pack((model, None if isinstance(engine, str) else engine, *calls), with_code)
    is_embedded = len(data) <= _MOST_EMBEDDED_BYTES
    source = "io.BytesIO(base64.b64decode(DATA))" if is_embedded else 'os.path.splitext(__file__)[0] + ".pt"'
    # The second line is left empty of the user's text, since Python would read an encoding from it.
    lines = ["Exits with an error while the engine differs from eager PyTorch.", "", *str(finding).splitlines()]
    comment = "".join(f"# {''.join(c if c.isprintable() else '?' for c in line)}".rstrip() + "\n" for line in lines)
    parts = [f"{comment}\n{_HEAD.format(environment=engines.NO_TELEMETRY)}"]
    if isinstance(engine, str):
        function = inspect.getsource(engines.named(engine))
        parts += [inspect.getsource(engines.Flat), function] if "Flat(" in function else [function]
    called = f"with_{engine}" if isinstance(engine, str) else "own_engine"
    parts.append(_MAIN.format(source=source, engine=called, name=name, same_errors=engine == "samewise"))
    if is_embedded:
        rows = base64.encodebytes(data).decode().splitlines()
        parts.append('DATA = """\n' + "\n".join(rows) + '\n"""\n')
    else:
        path.with_suffix(".pt").write_bytes(data)
    parts.append('if __name__ == "__main__":\n    with torch.no_grad():\n        main()\n')
    path.write_text("\n\n".join(parts), encoding="utf-8")
    return path
