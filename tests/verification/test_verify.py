"""`verify` starts and ends its own ranks, from whatever process calls it."""

import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.verification.launch import run_on_ranks

SCRIPT = """
import torch, autopar

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

print(autopar.verify(Net(3, 4), {"zero": 3}, torch.randn(2, 3), world_size=2))
"""


def leftovers():
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    return [each for each in commands if any("verify-leftovers" in word for word in each[3:5])]


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    folder = tmp_path / "verify-leftovers"
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    yield
    time.sleep(0.1 * bool(leftovers()))
    assert not leftovers()
    assert not list(folder.glob("autopar-*"))


@pytest.mark.wide
def test_a_local_model_and_pass_are_verified_and_the_model_is_untouched():
    class Net(nn.Sequential):
        pass

    def swap(module, facts):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sigmoid.default

    model = Net(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    passes = [autopar.Pass("swap", "capture", swap)]
    report = autopar.verify(model, {"zero": 3}, torch.randn(5, 3), world_size=2, passes=passes)
    assert not report.ok
    assert "pass swap, in forward.\n  module  2\n" in str(report)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


def test_bad_input_is_refused_before_any_rank_starts():
    model, batch = nn.Linear(3, 4), torch.randn(2, 3)
    for strategy, inputs, world_size, words in (
        ({"tp": 3}, batch, 2, "tp=3"),
        ("auto", None, 2, "example_inputs"),
        ("auto", batch, 0, "world_size=0"),
    ):
        with pytest.raises(autopar.AutoparError, match=words):
            autopar.verify(model, strategy, inputs, world_size=world_size)
    model.lock = threading.Lock()
    with pytest.raises(autopar.AutoparError, match="cannot be copied"):
        autopar.verify(model, "auto", batch, world_size=2)


@pytest.mark.wide
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=250)
    assert "OK: every pass" in done.stdout, done.stderr


@pytest.mark.wide
def test_one_rank_failing_ends_the_others():
    with pytest.raises(autopar.AutoparError, match="Rank 1 failed: ZeroDivisionError"):
        run_on_ranks(lambda: 1 / 0 if dist.get_rank() else time.sleep(600), (), 2, 200)


def test_ranks_are_ended_at_the_deadline():
    with pytest.raises(autopar.AutoparError, match="did not finish within"):
        run_on_ranks(time.sleep, (600,), 2, 0.3)
