"""Compile a model, and save it as one file that runs without PyTorch.

The example's sizes guide the tiling. The report says whether the file takes every size that the model itself does.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from samewise.cli.models import add_model_arguments, compile_source, load_source
from samewise.cli.reporting import CommandError, Report
from samewise.cli.tolerances import add_tolerance_arguments, require_valid_tolerance, tolerance_settings
from samewise.saving.coverage import Coverage
from samewise.system.progress import progress

EXAMPLES = """\
samewise compile model.py:build -o model.samewise
samewise compile exported.pt2 -o model.samewise
samewise compile scripted.pt --input 1x3x224x224 -o model.samewise
samewise compile timm:resnet50 --input 8x3x256x256 -o resnet.samewise
samewise compile hf:bert-base-uncased -o bert.samewise
samewise compile timm:resnet50 --tolerance 0.01 --calibration photos -o resnet.samewise
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the file to write")
    add_tolerance_arguments(parser)
    parser.add_argument("--drop-float32", action="store_true", help="save lowered layers' weights in half the bytes")


def run(options: argparse.Namespace) -> Report:
    path: Path = options.output
    if path.is_dir():
        raise CommandError(f"{path} is a folder: name the file to write")
    if not path.parent.is_dir():
        raise CommandError(f"there is no folder {path.parent}")
    if path.resolve() in (Path(options.model).resolve(), Path(options.model.rpartition(":")[0]).resolve()):
        raise CommandError(f"{path} is the model itself: name another file to write")
    require_valid_tolerance(options)
    if options.drop_float32 and options.tolerance is None:
        raise CommandError("--drop-float32 needs a --tolerance")
    source = load_source(options)
    start = time.perf_counter()
    model = compile_source(source, **tolerance_settings(source, options, fallback=False))
    with progress(f"saving {path}"):
        uncovered = model.save(path, keep_float32=not options.drop_float32)
    assert isinstance(uncovered, Coverage)
    seconds, size, variants = time.perf_counter() - start, path.stat().st_size, uncovered.variants
    text = f"Wrote {path}: {size / 1e6:.1f} MB, {variants} variant{'s' * (variants != 1)}, in {seconds:.1f} s"
    lines = [text, uncovered.summary, *(f"Not saved: {each}" for each in uncovered)]
    data = {"output": str(path), "bytes": size, "variants": variants, "seconds": seconds, "uncovered": uncovered}
    if (precision := model.precision) is not None:
        lines.append(precision.summary)
        data["precision"] = precision.as_data()
    return Report("\n".join(lines), {**data, "summary": uncovered.summary})
