"""Each kind of MODEL, through compile, explain and bench."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import samewise
from samewise.cli import _SUBCOMMANDS, main
from samewise.system import progress


def test_a_function_in_a_file(models, command):
    assert command("compile models.py:linear -o m.samewise")["variants"] == 1
    x = torch.randn(7, 4)
    torch.testing.assert_close(samewise.load("m.samewise")(x), models["linear"]()[0](x))
    assert command("explain m.samewise") == command("explain models.py:linear")
    assert command("explain m.samewise")["variants"][0]["inputs"][0]["shape"] == ["any", "4"]


def test_compile_and_explain_count_the_variants_of_the_file(models, command):
    report = command("compile models.py:branching -o m.samewise")
    assert report["summary"] == "Safe to ship: the file takes every size that the model does: x of shape (any)."
    counts = [len(command(f"explain {model}")["variants"]) for model in ("m.samewise", "models.py:branching")]
    assert [report["variants"], *counts] == [2, 2, 2]


def test_input_describes_a_missing_example(models, command):
    assert "--input" in command("compile models.py:bare -o m.samewise", 1)["error"]
    command("compile models.py:bare --input 2x3:int64 -o m.samewise")
    assert samewise.load("m.samewise")(np.array([[4]])).shape == (1, 1, 2)


def test_a_file_of_torch_export(models, command):
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).view(x.shape[0], -1).to(torch.float64)
            return y[y > 0], torch.arange(sum([x.shape[0], x.shape[1], x.numel()]))

    model, free = Model(4, 3), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (torch.randn(2, 5, 4),), dynamic_shapes=({0: free, 1: free},))
    torch.export.save(program, "m.pt2")
    command("compile m.pt2 -o m.samewise")
    x = torch.randn(9, 3, 4)
    torch.testing.assert_close(samewise.load("m.samewise")(x), model(x), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_file_of_torchscript(models, command):
    model, example = models["linear"]()
    torch.jit.trace(model, example).save("M.TS")
    assert "--input" in command("compile M.TS -o m.pt", 1)["error"]
    command("compile M.TS --input 2x4 -o m.pt")
    assert command("explain m.pt")["variants"][0]["inputs"][0]["name"] == "input"
    x = torch.randn(7, 4)
    torch.testing.assert_close(samewise.load("m.pt")(x), model(x))
    torch.testing.assert_close(samewise.compile(Path("M.TS"), example, fallback=False)(x), model(x))
    assert command("verify M.TS --input 2x4 --budget 0.5")["findings"] == []
    torch.save(model.state_dict(), "weights.pt")
    assert "weights and no code" in command("compile weights.pt --input 2x4 -o m.pt", 1)["error"]


def test_an_exported_program_brings_its_example(models):
    model, example = models["linear"]()
    program = torch.export.export(model, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    fast, x = samewise.compile(program, fallback=False), torch.randn(7, 4)
    torch.testing.assert_close(fast(x), model(x))
    assert fast.variants == 1


def test_timm(models, command):
    pytest.importorskip("timm")
    command("compile timm:test_resnet --untrained --input 1x3x32x32 -o m.samewise")
    assert samewise.load("m.samewise")(np.zeros((2, 3, 40, 33), np.float32)).shape == (2, 1000)


def test_hugging_face(models, command):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained("tiny")
    command("compile hf:tiny -o m.samewise")
    words = {name: torch.randint(2, (3, 7)) for name in ("input_ids", "attention_mask", "token_type_ids")}
    words["attention_mask"][:, 0] = 1
    np.savez("words.npz", **words)
    command("run m.samewise words.npz -o out")
    torch.testing.assert_close(torch.from_numpy(np.load("out/words.npz")["logits"]), model(**words).logits)


def test_hugging_face_checkpoint_in_bfloat16_is_built_in_float32(models, command):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "d_model": 16, "num_layers": 1, "attention_heads": 2, "ffn_dim": 16}
    # Its table of positions is computed, and is not in the checkpoint.
    transformers.XGLMForCausalLM(transformers.XGLMConfig(**sizes)).bfloat16().save_pretrained("tiny")
    command("compile hf:tiny -o m.samewise")
    model = transformers.XGLMForCausalLM.from_pretrained("tiny", dtype=torch.float32)
    words = {"input_ids": torch.randint(30, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
    torch.testing.assert_close(samewise.load("m.samewise")(**words)["logits"], model(**words).logits)


@pytest.mark.parametrize("name", ["BertWithOwnHead", "pipeline"])
def test_hugging_face_class_that_transformers_lacks_is_refused(name, models, command):
    pytest.importorskip("transformers").BertConfig(architectures=[name]).save_pretrained("tiny")
    assert f"was saved from {name}" in command("compile hf:tiny --untrained -o m.samewise", 1)["error"]


@pytest.mark.parametrize("flags", ["", "--untrained"])
def test_hugging_face_never_offers_to_run_a_checkpoints_code(flags, models, command, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    Path("tiny").mkdir()
    # transformers has a configuration of this type, and no model for it.
    config = {"model_type": "encoder-decoder", "auto_map": {"AutoModel": "own.Model"}}
    config["encoder"] = config["decoder"] = {"model_type": "bert"}
    Path("tiny/config.json").write_text(json.dumps(config))
    Path("tiny/own.py").write_text("open('ran', 'w').close()")
    assert "trust_remote_code" in command(f"compile hf:tiny {flags} -o m.samewise", 1)["error"]
    assert not Path("ran").exists()


def test_bench(models, command):
    live = command("bench models.py:scorer --seconds 0 --threads 1")
    assert live["speedup"] == live["eager"]["median_ms"] / live["samewise"]["median_ms"]
    command("compile models.py:scorer -o m.samewise")
    saved = command("bench m.samewise --seconds 0 --input 50x4")
    assert (saved["shapes"], saved["samewise"]["calls"], "eager" in saved) == ([[50, 4], [3]], 5, False)
    assert "takes x, scale" in command("bench m.samewise --input y=1x4", 1)["error"]


def test_bench_resizes_the_inputs_that_must_agree(models, command):
    command("compile models.py:masked -o m.samewise")
    for model in ("m.samewise", "models.py:masked"):
        for given in ("ids=8x5", "mask=8x5", "8x5"):
            assert command(f"bench {model} --seconds 0 --input {given}")["shapes"] == [[8, 5], [8, 5], [3]]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("compile absent.py:build -o m", "No such file"),
        ("compile models.py -o m", "name the function"),
        ("compile models.py:absent -o m", "has no function absent"),
        ("compile models.py:linear -o absent/m", "no folder absent"),
        ("compile models.py:linear -o models.py", "is the model itself"),
        ("compile models.py:linear --input 2x5 -o m", "RuntimeError"),
        ("compile resnet50 -o m", "timm:NAME"),
        ("explain absent.samewise", "No such file"),
        ("explain foreign", "cannot load foreign"),
        ("explain foreign.pt2", "no file of torch.export"),
        ("export-c models.py:linear -o out", "samewise compile"),
    ],
)
def test_errors_say_what_is_wrong(line, says, models, command):
    for name in ("foreign", "foreign.pt2"):
        Path(name).write_text("some other file")
    assert says in command(line, 1)["error"]


@pytest.mark.parametrize("name", _SUBCOMMANDS)
def test_help_has_examples(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"examples:\n  samewise {name} " in capsys.readouterr().out


def test_long_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.001)
    with progress.progress("compiling"):
        for _ in range(1000):
            time.sleep(0.01)
            if (said := capsys.readouterr()).err:
                break
    assert said.err.startswith("compiling (")
    assert not said.out


def test_a_saved_model_needs_no_pytorch(models, command):
    command("compile models.py:linear -o m.samewise")
    np.save("x.npy", np.ones((3, 4), np.float32))
    lines = [
        "run m.samewise x.npy -o out",
        "explain m.samewise",
        "bench m.samewise --seconds 0",
        "export-c m.samewise -o c",
    ]
    script = "import sys; from samewise.cli import main\n"
    script += "print([main(line.split()) for line in sys.argv[1:]], 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *lines], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0] False", done.stderr
