"""Turn a saved model into an object file, a header and weights, for a C program without Python.

It writes NAME.o, NAME.h and NAME.weights. It needs neither PyTorch nor a C compiler, and any machine can export for
any target.
"""

from __future__ import annotations

import argparse
import operator
from pathlib import Path

from samewise.cli.models import require_saved
from samewise.cli.reporting import Report
from samewise.codegen.targets import EXTENDED, TARGETS, target_to_run
from samewise.options import read_options
from samewise.system.progress import progress

EXAMPLES = """\
samewise export-c resnet.samewise -o build
samewise export-c resnet.samewise -o build --target neon --name resnet
"""

# The extended ones speed up a model that has a tolerance, or is in bfloat16.
_TARGETS = TARGETS | EXTENDED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", help="a saved model")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FOLDER", help="where the files go")
    parser.add_argument("--target", choices=list(_TARGETS), help="default: this CPU's, with no extension")
    parser.add_argument(
        "--name", default="model", help="of the files, and the prefix of the functions (default: model)"
    )


def run(options: argparse.Namespace) -> Report:
    from samewise.export import export_c
    from samewise.saving.container import write_atomically
    from samewise.saving.loaded import read_file

    target = _TARGETS[options.target] if options.target else target_to_run(read_options().target)
    require_saved(options.model)
    # Loading would compile the model for this CPU, which need not be able to run it.
    recordings = read_file(Path(options.model)).recordings
    with progress(f"generating code for {target.name}"):
        files = export_c(recordings, options.name, target)
    options.output.mkdir(parents=True, exist_ok=True)
    for name, pieces in files.items():
        write_atomically(options.output / name, operator.methodcaller("writelines", pieces))
    sizes = {str(path): path.stat().st_size for path in (options.output / name for name in files)}
    lines = [f"Wrote {path}: {size / 1e3:,.0f} kB" for path, size in sizes.items()]
    return Report("\n".join(lines), {"target": target.name, "files": sizes})
