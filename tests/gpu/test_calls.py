"""What surrounds the kernels: errors, writes, fallbacks, files, autocast, streams and recordings."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from sameness import assert_same_as_eager, within
from samewise.errors import DeviceFailure
from samewise.gpu.kernels import libraries
from samewise.model.following import weights
from samewise.runtime.launches import Launches


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)).eval()


BAD_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


@pytest.mark.parametrize("model", BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_raises_as_on_the_cpu_and_the_context_lives(gpu, model):
    x, good, bad = torch.randn(4, 4), torch.tensor([3, 0]), torch.tensor([1, 400])
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        model(x, bad)
    with pytest.raises(on_cpu.type):
        gpu.compile(model, *gpu.put((x, bad)))
    compiled = gpu.compile(model, *gpu.put((x, good)))
    for _ in range(5):
        with pytest.raises(on_cpu.type):
            compiled(*gpu.put((x, bad)))
        torch.testing.assert_close(compiled(*gpu.put((x, good))).cpu(), model(x, good))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, index):
        self.total += x.sum(0)
        x[:, 1:] *= 2
        return x[0], self.total[index]


def test_writes_reach_arguments_and_buffers_unless_the_call_raises(gpu):
    indices = [torch.tensor([k]) for k in (0, 1, 7, 2, 2, 2, 7, 1)]
    gpu.assert_same(Counter(), *[(torch.randn(4, 3), k) for k in indices], (torch.randn(3, 5).t(), indices[0]))


def test_an_operator_with_no_parallel_form_falls_back_alone(gpu):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent = nn.GRU(4, 400)

        def forward(self, x):
            return self.recurrent(x.relu())[0].sigmoid()

    with pytest.warns(samewise.FallbackWarning, match="no parallel form"):
        compiled = gpu.assert_same(Model().eval(), (torch.randn(3, 2, 4),), (torch.randn(5, 1, 4),), fallback=True)
    assert [each.what for each in compiled.fallbacks] == ["aten.gru.input"]


def test_a_random_operator_draws_eagers_numbers(gpu):
    x = gpu.put(torch.ones(9))
    torch.manual_seed(1)
    expected = [torch.rand_like(x) * 2 for _ in range(2)]
    torch.manual_seed(1)
    with pytest.warns(samewise.FallbackWarning):
        compiled = gpu.compile(lambda x: torch.rand_like(x) * 2, x, fallback=True)
    torch.testing.assert_close([compiled(x), compiled(x)], expected)


def test_deterministic_algorithms_keep_floats_from_atomic_sums(gpu):
    inputs = gpu.put((torch.zeros(3), torch.tensor([0, 0, 2]), torch.ones(3)))
    compiled = gpu.compile(lambda x, i, y: x.index_add(0, i, y), *inputs, fallback=True)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(samewise.FallbackWarning, match="deterministic"):
            assert compiled(*inputs).tolist() == [2, 0, 1]
    finally:
        torch.use_deterministic_algorithms(False)


def _wrong_product(operands, widens):
    return operands[0] @ operands[1] + 1


def _failing_launch(*_):
    raise DeviceFailure("the GPU's driver reports CUDA_ERROR_LAUNCH_FAILED")


@pytest.mark.parametrize("is_loaded", [False, True], ids=["live", "loaded"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ((libraries, "_gemm", _wrong_product), "result 0 differs from PyTorch's"),
        ((Launches, "enqueue", _failing_launch), "LAUNCH_FAILED"),
    ],
    ids=["difference", "driver"],
)
def test_a_fault_on_the_device_falls_back_and_says_why(gpu, monkeypatch, tmp_path, fault, reason, is_loaded):
    class Model(Counter):
        def forward(self, x):
            self.total += 1
            return x.mul_(2) @ x.t() * self.total[0]

    model, x = gpu.put(Model()), gpu.put(torch.randn(3, 3))
    twin = copy.deepcopy(model)
    gpu.compile(model, x).save(tmp_path / "model")
    monkeypatch.setattr(*fault)
    compiled = (
        samewise.load(tmp_path / "model", target=gpu.target) if is_loaded else gpu.compile(model, x, fallback=True)
    )
    with pytest.warns(samewise.FallbackWarning, match=reason):
        for _ in range(3):
            ours, theirs = x.clone(), x.clone()
            torch.testing.assert_close((compiled(ours), ours), (twin(theirs), theirs))
    assert [each.what for each in compiled.fallbacks] == ["the whole model"]


def test_a_saved_model_belongs_to_no_device(gpu, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x):
            return self.layers(x) + torch.arange(4, device=x.device) + x.new_tensor([x.shape[0]])

    model, x = Model(), torch.randn(5, 8)
    with torch.no_grad():
        expected = model(x)
    gpu.compile(gpu.put(model), gpu.put(x[:2])).save(tmp_path / "model")
    torch.testing.assert_close(samewise.load(tmp_path / "model")(x), expected)
    loaded = samewise.load(tmp_path / "model", target=gpu.target)
    for _ in range(5):
        torch.testing.assert_close(loaded(gpu.put(x)), gpu.put(expected))
        torch.testing.assert_close(loaded(x), expected)
        np.testing.assert_allclose(loaded(x.numpy()), expected.numpy(), atol=1e-5)
    assert not loaded.fallbacks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_eagers_dtypes(gpu, dtype):
    model, x = gpu.put(nn.Sequential(network(), nn.Softmax(1))), gpu.put(torch.randn(3, 8))
    with torch.autocast(gpu.device, dtype):
        compiled = gpu.assert_same(model, *[(torch.randn(n, 8),) for n in (3, 9, 9, 9, 9, 9)], mismatch=within(2e-2))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))


def test_the_backend_of_torch_compile(gpu):
    model = gpu.put(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval())
    torch.compiler.reset()
    compiled = torch.compile(model, backend="samewise", options={"fallback": False, "target": gpu.target})
    with torch.no_grad():
        for side in (8, 8, 11, 11):
            x = gpu.put(torch.randn(2, 3, side, side))
            torch.testing.assert_close(compiled(x), model(x))
            model[1].running_mean.data += 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writes_that_pytorch_does_not_count_are_followed(gpu, monkeypatch, dtype):
    monkeypatch.setattr(weights, "_is_in_host_memory", lambda _: False)
    model = gpu.put(nn.Sequential(nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.PReLU()).to(dtype).eval())
    x = gpu.put(torch.randn(2, 3, 5, 5).to(dtype))
    compiled = gpu.compile(model, x)
    changes = [model[0].weight.data.neg_, model[2].weight.data.zero_, model[1].running_mean.data.normal_]
    with torch.no_grad():
        for change in (*changes, lambda: model.train()(x + 9) is model.eval()):
            before = compiled(x)
            change()
            assert not torch.equal(model(x), before)
            torch.testing.assert_close(compiled(x), model(x), rtol=2e-2, atol=2e-2)
    assert compiled.variants == 1


def test_profile_and_explain_name_the_library_calls(gpu):
    x = gpu.put(torch.randn(3, 8))
    compiled = gpu.compile(gpu.put(network()), x)
    kinds = [each.kind for each in compiled.profile(x).kernels]
    assert kinds == ["cublas", "loops", "cublas", "loops", "cublas"]
    assert compiled.explain().variants[0].kernels == 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_target_cuda_without_a_gpu_is_refused():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        samewise.compile(torch.neg, (torch.ones(1),), target="cuda")


def test_tensors_on_both_devices(hardware):
    def model(x, scale):
        positions = torch.arange(x.shape[1])
        moved = (x.cpu() + positions).cuda() * scale
        x[:, [0]] = torch.tensor([x.shape[0]], device=x.device, dtype=x.dtype)
        return moved[:, positions], moved.sum().cpu(), positions, scale.add_(1)

    calls = [(torch.randn(n, 5, device="cuda"), torch.tensor(2.0)) for n in (2, 3, 3, 3, 3, 3)]
    assert_same_as_eager(model, *calls, variants=1)


def test_a_model_loaded_for_the_cpu_names_an_argument_on_the_gpu(hardware, tmp_path):
    samewise.compile(torch.neg, (torch.ones(1),)).save(tmp_path / "model")
    with pytest.raises(samewise.CompileError, match='target="cuda"'):
        samewise.load(tmp_path / "model")(torch.ones(1, device="cuda"))


def test_a_size_that_recurs_is_one_launch_and_its_results_are_the_callers(hardware, monkeypatch):
    model, inputs = network().cuda(), torch.randn(9, 3, 8, device="cuda")
    compiled = hardware.compile(model, inputs[0])
    results = [compiled(x) for x in inputs[:4]]
    monkeypatch.delattr(Launches, "enqueue")
    results += [compiled(x) for x in inputs[4:]]
    with torch.no_grad():
        torch.testing.assert_close(torch.stack(results), model(inputs))


def test_a_recording_follows_the_setting_of_tf32(hardware, monkeypatch):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.Tanh()))).cuda()
    x = torch.randn(256, 512, device="cuda")
    compiled, errors = hardware.compile(model, x), {}
    exact = copy.deepcopy(model).double()(x.double())
    for precision in ("ieee", "tf32", "ieee") * 2:
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = [float((compiled(x) - exact).abs().max()) for _ in range(4)]
    assert max(errors["ieee"]) < 1e-5 < min(errors["tf32"])


def test_threads_call_at_once_on_their_own_streams(hardware):
    model = network().cuda()
    compiled = hardware.compile(model, torch.randn(3, 8, device="cuda"))

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None), torch.no_grad():
            for _ in range(30):
                # The input is still being made when the call comes.
                x = (torch.randn(2000, 2000, device="cuda") @ torch.randn(2000, 8, device="cuda"))[
                    : 2 + number // 2
                ] / 40
                torch.testing.assert_close(compiled(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_call_joins_the_users_own_cuda_graph(hardware):
    model, x, graph = network().cuda(), torch.randn(3, 8, device="cuda"), torch.cuda.CUDAGraph()
    compiled = hardware.compile(model, x)
    for _ in range(5):
        compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    with torch.no_grad():
        torch.testing.assert_close(result, model(x))
