"""`compile` gives all ranks one model, or all of them an error. No rank is left to wait for the timeout."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.compiler import build as compiler
from autopar.compiler import engine
from autopar.module import entry
from autopar.runtime.state.weights import Weights
from tests.support.marks import sweep

LONG_TIMEOUT = 3600
"""Far beyond the deadline of the test."""


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def assert_all_hear(culprit, error, message, model=None, **arguments):
    """Afterwards the ranks must still be in step."""
    arguments = {"strategy": {"zero": 2}, "timeout": LONG_TIMEOUT} | arguments
    with pytest.raises(error if dist.get_rank() == culprit else autopar.AutoparError, match=message) as raised:
        autopar.compile(small() if model is None else model, **arguments)
    assert "has exited" not in str(raised.value)
    dist.barrier()


def give_one_rank_a_bad_argument():
    for culprit, (name, value, message) in enumerate(
        [
            ("timeout", -1, "timeout=-1"),
            ("device", "tpu", "device='tpu'"),
            ("mesh", "all", "mesh must be"),
            ("strategy", {"zero": 7}, "zero"),
            ("model", "net", "nn.Module"),
            ("cluster", "8xabacus", "abacus"),
            ("passes", 3, "passes"),
            ("weights", "here", "disagree about weights"),
            ("example_inputs", torch.ones(2, 4), "out of step"),
        ]
    ):
        culprit %= dist.get_world_size()
        assert_all_hear(culprit, autopar.AutoparError, message, **({name: value} if dist.get_rank() == culprit else {}))
    # Timeouts may differ, though the groups depend on them.
    assert autopar.compile(small(), {"zero": 2}, timeout=LONG_TIMEOUT + dist.get_rank()).dp_size == 3


def test_bad_argument_on_one_rank_stops_all(ranks):
    ranks.run(3, give_one_rank_a_bad_argument)


STEPS = {
    "describing": (compiler, "tensor_attributes", ValueError),
    "reading the hardware": (compiler, "this_host", OSError),
    "finding values": (compiler, "Source", KeyboardInterrupt),
    "widening": (compiler, "fp32_masters", torch.OutOfMemoryError),
    "tracing": (compiler, "_trace_example", SystemExit),
    "fitting": (compiler, "Agreement", AssertionError),
    "placing": (compiler, "_placement", autopar.errors.StrategyError),
    "reserving": (compiler, "reserved_stores", MemoryError),
    "taking over": (Weights, "_place", torch.OutOfMemoryError),
    "emitting": (engine, "Executable", KeyError),
    "wrapping": (entry, "_device_mesh", TypeError),
}


def fail_at(steps, strategy, building):
    for number, step in enumerate(steps):
        (owner, name, error), culprit = STEPS[step], (number + 1) % 2
        planted = mock.patch.object(owner, name, side_effect=error("planted"))
        with planted if dist.get_rank() == culprit else nullcontext():
            with building():
                model = small()
            assert_all_hear(culprit, error, "planted", model, strategy=strategy, example_inputs=torch.ones(2, 4))


@pytest.mark.parametrize(
    ("strategy", "building"),
    sweep(
        [
            (quick := {"zero": 1, "precision": "bf16", "bucket_mb": 1}, nullcontext),
            ({"zero": 3, "offload": "cpu", "memory_budget": "1GiB"}, autopar.deferred),
        ],
        [(quick, nullcontext)],
    ),
)
def test_any_exception_at_any_step_on_one_rank_stops_all(ranks, strategy, building):
    ranks.run(2, fail_at, list(STEPS), strategy, building, deadline=280)


def refuse_late():
    model = small().bfloat16()
    with (
        mock.patch.object(compiler, "reserved_stores", side_effect=OSError("full"))
        if dist.get_rank()
        else nullcontext()
    ):
        assert_all_hear(1, OSError, "full", model, strategy={"zero": 2, "precision": "bf16"})
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def test_ranks_that_only_hear_of_a_refusal_keep_their_model_as_it_was(ranks):
    ranks.run(2, refuse_late)


@dataclass
class Tables:
    scale: torch.Tensor


class Holder(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.linear, self.projection = nn.Linear(4, 4), torch.randn(4, 4).T
        self.linear.shift = torch.randn(1).expand(4)
        self.nested = {"masks": [(torch.rand(4) > 0.5,)], 7: Tables(torch.randn(()))}
        self.unregistered = [nn.Linear(4, 4).requires_grad_(False)]
        with torch.inference_mode():
            self.cached = torch.randn(2)
        self.trainer = SimpleNamespace(model=self, batch=torch.randn(2))

    def forward(self, x):
        x = self.unregistered[0](self.linear(x) @ self.projection + self.linear.shift)
        return (x * self.nested[7].scale + self.nested["masks"][0][0]).sum()


def train_with_attributes():
    module, reference, x = Holder(dist.get_rank()), Holder(0), torch.ones(3, 4)
    own_batch, projection = module.trainer.batch.clone(), module.projection
    model = autopar.compile(module, {"zero": 2})
    for each in (model, reference):
        each(x).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(model(x), reference(x))
    assert model.projection is projection and torch.equal(model.cached, reference.cached)
    assert torch.equal(module.trainer.batch, own_batch)
    other = small()
    other.table = [torch.ones(1 + dist.get_rank())]
    with pytest.raises(autopar.AutoparError, match=r"tensor table\[0\]: \[1\] .* but \[2\]"):
        autopar.compile(other)


def test_tensor_attributes_get_rank_zeros_values(ranks):
    ranks.run(2, train_with_attributes)
