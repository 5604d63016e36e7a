"""Tied, frozen, unused and oddly shaped parameters."""

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import stages, sweep
from tests.support.reference import adamw, check_training, sgd, train
from tests.support.zoo import FEATURES, FLOAT32, VOCABULARY, Mlp, Workload, loss_of, next_tokens


class TiedAndLooped(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, FEATURES)
        self.block = nn.Linear(FEATURES, FEATURES)
        self.head = nn.Linear(FEATURES, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        for _ in range(3):
            x = self.block(x).tanh()
        return x, nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def train_and_export_tied(run):
    train(run)
    state = autopar.full_state_dict(run.model) if run.is_parallel else run.model.state_dict()
    names = [name for name, _ in run.model.named_parameters()]
    return names, state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()


@stages(1, 2, 3)
def test_tied_weight_is_one_parameter_and_stays_tied_when_exported(ranks, zero):
    results = ranks.run(2, check_training, Workload(TiedAndLooped, next_tokens), {"zero": zero}, train_and_export_tied)
    assert results == [(["embedding.weight", "block.weight", "block.bias", "head.bias"], True)] * 2


def mlp_with_frozen_layer():
    model = Mlp()
    model.second.requires_grad_(False)
    return model


def frozen_state(run):
    train(run, adamw)
    for rank in run.turns():
        run.backward(run.loss(9, rank))
    return {name for name, p in run.model.named_parameters() if not p.requires_grad and p.grad is None}


@stages(2, 3)
def test_frozen_weights_get_no_gradient_and_no_weight_decay(ranks, zero):
    results = ranks.run(2, check_training, mlp_with_frozen_layer, {"zero": zero}, frozen_state)
    assert results == [{"second.weight", "second.bias"}] * 2


def unfreeze_then_freeze(run):
    optimizer = sgd(run.model.parameters(), momentum=0.9)
    for step in range(5):
        if step == 2:
            run.parameter("second.weight").requires_grad_(True)
        if step == 4:
            run.parameter("first.weight").requires_grad = False
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(1, 2, 3)
def test_layers_can_be_unfrozen_and_frozen_during_training(ranks, zero):
    ranks.run(2, check_training, mlp_with_frozen_layer, {"zero": zero}, unfreeze_then_freeze)


class SpareLayer(Mlp):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(9, 11)


@stages(0, 2, 3)
def test_layer_never_called_keeps_no_gradient_and_escapes_weight_decay(ranks, zero):
    ranks.run(2, check_training, SpareLayer, {"zero": zero}, optimizer=adamw)


class TwoHeads(Mlp):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(16, 6)

    def forward(self, x):
        hidden = self.hidden(x)
        return {"main": self.head(hidden), "auxiliary": self.auxiliary(hidden)}


def use_auxiliary_head(run, users):
    optimizer = sgd(run.model.parameters(), weight_decay=0.1)
    for step, using in enumerate(users):
        for rank in run.turns():
            output = run.model(**run.batch(step, rank))
            loss = loss_of(output["main"])
            run.backward(loss + loss_of(output["auxiliary"]) if rank in using else loss)
        run.update(optimizer)


@stages(2)
def test_output_ignored_on_all_ranks_leaves_its_gradients_none(ranks, zero):
    ranks.run(2, check_training, TwoHeads, {"zero": zero}, use_auxiliary_head, users=[(), (), ()])


@stages(0, 1, 2, 3)
def test_output_may_be_ignored_on_some_ranks_and_steps(ranks, zero):
    ranks.run(2, check_training, TwoHeads, {"zero": zero}, use_auxiliary_head, users=[(1,), (), (0, 1), (0,), ()])


def penalize_weights(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.backward(
                run.loss(step, rank) + 0.1 * (1 + rank) * sum(p.square().sum() for p in run.model.parameters())
            )
        run.update(optimizer)


@stages(0, 2, 3)
def test_parameters_may_appear_in_the_loss_outside_the_model(ranks, zero):
    ranks.run(2, check_training, SpareLayer, {"zero": zero}, penalize_weights)


@stages(0, 3)
def test_ranks_seeded_differently_start_from_the_weights_of_rank_zero(ranks, zero):
    ranks.run(3, check_training, mlp_with_frozen_layer, {"zero": zero}, seed_by_rank=True)


class OneTensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x[..., :3] * self.weight


@pytest.mark.parametrize("partition", ["construction", "even"])
@stages(3)
def test_ranks_may_outnumber_tensors_and_even_elements(ranks, zero, partition):
    ranks.run(4, check_training, OneTensor, {"zero": zero, "partition": partition, "optimizer": "sgd"})


class OddParameters(Mlp):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.transposed = nn.Parameter(torch.randn(5, 4).t())

    def forward(self, x):
        return super().forward(x) @ self.transposed * self.scale


@pytest.mark.parametrize("partition", sweep(["construction", "even"], quick=["construction"]))
@stages(2, 3)
def test_scalar_and_non_contiguous_parameters_train_on_three_ranks(ranks, zero, partition):
    ranks.run(3, check_training, OddParameters, {"zero": zero, "partition": partition, "optimizer": "sgd"})


class MixedDtypes(Mlp):
    def __init__(self):
        super().__init__()
        self.first.double()
        self.head.double()

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh().float()).double())


@pytest.mark.parametrize("partition", ["construction", "even"])
@stages(3)
def test_parameters_keep_their_mixed_dtypes(ranks, zero, partition):
    workload = Workload(MixedDtypes, tolerance=FLOAT32, dtype=None)
    ranks.run(2, check_training, workload, {"zero": zero, "partition": partition, "optimizer": "sgd"})
