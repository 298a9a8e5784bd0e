"""What a model stores, in itself or in its arguments, is stored by compiled code too."""

import collections
import copy
import dataclasses
import functools
import itertools
import pickle
import queue
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import samewise
from sameness import assert_same_as_eager


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Holder(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


def chunks(count=12):
    return [(torch.randn(2 + k % 3, 3),) for k in range(count)]


def counts(self, x):
    self.kept += 1
    return x * self.kept


def averages(self, x):
    self.kept = 0.9 * self.kept + 0.1 * x.mean().item()
    return x - self.kept


def concatenates(self, x):
    self.kept = x if self.kept is None else torch.cat([self.kept, x])
    return x @ self.kept.T


def fills_a_dict(self, x):
    self.kept["sum"] = self.kept.get("sum", 0) + x.sum(0)
    return x + self.kept["sum"]


def sets_an_item(self, x):
    self.kept[0], self.kept[1] = self.kept[1], x.sum(0)
    return x + self.kept[0]


def slides(self, x):
    self.kept.append(x.sum(0))
    return x + sum(self.kept)


def makes_then_changes(self, x):
    if self.kept is None:
        self.kept = types.SimpleNamespace(total=torch.zeros(3), calls=0)
    self.kept.total += x.sum(0)
    self.kept.calls += 1
    return self.kept.total / self.kept.calls


def takes_and_gives_back(self, x):
    if hasattr(self, "other"):
        x = x + self.other
        del self.other
    else:
        self.other = x.sum(0)
    return x * 1


def switches(self, x):
    self.first, self.second = getattr(self, "second", self.kept[1]), getattr(self, "first", self.kept[0])
    self.first.add_(1)
    return x + self.kept[0]


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale


def sets_up(self, x):
    self.kept = self.kept or Scaler(len(x))
    return self.kept(x)


STATEFUL = {
    switches: (torch.zeros(3), torch.zeros(3)),
    sets_up: None,
    counts: 0,
    averages: 0.0,
    concatenates: None,
    fills_a_dict: {},
    sets_an_item: [torch.zeros(3), torch.zeros(3)],
    slides: collections.deque(maxlen=2),
    makes_then_changes: None,
    takes_and_gives_back: None,
}


@pytest.mark.parametrize("step", STATEFUL)
def test_state_runs_in_few_variants(step):
    assert assert_same_as_eager(Holder(step, kept=copy.deepcopy(STATEFUL[step])), *chunks()).variants <= 3


def test_state_passes_between_eager_and_compiled_calls():
    model = Holder(concatenates, kept=None)
    twin, fast = copy.deepcopy(model), samewise.compile(model, chunks()[0], fallback=False)
    for call, each in zip(chunks(6), itertools.cycle([fast, model])):
        assert_close(each(*call), twin(*call))


def test_state_stays_in_tensors_when_the_caller_has_arrays():
    model = Holder(concatenates, kept=None)
    twin, fast = copy.deepcopy(model), samewise.compile(model, chunks()[0], fallback=False)
    for (x,) in chunks(3):
        assert_close(fast(x.numpy()), twin(x).numpy())
    assert_close(model.kept, twin.kept)


def test_call_that_raises_stores_nothing():
    def step(self, x):
        self.kept += 1
        return x.view(6)

    model = Holder(step, kept=0)
    fast = samewise.compile(model, (torch.ones(2, 3),), fallback=False)
    fast(torch.ones(2, 3))
    with pytest.raises(RuntimeError):
        fast(torch.ones(3, 3))
    assert model.kept == 1


def test_hook_appends_on_every_call_with_one_variant():
    model, features = nn.Sequential(nn.Linear(3, 2), nn.ReLU()), []
    model[0].register_forward_hook(lambda _, __, result: features.append(result))
    calls = chunks()
    fast = samewise.compile(model, calls[0], fallback=False)
    for call in calls:
        fast(*call)
    assert_close(features, [nn.functional.linear(x, model[0].weight, model[0].bias) for (x,) in calls])
    assert fast.variants == 1


def test_hooks_append_to_the_lists_of_a_dict():
    model, features = nn.Sequential(nn.Linear(3, 2), nn.ReLU()), collections.defaultdict(list)
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda _, __, result, name=name: features[name].append(result))
    calls = chunks()
    fast = samewise.compile(model, calls[0], fallback=False)
    results = [fast(*call) for call in calls]
    assert_close(features["1"], results)
    assert (len(features["0"]), fast.variants) == (len(calls), 1)


def writes_through_a_kept_view(self, x):
    self.row = getattr(self, "row", x[0] * 0).add_(1)
    self.row, y = self.kept[0], x + self.kept[0]
    return y


def counts_in_an_array(self, x):
    self.kept[1] += 1
    return x * int(self.kept[1])


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (writes_through_a_kept_view, torch.zeros(2, 3)),
        (counts_in_an_array, np.zeros(10_000)),
        (counts_in_an_array, bytearray(2)),
    ],
)
def test_state_that_cannot_be_carried_falls_back(step, kept):
    with pytest.warns(samewise.FallbackWarning):
        assert_same_as_eager(Holder(step, kept=kept), *chunks(4), fallback=True)


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
def test_list_that_grows_and_is_read_falls_back():
    assert assert_same_as_eager(Holder(slides, kept=[]), *chunks(), fallback=True).fallbacks


def test_table_for_each_size_is_carried_until_there_are_too_many():
    def step(self, x):
        if len(x) not in self.kept:
            self.kept[len(x)] = torch.arange(len(x))
        return x + self.kept[len(x)]

    assert_same_as_eager(Holder(step, kept={}), *[(torch.ones(n),) for n in (2, 3, 2, 3)], variants=3)
    with pytest.warns(samewise.FallbackWarning, match="new places"):
        assert_same_as_eager(Holder(step, kept={}), *[(torch.ones(n),) for n in range(1, 20)], fallback=True)


def test_container_that_is_stored_and_returned_is_one_object():
    def step(self, x):
        self.kept, self.alias = {"y": x + 1}, self.table
        return self.kept

    model = Holder(step, kept=None, table={"scale": 1.0})
    fast = samewise.compile(model, chunks()[0], fallback=False)
    for call in chunks(3):
        assert fast(*call) is model.kept
        assert model.alias is model.table


@dataclasses.dataclass
class Memory:
    keys: list
    length: int = 0


def test_arguments_get_their_items_and_attributes():
    def model(batch, memory):
        batch["y"] = batch.pop("x") * 2
        memory.keys[0] = torch.cat([memory.keys[0], batch["y"]])
        memory.length += len(batch["y"])
        return batch, memory

    ours, theirs = Memory([torch.zeros(0, 3)]), Memory([torch.zeros(0, 3)])
    fast = samewise.compile(model, ({"x": torch.ones(2, 3)}, ours), fallback=False)
    for (x,) in chunks():
        batch, keys = {"x": x}, ours.keys
        results = fast(batch, ours)
        assert (results[0] is batch, results[1] is ours, ours.keys is keys) == (True, True, True)
        assert_close((batch, vars(ours)), (model({"x": x}, theirs)[0], vars(theirs)))
    assert fast.variants <= 2


def test_changed_argument_that_is_given_twice_runs_in_pytorch():
    def model(a, b):
        a["x"] = a["x"] + 1
        return b["x"] * 1

    fast = samewise.compile(model, ({"x": torch.ones(1)}, {"x": torch.ones(1)}))
    same = {"x": torch.ones(1)}
    with pytest.warns(samewise.FallbackWarning):
        assert fast(same, same).item() == 2


def test_decoder_steps_with_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=31, initializer_range=0.5)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(31, (1, 12))
    fast = samewise.compile(model, (ids[:, :3],), fallback=False)
    cache = fast(ids[:, :3]).past_key_values
    steps = [fast(ids[:, k : k + 1], past_key_values=cache).logits for k in range(3, 12)]
    assert_close(torch.cat(steps, 1), model(ids).logits[:, 3:], atol=1e-4, rtol=1e-4)
    assert fast.variants <= 3


def test_layer_that_the_first_call_makes_falls_back():
    def step(self, x):
        self.kept = self.kept or [nn.Linear(3, 3)]
        return self.kept[0](x)

    model = Holder(step, kept=None)
    with pytest.warns(samewise.FallbackWarning):
        fast = samewise.compile(model, chunks()[0])
    for call in chunks(3):
        assert_close(fast(*call), model(*call))


def test_iterator_is_not_advanced_by_compiling():
    model = Holder(lambda self, x: x * next(self.kept), kept=itertools.count(1))
    with pytest.warns(samewise.FallbackWarning, match="iterator kept"):
        fast = samewise.compile(model, (torch.ones(1),))
    assert [fast(torch.ones(1)).item() for _ in range(2)] == [1, 2]


def test_threads_take_turns_with_state():
    model = Holder(counts, kept=0)
    fast = samewise.compile(model, (torch.ones(1),), fallback=False)
    seen = []
    threads = [
        threading.Thread(target=lambda: seen.extend(fast(torch.ones(1)).item() for _ in range(50))) for _ in "abc"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(1, 151))


def test_explanation_names_what_is_stored():
    fast = samewise.compile(Holder(concatenates, kept=torch.ones(1, 3)), chunks()[0])
    assert [each.name for each in fast.explain().variants[0].outputs] == ["result", "kept"]


def test_state_cannot_be_saved_but_a_last_activation_is_left_out():
    def remembers(self, x):
        self.kept = x * 2
        return x + 1

    for step in (counts, averages, concatenates):
        with pytest.raises(samewise.CompileError, match="kept carries over"):
            pickle.dumps(assert_same_as_eager(Holder(step, kept=STATEFUL[step]), *chunks(2)))
    loaded = pickle.loads(pickle.dumps(assert_same_as_eager(Holder(remembers, kept=None), *chunks(2))))
    assert (loaded(np.ones((5, 3), np.float32)).sum(), loaded.variants) == (30, 1)


def test_path_that_reads_what_another_left_is_not_saved(tmp_path):
    def step(self, x):
        if len(x) > 1:
            self.kept = x.sum(0)
            return x * 2
        return x + self.kept

    fast = assert_same_as_eager(Holder(step, kept=torch.zeros(3)), *chunks(2))
    assert fast.save(tmp_path / "step.samewise")
    with pytest.raises(samewise.CompileError, match="not saved"):
        samewise.load(tmp_path / "step.samewise")(torch.ones(1, 3))


def test_random_numbers_in_a_cache_stay_what_they_were():
    noise, by_size = functools.cache(lambda: torch.randn(3)), functools.cache(torch.randn)
    fast = samewise.compile(lambda x: x + noise(), (torch.zeros(3),), fallback=False)
    assert_close(fast(torch.zeros(3)), noise())
    with pytest.warns(samewise.FallbackWarning, match="keeps random numbers"):
        fast = samewise.compile(lambda x: x + by_size(len(x)), (torch.zeros(3),))
    assert_close(fast(torch.zeros(3)), by_size(3))


def test_cache_of_a_library_keeps_nothing_of_a_trace():
    library = {"torch": torch, "tables": {}}
    source = "def ramp(n):\n    return tables.setdefault(n, torch.arange(n))"
    exec(compile(source, "/site-packages/ramps.py", "exec"), library)
    ramp = library["ramp"]
    samewise.compile(lambda x: x + ramp(len(x)), (torch.ones(3),))
    assert all(type(n) is int and not table.is_inference() for n, table in library["tables"].items())


def test_work_for_a_waiting_thread_falls_back():
    tasks, answers = queue.SimpleQueue(), queue.SimpleQueue()
    worker = threading.Thread(target=lambda: [answers.put(x.max()) for x in iter(tasks.get, None)])
    worker.start()

    def model(x):
        tasks.put(x)
        return x / answers.get()

    def takes_a_number(x):
        tasks.put(x)
        return x / answers.get().item()

    try:
        for each in (model, takes_a_number):
            with pytest.warns(samewise.FallbackWarning):
                assert_same_as_eager(each, (torch.rand(3),), (torch.rand(3),), fallback=True, reference=each)
    finally:
        tasks.put(None)
        worker.join()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_draws_of_another_thread_are_neither_undone_nor_blamed(draw):
    asked, answered, drawn = threading.Semaphore(0), threading.Semaphore(0), []

    def serve():
        while asked.acquire() and drawn[-1:] != [None]:
            drawn.append(draw())
            answered.release()

    def model(x):
        asked.release()
        answered.acquire()
        return x + 1

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        samewise.compile(model, (torch.ones(2),), fallback=False)
    finally:
        drawn.append(None)
        asked.release()
        thread.join()
    assert len({*drawn, draw()}) == len(drawn) + 1 > 3


def test_argument_that_requires_gradients_gets_them():
    model, x = nn.Linear(3, 1), torch.ones(3, requires_grad=True)
    with torch.enable_grad():
        fast = samewise.compile(model, (x,))
        assert not fast(x.detach()).requires_grad
        with pytest.warns(samewise.FallbackWarning, match="requires gradients"):
            fast(x).backward()
    assert_close(x.grad, model.weight[0])
    assert (fast(x).requires_grad, fast.variants) == (False, 1)


def test_forward_that_needs_a_graph_of_its_weights_gets_one():
    def step(self, x):
        y = self.kept(x)
        y.retain_grad()
        y.square().sum().backward()
        return y.grad

    model = Holder(step, kept=nn.Linear(3, 2))
    with torch.enable_grad():
        with pytest.warns(samewise.FallbackWarning, match="computes gradients"):
            fast = samewise.compile(model, (torch.ones(3),))
        assert model.kept.weight.grad is None
        assert_close(fast(torch.ones(3)), model(torch.ones(3)))
