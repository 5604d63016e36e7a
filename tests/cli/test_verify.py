"""The `autopar` command and the models that it can load."""

import json
import sys

import pytest
from typer.testing import CliRunner

from autopar.cli import app
from autopar.cli.models import load_model
from tests.support.marks import sweep

MODELS = """
import torch
from torch import nn

class Odd(nn.Linear):
    def forward(self, x):
        return super().forward(-x if torch.compiler.is_compiling() else x)

def plain():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))

def odd():
    return Odd(3, 4), torch.randn(2, 3)

def number():
    return 3
"""
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 31}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)


def verify(command):
    return CliRunner().invoke(app, ["verify", *command.split()])


@pytest.mark.wide
def test_agreement_exits_with_0():
    result = verify("models.py:plain --tp 2 --sequence-parallel")
    assert result.exit_code == 0, result.output
    assert "tp=2" in result.stdout


@pytest.mark.wide
def test_a_difference_exits_with_1():
    result = verify("models.py:odd --world-size 1")
    assert result.exit_code == 1, result.output
    assert "models.py:7" in result.stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("absent.py:build", "no file absent.py"),
        ("absent.json", "no file absent.json"),
        ("models.py", "models.py:build"),
        ("models.py:absent", "no function 'absent'"),
        ("models.py:number", "gave a int"),
        ("models.py:plain --zero 7", "zero=7"),
        ("models.py:plain --tp 2 --world-size 3", "tp=2"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(command, words):
    result = verify(command)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert words in line


@pytest.mark.parametrize("model_type", sweep(["llama", "bert", "t5", "vit"], quick=["llama"]))
def test_a_config_gives_a_model_and_inputs_with_a_loss(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "image_size": 32, **SIZES}))
    for reference in ("config.json", str(tmp_path)):
        model, inputs = load_model(reference, 2, 8)
        assert model(**inputs).loss.requires_grad


def test_code_that_comes_with_a_config_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))
    assert verify(str(tmp_path)).exit_code == 2
    assert not (tmp_path / "ran").exists()
