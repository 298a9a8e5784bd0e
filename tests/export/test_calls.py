"""The C interface, through a shared library and ctypes."""

import ctypes
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from samewise.cli.calls import recordings_of
from samewise.codegen.targets import target_to_run
from samewise.export import export_c
from samewise.export.interface import DTYPE_CODES, Status
from samewise.operators import registry

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

CODES = {dtype.numpy: code for dtype, code in DTYPE_CODES.items()}
NUMPY_TYPES = {code: dtype for dtype, code in CODES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
    )

    def taken(self):
        shape, dtype = self.shape[: self.rank], NUMPY_TYPES[self.dtype]
        content = ctypes.string_at(self.data, int(np.prod(shape)) * dtype.itemsize)
        ctypes.CDLL(None).free(ctypes.c_void_p(self.data))
        return torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())


class Exported:
    def __init__(self, folder, model, *calls, saved=True):
        self.model, self.folder, fast = model, folder, samewise.compile(model, calls[0], fallback=False)
        for call in calls[1:]:
            fast(*call)
        if saved:
            fast.save(folder / "saved")
            fast = samewise.load(folder / "saved")
        for name, pieces in export_c(recordings_of(fast), "net", target_to_run(None)).items():
            (folder / name).write_bytes(b"".join(pieces))
        subprocess.run(["cc", "-shared", "net.o", "-lm", "-lpthread", "-o", "net.so"], cwd=folder, check=True)
        self.library, self.handle = ctypes.CDLL(str(folder / "net.so")), ctypes.c_void_p()
        assert self.open(folder / "net.weights") == Status.OK

    def open(self, path, threads=2):
        self.library.net_close(self.handle)
        return self.library.net_open(bytes(path), threads, ctypes.byref(self.handle), None)

    def __call__(self, *inputs):
        """The results, or the status and the message."""
        arrays = [np.asarray(each, order="C") for each in inputs]
        tensors = (Tensor * len(arrays))(*(Tensor(x.ctypes.data, CODES[x.dtype], x.ndim, x.shape) for x in arrays))
        outputs, message = (Tensor * 8)(), ctypes.c_char_p()
        if status := self.library.net_run(self.handle, tensors, outputs, ctypes.byref(message)):
            assert not any(each.data for each in outputs)
            return Status(status), message.value.decode()
        return [each.taken() for each in outputs if each.data]

    def check(self, *inputs):
        with torch.no_grad():
            expected = self.model(*inputs)
        expected = [torch.as_tensor(each) for each in (expected if isinstance(expected, tuple) else [expected])]
        torch.testing.assert_close(self(*inputs), expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_sizes_that_depend_on_data(tmp_path):
    def model(x):
        kept = x[x > 0]
        return kept.cumsum(0), (kept > 1).nonzero(), kept.shape[0], x * int(x.abs().sum().item())

    exported = Exported(tmp_path, model, (torch.randn(9),))
    for x in (torch.randn(300), -torch.rand(4), torch.zeros(0)):
        exported.check(x)


def test_the_general_program_answers_where_an_assumption_fails(tmp_path):
    exported = Exported(tmp_path, lambda x, y: x + y, (torch.randn(3, 4), torch.randn(3, 4)))
    for shape in ((5, 6), (1, 6), (5, 1)):
        exported.check(torch.randn(5, 6), torch.randn(shape))
    assert exported(torch.randn(5, 6), torch.randn(2, 6))[0] is Status.BAD_INPUT


def test_a_convolution_answers_for_values_that_are_not_finite(tmp_path):
    x = torch.randn(1, 16, 12, 12)
    exported = Exported(tmp_path, nn.Conv2d(16, 16, 3, padding=1), (x,))
    x[0, 3, 2, 2], x[0, 9, 8, 7] = torch.nan, torch.inf
    exported.check(x)


def test_variants_and_paths_that_were_not_saved(tmp_path):
    def model(x):
        if x.sum() > 1000:
            return x * 3
        return x + 1 if x.shape[0] > 4 else x * 2

    exported = Exported(tmp_path, model, (torch.randn(3),), (torch.randn(8),), (torch.arange(3),))
    for x in (torch.randn(2), torch.randn(11), torch.arange(4)):
        exported.check(x)
    status, message = exported(torch.full((3,), 999.0))
    assert status is Status.NOT_SAVED
    assert "if x.sum() > 1000" in message
    assert exported(torch.randn(2, 2)) == (Status.NOT_SAVED, "input 0 (x) must be float32, of rank 1")


def test_views_arguments_and_weights_come_back_as_copies(tmp_path):
    weight = torch.randn(4, 3)

    def model(x):
        y = x * 2
        return x, x.t()[1:], y, y, y[:, ::2], weight, weight.t()

    exported = Exported(tmp_path, model, (torch.randn(4, 3).t(),), (torch.randn(3, 4),))
    exported.check(torch.randn(5, 7))


def test_an_example_with_strides(tmp_path):
    example = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    Exported(tmp_path, nn.Conv2d(3, 4, 3), (example,)).check(torch.randn(1, 3, 7, 9))


def test_numbers_among_the_arguments(tmp_path):
    def model(x, count, scale, shift):
        return x.repeat(count) * scale + shift

    x = torch.randn(3)
    exported = Exported(tmp_path, model, (x, 2, 0.5, 7), (x, 3, 1.5, 7))
    exported.check(x, 5, -2.25, 7)
    exported.check(x, 5, 1.0, 8)
    assert exported(x, -1, 1.0, 7)[0] is Status.BAD_INPUT
    assert exported(x, 2**62, 1.0, 7)[0] in (Status.NO_MEMORY, Status.BAD_INPUT)


def test_a_number_that_the_trace_takes_as_a_constant(tmp_path):
    exported = Exported(tmp_path, lambda factor, x: x * factor, (1.25, torch.randn(3)), saved=False)
    exported.check(1.25, torch.randn(5))
    assert exported(7.75, torch.randn(5))[0] is Status.NOT_SAVED


def test_threads_bad_indices_and_bad_weights(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
    exported = Exported(tmp_path, model, (torch.randint(50, (2, 9)),))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(exported.check, [torch.randint(50, (3, length)) for length in range(0, 400, 10)]))
    status, message = exported(torch.tensor([[1, 50]]))
    assert (status, message.partition(":")[0]) == (Status.BAD_INPUT, "IndexError")

    whole = (tmp_path / "net.weights").read_bytes()
    for damaged in (whole[:-1], whole + b"\0", bytes([whole[0] ^ 1]) + whole[1:]):
        (tmp_path / "damaged").write_bytes(damaged)
        assert exported.open(tmp_path / "damaged") == Status.BAD_WEIGHTS
    assert exported.open(tmp_path / "missing") == Status.BAD_WEIGHTS
    assert exported.open(tmp_path / "net.weights", threads=0) == Status.BAD_INPUT
    assert exported(torch.tensor([[1]])) == (Status.BAD_INPUT, "the model is NULL")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_of_fork_starts_its_own_threads(tmp_path):
    exported, x = Exported(tmp_path, torch.exp, (torch.zeros(2),)), np.zeros(10**6, np.float32)
    exported(x)

    def threads_after_a_call():
        assert (exported(x)[0].numpy() == 1).all()
        sys.exit(len(list(Path("/proc/self/task").iterdir())))

    child = multiprocessing.get_context("fork").Process(target=threads_after_a_call)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 2


def test_a_rule_that_reads_out_of_bounds_is_masked(tmp_path, monkeypatch):
    def careless(op, x):
        return op.compute(x.shape, lambda i: x[i * 10**6] + x[i + 3 - x.shape[0]])

    monkeypatch.setitem(registry._rules, "aten.neg.default", careless)
    exported = Exported(tmp_path, lambda x: -x, (torch.ones(3),))
    assert exported(torch.tensor([1.0, 2, 3]))[0].tolist() == [2, 2, 3]
    assert exported(torch.tensor([1.0, 2, 3, 4, 5]))[0].tolist() == [1, 0, 1, 2, 3]


@pytest.mark.parametrize("offset", [1, -1])
def test_a_result_cannot_be_a_view_of_memory_outside_its_array(offset, tmp_path, monkeypatch):
    def careless(op, x):
        return x.view(x.shape, lambda indices: (indices[0] + offset,))

    monkeypatch.setitem(registry._rules, "aten.alias.default", careless)
    exported = Exported(tmp_path, torch.ops.aten.alias.default, (torch.ones(3),))
    assert exported(torch.ones(5)) == (Status.BAD_INPUT, "RuntimeError: a result reaches outside its array")
    assert exported(torch.ones(0))[0].shape == (0,)


def test_names_stay_text_in_the_header(tmp_path):
    Exported(tmp_path, lambda x: {"*/ stop /*\n??/": x + 1}, (torch.randn(2),))
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", "net.h"], cwd=tmp_path, check=True)


def test_writes_reach_inputs_and_buffers_unless_the_call_fails(tmp_path):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, index):
            self.total += 1
            return x.mul_(2)[1:], self.total[index]

    exported = Exported(tmp_path, Tally(), (torch.ones(2), torch.tensor([0])))
    x = torch.ones(4)
    assert exported(x, torch.tensor([3]))[0] is Status.BAD_INPUT
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: exported(torch.ones(2), torch.tensor([0])), range(100)))
    assert [each.tolist() for each in (*exported(x, torch.tensor([1])), x)] == [[2] * 3, [101], [2] * 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.float16])
def test_rows_that_are_written_in_place_are_taken_back_if_the_call_fails(tmp_path, dtype):
    def model(x, rows, wanted):
        x[0] += 1
        x.index_add_(0, rows, x[:1].expand(len(rows), -1).clone())
        return x[1][x[1] > 2][wanted]

    def call(rows, wanted):
        return torch.arange(200).view(40, 5).to(dtype), torch.tensor(rows), torch.tensor(wanted)

    exported = Exported(tmp_path, model, call([1, 0, 1], [0]))
    for x, *others in (call([1, 0, 1], [5]), call([1, 40], [0])):
        before = x.clone()
        assert exported(x, *others)[0] is Status.BAD_INPUT
        assert torch.equal(x, before)
    ours, theirs = call([1, 0, 1], [4]), call([1, 0, 1], [4])
    torch.testing.assert_close((*exported(*ours), ours[0]), (model(*theirs), theirs[0]))


def test_a_written_input_may_overlap_no_other(tmp_path):
    exported, x = Exported(tmp_path, lambda a, b: a.add_(1) * b, (torch.ones(2), torch.ones(2))), torch.ones(4)
    assert exported(x[:2], x[1:3])[0] is Status.NOT_SAVED
    assert exported(x[:2], x[2:])[0].tolist() == [2, 2]


def test_variants_of_another_form_are_left_out(tmp_path):
    with pytest.warns(UserWarning, match="variants are left out"):
        exported = Exported(tmp_path, lambda x: (x + 1).split(3), (torch.randn(5),))
    exported.check(torch.randn(4))
    assert exported(torch.randn(7))[0] is Status.NOT_SAVED


def test_too_many_axes_are_refused(tmp_path):
    with pytest.raises(samewise.CompileError, match="x has 9 axes"):
        Exported(tmp_path, lambda x: x + 1, (torch.ones([1] * 9),))


def test_complex_tensors_and_transforms(tmp_path):
    gains = torch.randn(5, dtype=torch.complex64)

    def model(z, x):
        z.mul_(gains)
        return torch.fft.ifft(z, dim=0).cdouble(), z.t()[1:], z.imag, torch.fft.irfft(torch.fft.rfft(x), x.shape[0])

    exported = Exported(tmp_path, model, (torch.randn(5, 3, dtype=torch.complex64).t(), torch.randn(8)))
    for rows, length in ((4, 37), (19, 96)):
        z, x = torch.randn(rows, 5, dtype=torch.complex64), torch.randn(length)
        written = z.clone()
        torch.testing.assert_close(exported(written, x), list(model(z, x)), rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(written, z)
    with pytest.raises(samewise.CompileError, match="resolve_conj"):
        Exported(tmp_path, lambda z: z.conj(), (gains,))
