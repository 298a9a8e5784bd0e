import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samewise.system import cache

_SERVE = """
import sys, numpy as np, samewise
from samewise.codegen import llvm
compiled, compile = [], llvm.object_codes
llvm.object_codes = lambda texts, *rest: compiled.extend(texts) or compile(texts, *rest)
result = samewise.load(sys.argv[1])(np.ones((1, 3, 8, 8), np.float32), np.array([1]), scale=0.5)
print(len(compiled), result["scores"].item())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def _serve(processes=1):
    """For each of some processes that run at once: how many modules it compiled, and its result."""
    command = [sys.executable, "-c", _SERVE, Path(__file__).parents[1] / "saving" / "format_1.samewise"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(processes)]
    return [tuple(map(float, each.communicate()[0].split())) for each in running]


def _key(number):
    return hashlib.sha256(bytes(number)).hexdigest()[:40]


def test_processes_share_the_cache_and_mend_damaged_entries(folder):
    (result,) = {result for _, result in _serve(processes=3)}
    assert _serve() == [(0, result)]
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    for k, (path, contents) in enumerate(entries.items()):
        anothers = list(entries.values())[k - 1]
        path.write_bytes((anothers, contents[:-9], b"")[k % 3])
    after_damage = _serve()
    assert _serve() == [(0, result)]
    shutil.rmtree(folder)
    assert after_damage == _serve() != [(0, result)]


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("A file is in the way, which stops even root.")
    cache.write(_key(0), b"code")
    assert cache.read(_key(0)) is None
    assert _serve()[0][0] > 0


def test_an_entry_of_another_user_is_not_trusted(folder, monkeypatch):
    cache.write(_key(0), b"code")
    assert cache.read(_key(0)) == b"code"
    if os.geteuid() == 0:
        os.chown(next(folder.iterdir()), 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.read(_key(0)) is None


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("SAMEWISE_CACHE_MEGABYTES", "1")
    for number in range(30):
        cache.write(_key(number), bytes(100_000))
        os.utime(folder / f"{_key(number)}.entry", (number, number))
        assert cache.read(_key(0))
    assert sum(each.stat().st_size for each in folder.iterdir()) <= 2**20
    assert [number for number in range(30) if cache.read(_key(number))] == [0, *range(21, 30)]
