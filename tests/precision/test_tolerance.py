"""A tolerance is held, and all else stays as in eager."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import samewise
from lowering_all import like, relative_error, target_with


def network(width=128):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).eval()


def rows(count=16, width=128):
    return [(torch.randn(48, width),) for _ in range(count)]


def formats(fast):
    """Which int8 a layer takes depends on the CPU."""
    return [layer.format.removeprefix("full ") for layer in fast.precision.layers]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_a_larger_tolerance_takes_coarser_formats_and_each_is_held():
    model, samples, x = network(), rows(), torch.randn(300, 128)
    errors = []
    for tolerance in (1e-5, 2e-3, 0.1):
        fast = samewise.compile(model, samples[0], tolerance=tolerance, calibration=iter(samples), fallback=False)
        errors.append(relative_error(fast(x), model(x)))
        assert errors[-1] <= tolerance
        assert errors[-1] == pytest.approx(fast.precision.error, rel=0.3, abs=1e-6)
        assert (fast.variants, fast.precision.samples) == (1, 16)
    assert errors == sorted(errors)
    assert formats(fast) == ["int8", "int8"]
    assert "on 16 samples" in str(fast.precision) and "2.weight (128 -> 128)" in str(fast.precision)
    again = samewise.compile(model, samples[0], tolerance=0.1, calibration=samples)
    assert again.precision == fast.precision
    assert torch.equal(again(x), fast(x))
    assert torch.equal(fast(torch.cat([x[7:8], x * 1e6]))[0], fast(x)[7])
    assert samewise.compile(model, samples[0]).precision is None


def test_the_layer_that_matters_least_is_lowered_most():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.loud(x) + 0.01 * self.quiet(x)

    fast = samewise.compile(Branches(), rows(1)[0], tolerance=0.003, calibration=[{"x": x} for (x,) in rows()])
    assert formats(fast)[0] != "int8" and formats(fast)[1] == "int8"


def test_offsets_and_outlying_channels_are_taken_out_before_rounding():
    model, gains, offsets = nn.Linear(128, 128), torch.ones(128), torch.zeros(128)
    gains[::16], offsets[::9] = 30, 50
    model.weight.data /= gains
    model.bias.data -= model.weight.data @ offsets
    samples = [(x * gains + offsets,) for (x,) in rows(17)]
    fast = samewise.compile(model, samples[0], tolerance=0.05, calibration=samples[1:])
    assert formats(fast) == ["int8"]
    assert relative_error(fast(*samples[0]), model(*samples[0])) < 0.035


def test_without_samples_the_example_serves_and_the_report_says_so():
    model, (x,) = network(), rows(1)[0]
    fast = samewise.compile(model, x, tolerance=0.03)
    assert fast.precision.is_from_example and "example alone" in str(fast.precision)
    assert fast.precision.error <= 0.01
    blind = samewise.compile(nn.Linear(128, 128), torch.zeros(48, 128), tolerance=0.03)
    assert formats(blind) == ["float32"]


def test_samples_that_take_the_general_program_do_not_pass_for_proof():
    model, (x,) = network(), rows(1)[0]
    samples = [(each, torch.zeros(1, 128)) for (each,) in rows()]
    fast = samewise.compile(lambda x, y: model(x) + y, (x, x), tolerance=0.004, calibration=samples)
    assert relative_error(fast(x, x * 0), model(x)) <= 0.004


def test_errors_and_infinities_are_eagers():
    model, samples = network(), rows(4)
    fast = samewise.compile(model, samples[0], tolerance=0.1, calibration=samples, fallback=False)
    with pytest.raises(RuntimeError):
        fast(torch.randn(2, 5))
    x = torch.randn(4, 128)
    x[1, 3], x[2, 5] = math.nan, math.inf
    assert torch.equal(fast(x).isnan(), model(x).isnan())
    assert fast(x[:0]).shape == (0, 128)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        *(({"tolerance": bad}, ValueError, "positive finite") for bad in (0, -1, math.inf, math.nan)),
        *(({"tolerance": bad}, TypeError, "must be a number") for bad in ("0.1", True)),
        ({"calibration": rows(1)}, ValueError, "serves a tolerance"),
        ({"tolerance": 0.1, "calibration": []}, ValueError, "no samples"),
        ({"tolerance": 0.1, "calibration": 0}, ValueError, "1 or more"),
        ({"tolerance": 0.1, "calibration": torch.ones(3, 128)}, TypeError, "iterable of argument tuples"),
        ({"tolerance": 0.1, "calibration": ["text"]}, TypeError, "sample 0 must be a tuple"),
        ({"tolerance": 0.1, "calibration": [*rows(1), (torch.ones(3),)]}, ValueError, "rejects calibration sample 1"),
        ({"tolerance": 1e-12}, ValueError, "cannot be held"),
    ],
)
def test_bad_settings_get_a_clear_error(settings, error, message):
    with pytest.raises(error, match=message):
        samewise.compile(network().append(nn.GELU()), rows(1)[0], **settings)


def test_the_floats_behind_a_decision_are_bounded_and_its_changes_are_counted():
    model, samples = network(), rows()
    for tolerance, may_change in ((1e-5, False), (0.1, True)):
        fast = samewise.compile(lambda x: model(x).argmax(1), samples[0], tolerance=tolerance, calibration=samples)
        changed = sum(not torch.equal(fast(*each), model(*each).argmax(1)) for each in samples)
        ((operator, line, count),) = fast.precision.decisions
        assert (operator, line.partition(":")[0], count) == ("argmax", "test_tolerance.py", changed)
        assert bool(changed) == may_change == (fast.precision.error > 1e-5)


def test_a_branch_that_rounding_would_tip_neither_raises_nor_falls_back():
    model, samples = network(), rows(4)
    exact = model(*samples[0])

    def checked(x):
        y = model(x)
        if (y[0] - exact[0]).abs().max() < 1e-4 or x[0, 0] != samples[0][0][0, 0]:
            return y
        raise AssertionError

    fast = samewise.compile(checked, samples[1], tolerance=0.5, calibration=samples[1:], fallback=False)
    assert "int8" in formats(fast)
    for _ in range(2):
        assert relative_error(fast(*samples[0]), exact) < 0.5


@pytest.mark.parametrize("in_buffer", [True, False])
def test_state_is_covered_in_the_order_of_the_calls_and_left_as_it_was(in_buffer):
    class Echo(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(128, 128, bias=False)
            nn.init.orthogonal_(self.linear.weight)
            self.register_buffer("state", torch.ones(48, 128)) if in_buffer else setattr(
                self, "state", torch.ones(48, 128)
            )

        def forward(self, x):
            new = self.linear(self.state) + 0.01 * x
            self.state.copy_(new) if in_buffer else setattr(self, "state", new)
            return new

    model, samples = Echo(), rows(24)
    twin = copy.deepcopy(model)
    # One call in int8 is within this, and many are not.
    fast = samewise.compile(model, samples[0], tolerance=0.05, calibration=samples, fallback=False)
    assert torch.equal(model.state, twin.state)
    assert formats(fast) != ["int8"]
    assert all(relative_error(fast(*each), twin(*each)) <= 0.05 for each in samples)
    assert fast.precision.error is not None


def test_a_model_that_draws_is_compared_on_the_same_numbers_and_the_generator_is_left_alone():
    model, samples = nn.Sequential(nn.Linear(128, 128), nn.Dropout()), rows(4)
    before = torch.get_rng_state()
    with pytest.warns(samewise.FallbackWarning):
        fast = samewise.compile(model, samples[0], tolerance=0.1, calibration=samples)
    assert 1e-3 < fast.precision.error < 0.1
    assert torch.equal(torch.get_rng_state(), before)


def test_a_complex_result_is_measured_and_is_no_decision():
    model, samples = network(), rows(4)
    fast = samewise.compile(lambda x: torch.fft.rfft(model(x)), samples[0], tolerance=0.1, calibration=samples)
    assert 1e-3 < fast.precision.error < 0.1 and not fast.precision.decisions


def test_a_changed_model_keeps_full_precision_until_it_is_calibrated_again():
    model, samples = network(), rows()
    fast = samewise.compile(model, samples[0], tolerance=0.1, calibration=samples)
    model[2].weight.normal_()
    assert relative_error(fast(*samples[0]), model(*samples[0])) < 1e-5
    assert fast.precision.error is None and "not calibrated" in str(fast.precision)
    errors = [relative_error(fast(*each), model(*each)) for each in samples]
    assert 1e-3 < errors[-1] <= 0.1 and fast.precision.error
    assert torch.equal(copy.copy(fast)(*samples[0]), fast(*samples[0]))


def test_an_accelerated_module_calibrates_at_its_first_calls():
    samples = rows()
    for calibration, first_lowered in ((iter(samples), 0), (4, 4), (None, 1)):
        model = network()
        plain = copy.deepcopy(model)
        samewise.accelerate(model, tolerance=0.1, calibration=calibration)
        errors = [relative_error(model(*each), plain(*each)) for each in rows(6)]
        assert [1e-5 < error <= 0.1 for error in errors] == [k >= first_lowered for k in range(6)]
        assert relative_error(model[0](*samples[0]), plain[0](*samples[0])) < 1e-5
        assert model.forward.precision.error < 0.1
    torch.save(samewise.accelerate(plain, tolerance=0.1, calibration=iter(samples)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(*samples[0]), plain(*samples[0]))


def test_the_backend_lowers_a_whole_graph_and_warns_of_a_broken_one():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, gate, x):
            return self.inner(x) * gate

    torch.compiler.reset()
    samples, (x,) = rows(), rows(1)[0]
    # Samples of zeros tell nothing, so these show that the samples are used, each tensor in its place.
    for calibration, is_lowered in (([(x * 0, each) for (each,) in samples], True), ([(x, x * 0)] * 4, False)):
        model = Gated()
        model.inner = model.inner[:1]
        fast = torch.compile(model, backend="samewise", options={"tolerance": 0.1, "calibration": calibration})
        assert (1e-5 < relative_error(fast(x, x), model(x, x)) <= 0.1) == is_lowered
        torch.compiler.reset()
    model = network()
    fast = torch.compile(model, backend="samewise", options={"tolerance": 0.1, "calibration": iter(samples)})
    assert 1e-3 < relative_error(fast(x), model(x)) <= 0.1

    def broken(x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y)

    with pytest.warns(UserWarning, match="errors would add up"):
        assert (
            relative_error(torch.compile(broken, backend="samewise", options={"tolerance": 0.1})(x), broken(x)) < 1e-5
        )


def test_models_of_16_bits_and_on_a_gpu_are_checked_too():
    model, samples = network().bfloat16(), [(x.bfloat16(),) for (x,) in rows()]
    fast = samewise.compile(model, samples[0], tolerance=0.1, calibration=samples)
    assert fast(*samples[0]).dtype is torch.bfloat16 and 1e-2 < fast.precision.error < 0.1
    on_gpu = samewise.compile(network(16), torch.randn(2, 16), tolerance=0.1, target="cuda-simulated")
    assert on_gpu.precision.error < 1e-5 and not on_gpu.precision.layers


def test_a_pickle_keeps_the_plan():
    samples = rows()
    fast = samewise.compile(network(), samples[0], tolerance=0.1, calibration=samples)
    loaded = pickle.loads(pickle.dumps(fast))
    assert loaded.precision == fast.precision
    assert torch.equal(loaded(*samples[0]), fast(*samples[0]))


@target_with(**like("avx2"))
def test_attention_and_large_depthwise_kernels_are_rated_lowered_and_saved():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.small = nn.Conv2d(64, 64, 9, 1, 4, groups=64), nn.Conv2d(64, 64, 5, 2, 2, groups=64)
            self.linear = nn.Linear(64, 192)

        def forward(self, x):
            q, k, v = self.linear(self.small(self.wide(x)).flatten(2).mT * 8)[:, None].chunk(3, -1)
            return nn.functional.scaled_dot_product_attention(q, k, v)

    model, (*samples, (x,)) = Mixer(), [(torch.randn(1, 64, 28, 28),) for _ in range(5)]
    for tolerance, wanted in ((0.003, "int16"), (0.3, "int8")):
        fast = samewise.compile(model, samples[0], tolerance=tolerance, calibration=samples, fallback=False)
        chosen = {layer.weight: layer.format for layer in fast.precision.layers}
        assert chosen["wide.weight"] == chosen["attention after linear.weight"] == wanted
        assert chosen["small.weight"] == "float32"
        assert relative_error(fast(x), model(x)) < tolerance
    loaded = pickle.loads(pickle.dumps(fast))
    assert loaded.precision == fast.precision and torch.equal(loaded(x), fast(x))


def test_a_layer_whose_outputs_err_together_is_rated_for_that():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.alike, self.apart = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)
            self.alike.weight.data = self.alike.weight.data[:1].repeat(128, 1)

        def forward(self, x):
            return self.alike(x).sum(1) + 3 * self.apart(x).sum(1)

    fast = samewise.compile(Branches(), rows(1)[0], tolerance=0.016, calibration=rows())
    assert formats(fast)[0] != "int8" and formats(fast)[1] == "int8"
