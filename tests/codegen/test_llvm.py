"""The life of LLVM's objects."""

import subprocess
import sys

KEPT_BY_A_TRACEBACK = """
import gc
from samewise.codegen import llvm
from samewise.codegen.targets import TARGETS

for _ in range(20):
    try:
        llvm.object_code("define i64 @f() { %a = add i64 %b, 1 %b = add i64 %a, 1 ret i64 %b }", TARGETS["avx2"])
    except RuntimeError as error:
        error.cycle = error
    gc.collect()
print("alive")
"""


def test_an_error_while_compiling_does_not_kill_the_process_at_a_later_collection():
    assert subprocess.check_output([sys.executable, "-c", KEPT_BY_A_TRACEBACK], text=True) == "alive\n"
