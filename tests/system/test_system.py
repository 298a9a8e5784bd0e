"""The operating system, and the cores and the memory that it lets a process use."""

import gc
import json
import os
import subprocess
import sys

import pytest
import torch

import samewise
from samewise.system import host
from samewise.system.collector import seldom_collected

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")


def output_of(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "SAMEWISE_THREADS"}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=inherited | environment))


def test_windows_is_refused_at_import():
    script = "import sys; sys.platform = 'win32'; import samewise"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: samewise does not support Windows" in done.stderr


@on_linux
def test_threads_follow_the_affinity():
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    script += "from samewise.system.host import available_cores; print(available_cores())"
    assert output_of(script) == 1


_START_A_POOL = """
import os, torch
from samewise.runtime.planning import planner
from samewise.system.host import available_cores

linked, before = planner(), set(os.listdir("/proc/self/task"))
linked.pools.of(2)
(worker,) = set(os.listdir("/proc/self/task")) - before
print([available_cores(), sorted(os.sched_getaffinity(int(worker))), len(os.sched_getaffinity(0))])
"""


@on_linux
def test_threads_are_not_pinned_with_the_one_that_imports_pytorch():
    got = output_of(_START_A_POOL, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert got == [host.available_cores(), sorted(os.sched_getaffinity(0)), 1]


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Makes the folder of a process on 64 CPUs, with one hierarchy of groups mounted from `root`."""
    monkeypatch.setattr(host, "usable_cpus", lambda: set(range(64)))

    def make(controllers, group, root, files):
        kind = "cgroup" if controllers else "cgroup2"
        (tmp_path / "cgroup").write_text(f"7:pids:/other\n3:{controllers}:{group}\n")
        mounts = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        mounts += f"37 20 0:33 {root} {tmp_path}/mount rw shared:9 - {kind} cgroup rw,{controllers}\n"
        (tmp_path / "mountinfo").write_text(mounts)
        for name, text in files.items():
            (tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "mount" / name).write_text(f"{text}\n")
        return tmp_path

    return make


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("controllers", "group", "root", "files", "cores"),
    [
        ("", "/", "/", {"cpu.max": "250000 100000"}, 3),
        ("", "/", "/", {"cpu.max": "max 100000"}, 64),
        ("", "/pod/job", "/", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("cpu", "/", "/", quota(".", -1), 64),
        ("cpu,cpuacct", "/docker/a", "/docker/a", quota(".", 50_000), 1),
        ("cpu,cpuacct", "/docker/a/job", "/docker/a", quota(".", 800_000) | quota("job", 200_000), 2),
        ("cpu", "/pod/job", "/", quota("pod", 500_000) | quota("pod/job", -1) | quota("other", 100_000), 5),
        ("cpu", "/elsewhere", "/docker/a", quota(".", 600_000), 6),
    ],
)
def test_threads_follow_the_least_quota_around_the_process(controllers, group, root, files, cores, process):
    assert host.available_cores(process(controllers, group, root, files)) == cores


@pytest.mark.parametrize(("controllers", "name"), [("", "memory.max"), ("memory", "memory.limit_in_bytes")])
def test_the_memory_limit_is_the_least_around_the_process(controllers, name, process):
    files = {name: 3 * 10**6, f"pod/{name}": 10**6, f"pod/job/{name}": 2 * 10**6}
    assert host.memory_limit(process(controllers, "/pod/job", "/", files)) == 10**6


def test_a_system_without_control_groups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "usable_cpus", lambda: set(range(64)))
    assert host.available_cores(tmp_path) == 64


def test_compiling_leaves_the_collector_as_the_user_set_it():
    before = gc.get_threshold()
    try:
        gc.set_threshold(1234, 5, 6)
        samewise.compile(lambda x: x + 1, (torch.ones(2),))
        with pytest.raises(IndexError):
            samewise.compile(lambda x: x[5], (torch.ones(2),))
        assert gc.get_threshold() == (1234, 5, 6)
        with seldom_collected():
            assert gc.get_threshold()[0] > 1234
            gc.set_threshold(0)
            with seldom_collected():
                assert gc.get_threshold()[0] == 0
        assert gc.get_threshold()[0] == 0
    finally:
        gc.set_threshold(*before)


@on_linux
@pytest.mark.parametrize(
    ("size", "sharers", "siblings", "expected"),
    [("2048K", "00000001,00000001", "00000001,00000001", 2 << 20), ("4M", "0f", "1", 1 << 20), ("", "1", "1", None)],
)
def test_a_cache_is_divided_among_its_cores_but_not_their_threads(tmp_path, size, sharers, siblings, expected):
    files = {"cache/index0/level": "1", "cache/index2/level": "2", "cache/index2/size": size}
    for name, text in (files | {"cache/index2/shared_cpu_map": sharers, "topology/thread_siblings": siblings}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.core_cache(tmp_path) == expected
