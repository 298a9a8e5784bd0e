"""Runs a segment on PyTorch's own threads, which are a team of OpenMP's.

After each of PyTorch's operators they spin for milliseconds. Threads of ours would have to share the cores with them,
and a model that is called between such operators, as in a pipeline or in `generate`, would lose a third of its speed.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable

from samewise.codegen.builder import Function, Register
from samewise.codegen.targets import Target
from samewise.codegen.words import Words
from samewise.compiler.planner.format import BASES, TABLES, Head
from samewise.cpu import pool

ENTRY_POINT = "samewise_run_in_team"
_SOFT_PAUSE = 1
# The words that the members of a team share.
_WORKSPACE, _THREAD_NUMBER, _OUTCOME = range(3)


def team_functions(target: Target) -> list[Function]:
    """For the planner's module."""
    return [_run_in_team(), _member(target)]


def _run_in_team() -> Function:
    """`samewise_run`, given also the addresses of `GOMP_parallel` and `omp_get_thread_num`."""
    f = Function(ENTRY_POINT, ["ptr", "ptr", "ptr"], "i64")
    workspace, parallel, thread_number = f.parameters
    helpers, shared = Words(workspace).pointer(BASES + pool.POOL), Words(f.stack(24))
    with f.when(~pool.invite(helpers)):
        f.leave(f.invoke("@samewise_run", [workspace], "i64"))
    shared[_WORKSPACE], shared[_THREAD_NUMBER] = workspace, thread_number
    blueprint = Words(Words(workspace).pointer(TABLES))
    threads = Words(workspace).after(blueprint[Head.VALUE_AREA])[blueprint[Head.THREADS]].resize("i32")
    f.invoke(parallel.text, [Register(f, "@member", "ptr"), shared.start, threads, f.constant(0, "i32")])
    pool.dismiss(helpers, have_left=True)
    f.leave(shared[_OUTCOME])
    return f


def _member(target: Target) -> Function:
    f = Function("member", ["ptr"], linkage="internal")
    shared = Words(f.parameters[0])
    workspace, thread = shared.pointer(_WORKSPACE), f.invoke(shared.pointer(_THREAD_NUMBER).text, [], "i32")
    helpers = Words(workspace).pointer(BASES + pool.POOL)
    with f.when(thread.equals(0)):
        shared[_OUTCOME] = f.invoke("@samewise_run", [workspace], "i64")
        pool.dismiss(helpers, have_left=False)
        f.leave()
    pool.help_as_guest(helpers, thread.resize("i64"), target)
    return f


@functools.cache
def team_runner(entry_point: int) -> Callable[[ctypes.c_void_p], int] | None:
    """Like the planner's `run`, or None if this build of PyTorch, which must be imported, has no such OpenMP."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__, os.RTLD_NOLOAD)
    try:
        parallel, thread_number, pause = (
            library.GOMP_parallel,
            library.omp_get_thread_num,
            library.omp_pause_resource_all,
        )
    except AttributeError:
        return None
    # A child would wait for ever for the threads of a team that its parent has started.
    os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
    run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(entry_point)
    return lambda workspace: run(workspace, parallel, thread_number)
