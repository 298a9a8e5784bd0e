import multiprocessing
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import samewise
from benchmark.soak import soak
from samewise.capture.runs import LOCK
from samewise.codegen import llvm
from samewise.options import read_options
from samewise.runtime.arenas import Arenas

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_eight_threads_get_right_results_and_right_errors():
    outcome = soak(calls=1600, callers=8, threads=2)
    assert outcome.wrong == 0
    assert min(outcome.right, outcome.rejected) > 100


def test_threads_that_need_a_new_variant_at_once_get_one():
    fast = samewise.compile(lambda x: x + 1 if len(x) > 3 else x - 1, (torch.ones(4),))
    with ThreadPoolExecutor(8) as pool:
        assert [result.item() for result in pool.map(fast, [torch.ones(1)] * 8)] == [0] * 8
    assert fast.variants == 2


def test_no_write_to_a_buffer_is_lost_between_threads():
    total = torch.zeros(1)
    fast = samewise.compile(lambda x: total.add_(x) * 1, (torch.ones(1),))
    with ThreadPoolExecutor(8) as pool:
        assert sorted(result.item() for result in pool.map(fast, [torch.ones(1)] * 400)) == list(range(1, 401))


def _succeeds_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@pytest.fixture
def threaded():
    fast = samewise.compile(lambda x: x.exp() if len(x) > 1 else x.cos() * 3, (torch.ones(2),), threads=2)
    assert_close(fast(torch.zeros(10**6)), torch.ones(10**6))
    return fast


@pytest.mark.parametrize("lock", [lambda fast: fast._model.engine.lock, lambda _: llvm.LOCK, lambda _: LOCK])
def test_a_child_can_run_and_compile_though_another_thread_held_a_lock(lock, threaded):
    is_held = threading.Event()

    def hold():
        with lock(threaded):
            is_held.set()
            time.sleep(0.2)

    def check():
        return (threaded(np.zeros(10**6, np.float32)) == 1).all() and threaded(np.zeros(1, np.float32)) == 3

    threading.Thread(target=hold).start()
    is_held.wait()
    assert _succeeds_in_a_child(check)


def test_a_child_can_run_though_the_pool_was_busy(threaded):
    x, is_over = np.zeros(10**6, np.float32), threading.Event()

    def serve():
        while not is_over.is_set():
            threaded(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        try:
            assert all(_succeeds_in_a_child(lambda: (threaded(x) == 1).all()) for _ in range(5))
        finally:
            is_over.set()


def test_idle_threads_use_no_cpu(threaded):
    def cpu_of_a_pause():
        start = time.process_time()
        time.sleep(0.2)
        return time.process_time() - start

    assert any(cpu_of_a_pause() < 0.005 for _ in range(10))


def test_the_number_of_threads_can_be_set(threaded, monkeypatch):
    threaded.threads = 3
    assert_close(threaded(torch.zeros(10**6)), torch.ones(10**6))
    monkeypatch.setenv("SAMEWISE_THREADS", "5")
    assert (threaded.threads, read_options().threads, read_options(threads=1).threads) == (3, 5, 1)
    for bad in (0, -1, 1.5, True, "many"):
        with pytest.raises(ValueError, match="number of threads"):
            threaded.threads = bad


def test_every_thread_flushes_denormals_as_the_caller_does():
    x, scale = np.full(10**6, 1e-20, np.float32), np.float32([1e-20])
    fast = samewise.compile(torch.mul, (x, scale), threads=2)
    try:
        for mode in (False, True, False):
            torch.set_flush_denormal(mode)
            counts = {np.count_nonzero(fast(x, scale).view(np.int32)) for _ in range(30)}
            assert counts == {0 if mode else len(x)}
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("later", [1000, 10**7])
def test_arenas_shrink_after_a_burst_of_large_calls(later):
    tracemalloc.start()
    try:
        arenas = Arenas()
        for arena in [arenas.take(10**7) for _ in range(4)]:
            arenas.give_back(arena)
        for _ in range(300):
            arenas.give_back(arena := arenas.take(later))
        assert tracemalloc.get_traced_memory()[0] < 2 * later + 10**6
    finally:
        tracemalloc.stop()


_AFTER_A_TEAM = """
import os, sys, torch, samewise
torch.set_num_threads(2)
fast, x = samewise.load(sys.argv[1], threads=2), torch.frombuffer(bytearray(4 * 10**6), dtype=torch.float32)
threads = len(os.listdir("/proc/self/task"))
fast(x), x.exp()
assert len(os.listdir("/proc/self/task")) == threads + 1
if os.fork() == 0:
    os._exit(not torch.equal(fast(x), x.exp()))
sys.exit(os.wait()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_tensors_are_worked_on_by_pytorchs_threads_and_a_child_can_use_them_too(threaded, tmp_path):
    threaded.save(tmp_path / "m.samewise")
    subprocess.run([sys.executable, "-c", _AFTER_A_TEAM, tmp_path / "m.samewise"], check=True, timeout=60)
