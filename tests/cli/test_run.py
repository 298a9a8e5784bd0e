"""`samewise run`, alone and on a Dask cluster."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from samewise.cli import run


def rows(count):
    return np.random.randn(count, 4).astype(np.float32)


def check(got, expected):
    torch.testing.assert_close(torch.from_numpy(got), expected)


def test_each_format(models, command):
    command("compile models.py:scorer -o m.samewise")
    x, scale = rows(5), np.float32([1, 2, 3])
    np.savez("named.npz", scale=scale, x=x)
    np.savez("ordered.npz", x, scale)
    safetensors.numpy.save_file({"x": x, "scale": scale}, "safe.safetensors")
    command("run m.samewise named.npz ordered.npz safe.safetensors -o out")
    expected = models["scorer"]()[0](torch.from_numpy(x), torch.from_numpy(scale))
    for got in (
        np.load("out/named.npz"),
        np.load("out/ordered.npz"),
        safetensors.numpy.load_file("out/safe.safetensors"),
    ):
        assert set(got) == {"scores", "best"}
        for name in expected:
            check(got[name], expected[name])


def test_bad_inputs_do_not_lose_the_others(models, command):
    command("compile models.py:linear -o m.samewise")
    np.save("wide.npy", np.ones((2, 5), np.float32))
    np.save("objects.npy", np.array([{}]))
    np.savez("two.npz", a=rows(1), b=rows(1))
    Path("junk.npz").write_text("junk")
    np.save("good.npy", good := rows(3))
    says = {
        "wide.npy": "RuntimeError",
        "objects.npy": "cannot be read",
        "two.npz": "takes input, and this has a, b",
        "junk.npz": "cannot be read",
        "absent.npy": "No such file",
        "models.py": "must end in",
    }
    report = command(f"run m.samewise {' '.join(says)} good.npy -o out", 1)
    for entry in report["results"][:-1]:
        assert says[entry["input"]] in entry["error"]
    assert (report["failed"], [path.name for path in Path("out").iterdir()]) == (len(says), ["good.npy"])
    check(np.load("out/good.npy"), models["linear"]()[0](torch.from_numpy(good)))


def test_a_folder_with_names_in_upper_case(models, command):
    command("compile models.py:linear -o m.samewise")
    Path("in").mkdir()
    assert "has no file" in command("run m.samewise in -o out", 1)["error"]
    with Path("in/A.NPY").open("wb") as file:
        np.save(file, x := rows(2))
    for name in ("._A.NPY", "notes.txt"):
        Path("in", name).write_text("no array")
    assert command("run m.samewise in -o out")["results"] == [{"input": "in/A.NPY", "output": "out/A.NPY"}]
    check(np.load("out/A.NPY"), models["linear"]()[0](torch.from_numpy(x)))


def test_dtypes_are_cast_where_no_whole_number_changes(models, command):
    command("compile models.py:masked -o m.samewise")
    good = {"ids": np.int32([[1, 8]]), "mask": np.float64([[1, 0]]), "gains": np.float64([0.1, 1e30, np.nan])}
    np.savez("good.npz", **good)
    bad = {
        "0.5 at [0, 1] would be 0": {"mask": np.float64([[1, 0.5]])},
        "16777217 at [2]": {"gains": np.int32([1, 2, 2**24 + 1])},
        "16777217.0 at [0]": {"gains": np.float64([2**24 + 1, 2, 3])},
        "would be inf": {"gains": np.float64([0.5, 1e300, 3])},
        "would be -1": {"ids": np.uint64([[1, 2**64 - 1]])},
        "pixels": {"gains": np.uint8([1, 2, 3])},
        "the model takes float32": {"gains": np.array(["1", "2", "3"])},
    }
    for number, change in enumerate(bad.values()):
        np.savez(f"{number}.npz", **{**good, **change})
    report = command(f"run m.samewise good.npz {' '.join(f'{k}.npz' for k in range(len(bad)))} -o out", 1)
    assert report["results"][0]["notes"][::2] == ["cast ids from int32 to int64", "cast gains from float64 to float32"]
    for says, entry in zip(bad, report["results"][1:], strict=True):
        assert says in entry["error"]
    expected = models["masked"]()[0](torch.tensor([[1, 8]]), torch.tensor([[1, 0]]), torch.tensor([0.1, 1e30, np.nan]))
    torch.testing.assert_close(torch.from_numpy(np.load("out/good.npz")["result"]), expected, equal_nan=True)


def test_a_batch_axis_is_added_only_when_asked_for(models, command):
    command("compile models.py:linear -o m.samewise")
    np.save("x.npy", x := rows(1)[0])
    assert "pass --add-batch-axis" in command("run m.samewise x.npy -o out", 1)["results"][0]["error"]
    report = command("run m.samewise x.npy -o out --add-batch-axis")
    assert report["results"][0]["notes"] == ["added a batch axis to input"]
    check(np.load("out/x.npy"), models["linear"]()[0](torch.from_numpy(x[None])))


def test_results_replace_neither_inputs_nor_each_other(models, command):
    assert "would replace the input" in command("run m.samewise a.npy -o .", 1)["error"]
    assert "one name" in command("run m.samewise a/x.npy b/x.npy -o out", 1)["error"]


def test_dask_finishes_after_a_worker_is_killed(models, command, monkeypatch):
    distributed = pytest.importorskip("distributed")
    command("compile models.py:linear -o m.samewise")
    inputs = {f"{k}.npy": rows(k) for k in range(30)}
    for name, x in {**inputs, "bad.npy": np.ones((2, 5), np.float32)}.items():
        np.save(name, x)
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **quiet) as cluster:
        written, killed, write_arrays = [], [], run.write_arrays

        def write_and_kill(path, arrays):
            written.append(path)
            if len(written) == 8:
                busiest = max(cluster.scheduler.workers.values(), key=lambda worker: worker.nbytes)
                killed.append(cluster.workers[busiest.name].pid)
                os.kill(killed[0], signal.SIGKILL)
            return write_arrays(path, arrays)

        monkeypatch.setattr(run, "write_arrays", write_and_kill)
        report = command(f"run m.samewise bad.npy {' '.join(inputs)} -o out --dask {cluster.scheduler_address}", 1)
    assert killed
    assert report["failed"] == 1
    assert "RuntimeError" in report["results"][0]["error"]
    model = models["linear"]()[0]
    for name, x in inputs.items():
        check(np.load(f"out/{name}"), model(torch.from_numpy(x)))


_STOCK_SCHEDULER = """
import asyncio, sys

sys.modules["samewise"] = None
from distributed import Scheduler

async def serve():
    async with Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(serve())
"""


def test_dask_scheduler_needs_no_samewise(models, command):
    pytest.importorskip("distributed")
    command("compile models.py:linear -o m.samewise")
    np.save("good.npy", good := rows(3))
    np.savez("bad.npz", a=good, b=good)
    with contextlib.ExitStack() as cluster:

        def start(*arguments):
            process = cluster.enter_context(subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE))
            cluster.callback(process.kill)
            return process

        address = start("-c", _STOCK_SCHEDULER).stdout.readline().decode().strip()
        local = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-nanny", "--nthreads=1"]
        start("-m", "distributed.cli.dask_worker", address, *local)
        report = command(f"run m.samewise bad.npz good.npy -o out --dask {address}", 1)
    assert "takes input, and this has a, b" in report["results"][0]["error"]
    check(np.load("out/good.npy"), models["linear"]()[0](torch.from_numpy(good)))
