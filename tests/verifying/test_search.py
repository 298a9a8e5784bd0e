"""Whole runs of `verify`. Each starts a child process, so one faulty engine has several faults."""

import ctypes
import json
import subprocess
import sys
import threading
import time

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from cases.founding import SamePadded


def unchanged(model, example):
    return model


def test_trace_freezing_a_padding_is_shrunk_located_and_reproduced(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), SamePadded(3, 3, 2), nn.ReLU()).eval()
    report = samewise.verify(model, (torch.randn(2, 3, 32, 32),), engine="trace", scripts=tmp_path)
    finding = report.findings[0]
    assert not report.ok
    assert (finding.kind, finding.shapes, finding.origin.layer) == ("shape", {"input": (1, 3, 1, 1)}, "1")
    assert "F.pad" in finding.origin.source
    assert finding.origin.source in str(report)
    assert json.loads(json.dumps(report.as_dict()))["findings"][0]["kind"] == "shape"
    # Neither the model's file nor samewise is within its reach.
    alone = "import runpy, sys; sys.modules['samewise'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    run = subprocess.run([sys.executable, "-c", alone, finding.script], capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 1
    assert "'shape' do not match" in run.stderr


def test_samewise_has_no_finding_with_state_keywords_and_numbers(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, ids, *, scale, shift):
            self.calls += 1
            return {"y": self.table(ids) * scale + shift + self.calls, "length": len(ids) // 2}

    model, keywords = Model().eval(), {"scale": 2, "shift": torch.randn(5, 4)}
    report = samewise.verify(model, (torch.arange(5),), example_kwargs=keywords, scripts=tmp_path / "scripts")
    assert report.ok, str(report)
    assert {trial.outcome for trial in report.trials} == {"same", "both raise"}
    assert model.calls == 0
    assert not (tmp_path / "scripts").exists()


def test_kinds_are_told_apart_and_a_fixed_axis_is_a_limit():
    def model(x, ids):
        x.mul_(2)
        return x[ids]

    def engine(model, example):
        def run(x, ids):
            if x.shape[1] != 3:
                raise ValueError("the width is fixed")
            if len(x) == 1:
                raise ValueError("one row")
            result = model(x.clone() if len(x) == 5 else x, ids.clamp(max=len(x) - 1))
            return {0: result.double(), 1: result[0:0], 3: result + 1}.get(len(ids), result)

        run.fixed_axes = [(0, 1)]
        return run

    report = samewise.verify(model, (torch.randn(4, 3), torch.tensor([0, 0])), engine=engine, scripts=None)
    found = {finding.kind.value: finding for finding in report.findings}
    assert found.keys() == {"shape", "dtype", "values", "lost write", "missing error", "other error"}
    assert found["lost write"].origin.source == "x.mul_(2)"
    assert found["missing error"].origin.source == "return x[ids]"
    assert "one row" in found["other error"].message
    assert report.limits == ("engine fixes x.shape[1] at 3, and rejects other sizes",)


def test_a_crash_and_a_hang_are_findings():
    def engine(model, example):
        return lambda x: ctypes.string_at(0) if len(x) == 0 else time.sleep(600) if x.isnan().any() else model(x)

    report = samewise.verify(torch.neg, (torch.ones(1),), engine=engine, timeout=3, scripts=None)
    assert [finding.kind for finding in report.findings] == ["crash", "crash"]
    assert "SIGSEGV" in str(report)
    assert "hangs" in str(report)


def test_a_failed_conversion_names_the_call_that_cannot_be_converted():
    def model(x):
        x = F.relu(x)
        x = torch.cumsum(x, 0)
        return x + 1

    def engine(model, example):
        traced = torch.jit.trace(model, example)
        if "cumsum" in str(traced.graph):
            raise NotImplementedError("no cumsum")
        return traced

    (finding,) = samewise.verify(model, (torch.randn(3),), engine=engine, scripts=None).findings
    assert (finding.kind, finding.origin.source) == ("conversion failed", "x = torch.cumsum(x, 0)")


def test_script_reads_the_source_of_the_users_own_class():
    class Model(nn.Module):
        def forward(self, x):
            return x + x.shape[0] // 2

    report = samewise.verify(Model(), (torch.randn(3),), engine="script", scripts=None)
    assert report.ok, str(report)


def test_a_spent_budget_is_said():
    report = samewise.verify(torch.neg, (torch.randn(3),), engine=unchanged, budget=0)
    assert len(report.trials) == 1
    assert "ran out after 1 of" in report.notes[0]


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (torch.neg, {"engine": "tensorrt"}, ValueError, "choose from samewise"),
        (nn.ReLU(), {"sizes": {"y.shape[0]": 3}}, ValueError, r"choose from input.shape\[0\]"),
        (nn.ReLU(), {"sizes": {"input.shape[0]": (4, 9)}}, ValueError, "3 in the example"),
        (nn.ReLU(), {"sizes": {"input.shape[0]": "any"}}, TypeError, "whole number"),
        (nn.ReLU(), {"budget": -1}, ValueError, "seconds"),
        (nn.Dropout(), {}, ValueError, "random numbers"),
        (nn.Linear(5, 5), {}, RuntimeError, "cannot be multiplied"),
        (lambda x, lock=threading.Lock(): x, {}, TypeError, "cannot be copied"),  # noqa: B008
    ],
)
def test_what_cannot_run_raises(model, options, error, words):
    with pytest.raises(error, match=words):
        samewise.verify(model, (torch.randn(3),), **options)


def test_a_missing_engine_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "samewise\[openvino\]"'):
        samewise.verify(torch.neg, (torch.randn(3),), engine="openvino")


def test_an_engine_may_return_bfloat16_as_an_array(tmp_path):

    def engine(model, example):
        return lambda x: (model(x) + (len(x) == 1)).float().numpy().astype(ml_dtypes.bfloat16)

    (finding,) = samewise.verify(torch.neg, (torch.randn(3).bfloat16(),), engine=engine, scripts=tmp_path).findings
    assert (finding.kind, *finding.shapes.values()) == ("values", (1,))
    assert "not close" in subprocess.run([sys.executable, finding.script], capture_output=True, text=True).stderr
