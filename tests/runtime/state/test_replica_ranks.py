"""Ranks that work on one batch together cannot drift apart unseen."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.runtime.comm.batch_check import checksums
from autopar.runtime.state.gradients import OpenBucket
from tests.support.marks import sweep
from tests.support.reference import assert_close, sgd, whole


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4), nn.LayerNorm(4)).double()


def rows(seed=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def late_difference(strategy):
    model = autopar.compile(mlp(), strategy, example_inputs=rows())
    with torch.no_grad():
        for _ in range(10):
            model(rows())
        with pytest.raises(autopar.AutoparError, match=r"different batches.*dp_rank"):
            model(rows() + dist.get_rank())


@pytest.mark.parametrize("strategy", [{"tp": 2}, {"pp": 2}], ids=str)
def test_different_batches_are_refused_on_any_call(ranks, strategy):
    ranks.run(2, late_difference, strategy)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64])
def test_a_checksum_sees_one_element_and_the_order_but_not_the_strides(dtype):
    tensor = (torch.arange(600_000).view(1000, 600) % 7 - 3).to(dtype)
    changed = tensor.clone()
    changed[-1, 0] = not changed[-1, 0]
    same, *others = checksums([tensor.t().contiguous().t(), changed, tensor.flip(0), tensor[:0], tensor[0, 0]])
    assert [same] == checksums([tensor])
    assert same not in others


def losses_by_rank(strategy):
    reference = mlp()
    model = autopar.compile(copy.deepcopy(reference), strategy, example_inputs=rows())
    sides = [(model, sgd(model.parameters()), [dist.get_rank()])]
    sides.append((reference, sgd(reference.parameters()), range(dist.get_world_size())))
    for step in range(3):
        for module, optimizer, played in sides:
            for rank in played:
                error = module(rows(step + rank // 2)) - rows(100 + rank)
                penalty = (module[3].bias - rank).square().sum()
                ((error.square().mean() + penalty) / len(played)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close({name: whole(each) for name, each in model.state_dict().items()}, reference.state_dict())


LAYOUTS = [(2, {"tp": 2}), (4, {"tp": 2, "zero": 3, "partition": "even"}), (4, {"tp": 2, "zero": 1})]


@pytest.mark.parametrize(("size", "strategy"), sweep(LAYOUTS, LAYOUTS[:1]), ids=str)
def test_losses_that_differ_outside_the_model_train_as_their_mean(ranks, size, strategy):
    ranks.run(size, losses_by_rank, strategy)


def noisy_kernels(strategy, defers):
    """As a GPU's atomic additions do, give each rank other last bits."""
    model = autopar.compile(mlp(), strategy, example_inputs=rows())
    optimizer, write = sgd(model.parameters()), OpenBucket.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenBucket, "write", lambda self, i, value: write(self, i, value + 1e-9 * dist.get_rank()))
        for step in range(2):
            with model.no_sync() if defers else torch.enable_grad():
                model(rows(step + model.dp_rank)).square().sum().backward()
            optimizer.step()
    return [whole(each).tolist() for each in (model[2].bias, *model[3].parameters())]


NOISY = [(2, {"tp": 2, "bucket_mb": 1}, False), *((4, each | {"bucket_mb": 1}, True) for _, each in LAYOUTS)]


@pytest.mark.parametrize(("size", "strategy", "defers"), sweep(NOISY, NOISY[2:3]), ids=str)
def test_replicated_weights_stay_bit_identical_when_kernels_are_not(ranks, size, strategy, defers):
    first, *others = ranks.run(size, noisy_kernels, strategy, defers)
    assert all(each == first for each in others)


class Branches(nn.Module):
    """Equal shapes in all branches, so that a collective of one would pair with that of another unnoticed."""

    def __init__(self, order):
        super().__init__()
        self.order, self.trunk = order, nn.Linear(4, 4).double()
        self.branches = nn.ModuleDict({name: mlp() for name in "abc"})

    def forward(self, x):
        hidden = self.trunk(x)
        parts = {name: self.branches[name](hidden) * torch.tensor(ord(name) / 90) for name in self.order}
        return (parts["a"] + 2 * parts["b"]).tanh().mul(sum(parts.values())).square().mean()


def branches_by_rank(strategy):
    reference = Branches("cab" if dist.get_rank() else "abc")
    model = autopar.compile(copy.deepcopy(reference), strategy, example_inputs=rows())
    expected = reference(rows())
    expected.backward()
    assert_close(model.train_step(rows()), expected.detach())
    assert_close([whole(each.grad) for each in model.parameters()], [each.grad for each in reference.parameters()])


@pytest.mark.parametrize("strategy", [{"tp": 2}, {"pp": 2}], ids=str)
def test_ranks_may_run_independent_branches_in_either_order(ranks, strategy):
    ranks.run(2, branches_by_rank, strategy)


class ReadsItsRank(nn.Sequential):
    def forward(self, x):
        return super().forward(x * (1 + dist.get_rank()))


def different_code():
    model = autopar.compile(ReadsItsRank(*mlp()), {"tp": 2}, example_inputs=rows())
    with pytest.raises(autopar.AutoparError, match="different code"):
        model(rows())


def test_ranks_that_compute_different_things_are_refused(ranks):
    ranks.run(2, different_code)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).double()

    def forward(self, x):
        return self.layers(x)


def replay(strategy):
    x = torch.randn(2, 6, 8, dtype=torch.float64)
    model = autopar.compile(Dropping(), strategy, example_inputs=x)
    torch.manual_seed(dist.get_rank())
    state = torch.get_rng_state()
    with torch.no_grad():
        first, second = whole(model(x)), whole(model(x))
    torch.set_rng_state(state)
    assert_close(whole(model(x.clone().requires_grad_())), first)
    assert_close(whole(model(x)), second)
    assert not torch.allclose(first, second)


REPLAYS = [{"zero": 3, "recompute": "full"}, *({"tp": 2, "sequence_parallel": each} for each in (True, False))]


@pytest.mark.wide
@pytest.mark.parametrize("strategy", sweep(REPLAYS, REPLAYS[:2]), ids=str)
def test_restoring_the_generator_replays_dropout_with_or_without_grad(ranks, strategy):
    ranks.run(2, replay, strategy)
