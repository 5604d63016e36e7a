"""Random small models under random strategies. A seed fixes both, so a failing case repeats."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.marks import sweep
from tests.support.reference import adamw, check_training, sgd
from tests.support.zoo import FEATURES


class Gated(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.up = nn.Linear(width, 2 * inner)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        value, gate = self.up(x).chunk(2, dim=-1)
        return self.down(value * gate.sigmoid())


class Scale(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x * self.weight


class AlongSequence(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class RandomModel(nn.Module):
    """Layers run in an order of their own, some twice and some never, with skips; some tensors are frozen."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        width = rng.randint(3, 13)
        kinds = [
            lambda: nn.Linear(width, width, bias=rng.random() < 0.7),
            lambda: nn.LayerNorm(width),
            lambda: Gated(width, rng.randint(2, 40)),
            lambda: Scale(rng.choice([(), (1,), (width,)])),
            lambda: AlongSequence(nn.Conv1d(width, width, 3, padding=1, bias=False), nn.BatchNorm1d(width)),
        ]
        self.layers = nn.ModuleList(rng.choice(kinds)() for _ in range(rng.randint(2, 5)))
        for parameter in self.layers.parameters():
            parameter.requires_grad_(rng.random() < 0.8)
        self.stem = nn.Linear(FEATURES, width)
        # Each call is a layer and the earlier activation that is added to its result.
        self.calls = [(rng.randrange(len(self.layers)), rng.randint(0, call)) for call in range(rng.randint(2, 5))]

    def forward(self, x):
        activations = [self.stem(x)]
        for layer, skip in self.calls:
            activations.append(self.layers[layer](activations[-1]).tanh() + activations[skip])
        return activations[-1]


def train_irregularly(run, seed, make_optimizer):
    rng = random.Random(seed)
    optimizer = make_optimizer(run.model.parameters())
    for step in range(3):
        for index in range(rng.randint(1, 2)):
            lengths = [rng.randint(4, 9) for _ in range(4)]
            for rank in run.turns():
                run.backward(run.loss(10 * step + index, rank, length=lengths[rank]))
        run.update(optimizer, max_norm=rng.choice([0.1, 1e9]), set_to_none=rng.random() < 0.5)


@pytest.mark.parametrize("seed", sweep(range(80), quick=range(3)))
def test_random_model_under_a_random_strategy_follows_the_reference(ranks, seed):
    rng = random.Random(f"strategy {seed}")
    world_size = rng.randint(2, 4)
    name, optimizer = rng.choice([("sgd", sgd), ("sgd", partial(sgd, momentum=0.9)), ("adamw", adamw)])
    strategy = {"zero": seed % 4, "bucket_mb": rng.choice(["auto", 0, 0.0005, 0.004, 25]), "optimizer": name}
    if strategy["zero"]:
        strategy["partition"] = rng.choice(["auto", "construction", "use", "greedy", "even"])
        strategy["shard_size"] = rng.choice([size for size in range(2, 5) if world_size % size == 0])
    print(f"{world_size} ranks, {strategy}")
    model = partial(RandomModel, seed)
    ranks.run(world_size, check_training, model, strategy, train_irregularly, seed=seed, make_optimizer=optimizer)
