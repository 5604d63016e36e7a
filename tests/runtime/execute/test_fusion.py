"""A fused region skips torch.compile's guards only for inputs laid out like ones that have passed them."""

import pytest
import sympy
import torch
from torch import fx

from autopar.ir.facts import TensorType
from autopar.runtime.execute import fusion


def region(unused, left, right):
    total = left + right
    return total.reshape(left.shape[0] * 4) * left.shape[0], total, total


@pytest.fixture
def fused(monkeypatch):
    """The region, and the calls of it that went through the guards."""
    monkeypatch.setattr(fusion, "compile_with_inductor", lambda module, examples, options: module.forward)
    types = (TensorType((sympy.Symbol("rows"), 4), torch.float32),) * 3
    made, guarded = fusion.Fused(fx.symbolic_trace(region).graph, types), []
    compiled = made._compiled
    made._compiled = lambda *inputs: guarded.append(None) or compiled(*inputs)
    return made, guarded


def test_each_layout_passes_the_guards_once(fused):
    run, guarded = fused
    torch.manual_seed(0)
    same = torch.randn(3, 4)
    calls = [
        ((same, same, same), 1),
        (torch.randn(3, 3, 4), 1),
        (torch.randn(3, 5, 4), 2),
        (torch.randn(3, 4, 5).mT, 3),
        (torch.randn(3, 5, 4), 3),
        (torch.randn(3, 3, 4), 3),
    ]
    for inputs, expected in calls:
        torch.testing.assert_close(tuple(run(*inputs)), region(*inputs), rtol=0, atol=0)
        assert len(guarded) == expected


def test_another_number_of_threads_passes_the_guards_again(fused):
    run, guarded = fused
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 1):
            torch.set_num_threads(count)
            run(*torch.ones(3, 2, 4))
    finally:
        torch.set_num_threads(threads)
    assert len(guarded) == 2


def test_old_layouts_are_forgotten(fused, monkeypatch):
    run, guarded = fused
    monkeypatch.setattr(fusion, "_REMEMBERED_LAYOUTS", 2)
    for rows in (2, 3, 5, 3, 2):
        run(*torch.ones(3, rows, 4))
    assert len(guarded) == 4
