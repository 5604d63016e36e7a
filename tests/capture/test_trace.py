"""What a trace records."""

import pytest
import torch

import autopar
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.listing import listing
from tests.passes.programs import from_zoo, traced
from tests.support.zoo import ZOO


def test_only_batch_and_sequence_are_symbolic():
    program = from_zoo("nanogpt")
    assert {str(symbol): hint for symbol, hint in program.hints.items()} == {"batch": 3, "seq": 7}
    for index, node in program.placeholders("parameter").items():
        assert facts(node).value.shape == program.parameters[index].shape


def test_tied_weight_is_one_parameter_with_one_gradient():
    program = from_zoo("nanogpt")
    assert "head.weight" not in [each.name for each in program.parameters]
    assert sorted(map(ops.literal, program.calls(ops.gradient))) == list(range(len(program.parameters)))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_products_know_their_module_and_line(phase):
    products = [facts(node) for node in from_zoo("mlp").phase(phase) if ops.name_of(node) in ("mm", "addmm")]
    assert {each.module for each in products} == {"first", "second", "head"}
    assert all("zoo.py:" in each.source for each in products)


def test_buffer_updates_become_write_backs_and_tracing_changes_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    program = traced(model, input=torch.ones(3, 4))
    assert len(program.calls(ops.write_back)) == len(list(model.buffers()))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_two_traces_give_the_same_listing():
    assert listing(traced(ZOO["mlp"].model(seed=1), **ZOO["mlp"].batch(seed=1))) == listing(from_zoo("mlp"))


def test_one_trace_serves_other_sizes():
    model = autopar.compile(ZOO["mlp"].model())
    model(**ZOO["mlp"].batch(size=3, length=7))
    first = model.graphs["forward"]
    assert model(**ZOO["mlp"].batch(size=5, length=5)).shape == (5, 5, 4)
    assert model.graphs["forward"] is first
