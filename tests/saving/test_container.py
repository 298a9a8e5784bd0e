import hashlib
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import samewise


@pytest.fixture
def saved(path):
    samewise.compile(torch.nn.Linear(3, 2), (torch.ones(1, 3),)).save(path)
    return path.read_bytes()


def _assert_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(samewise.LoadError, match=message):
        samewise.load(path)


def test_the_file_is_safetensors_with_the_checksum_that_the_page_specifies(path, saved):
    assert safetensors.numpy.load_file(path)["weight"].shape == (2, 3)
    digest = re.search(rb'"samewise":"format 1 sha256 (\w+)"', saved)[1]
    assert hashlib.sha256(saved.replace(digest, b"0" * 64)).hexdigest() == digest.decode()


def test_a_file_cut_short_anywhere_is_refused(path, saved):
    for length in range(len(saved)):
        _assert_refused(path, saved[:length], "cut short" if length >= 8 else "not a samewise model")


def test_a_change_to_any_byte_is_refused(path, saved):
    for at in range(len(saved)):
        _assert_refused(path, saved[:at] + bytes([saved[at] ^ 1 << at % 8]) + saved[at + 1 :], "cannot load")
    _assert_refused(path, saved + b" ", "too long")


def test_foreign_and_newer_files_are_refused(path, saved):
    _assert_refused(path, saved.replace(b"format 1 ", b"format 3 "), "format 3.*upgrade")
    _assert_refused(path, safetensors.numpy.save({"w": np.ones(2)}), "a safetensors file, but not a samewise model")
    _assert_refused(path, (10**5).to_bytes(8, "little") + b'{"a":' * 20_000, "not JSON")
    torch.save(torch.ones(2), path)
    _assert_refused(path, path.read_bytes(), "not a samewise model")


def test_what_is_no_file_is_refused(path, tmp_path):
    compiled = samewise.compile(torch.neg, (torch.ones(1),))
    with pytest.raises(FileNotFoundError, match=r"model\.samewise'"):
        compiled.save(tmp_path / "nowhere" / path.name)
    with pytest.raises(FileNotFoundError):
        samewise.load(path)
    os.mkfifo(path)
    for use in (samewise.load, compiled.save):
        with pytest.raises(IsADirectoryError):
            use(tmp_path)
        with pytest.raises(ValueError, match="not a regular file"):
            use(path)


_SAVE_WITH_A_FULL_DISK = """
import resource, signal, sys, samewise
model = samewise.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
model.save(sys.argv[2])
"""


@pytest.mark.parametrize(("reaction", "status"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)], ids=["full", "killed"])
def test_a_save_that_stops_half_way_leaves_the_old_file(reaction, status, path, saved):
    old = path.with_name("old.samewise")
    old.write_bytes(b"old")
    run = subprocess.run([sys.executable, "-B", "-c", _SAVE_WITH_A_FULL_DISK, path, old, reaction], capture_output=True)
    assert (run.returncode, old.read_bytes()) == (status, b"old")
    assert [each.stat().st_size for each in path.parent.glob(".*.partial")] == ([] if status == 1 else [500])


def test_saving_keeps_a_link_and_the_permissions(path, saved):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    samewise.compile(torch.neg, (torch.ones(1),)).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert samewise.load(path)(torch.ones(1)) == -1
