"""Unmodified models of many architectures train as the reference does."""

from itertools import product

import pytest

from tests.support.marks import stages, sweep
from tests.support.reference import adamw, check_training
from tests.support.zoo import ZOO

QUICK = [("llama", 3, 2), ("bert", 0, 2), ("resnet", 2, 2), ("transformer_encoder", 1, 2), ("mlp", 2, 3)]


@pytest.mark.parametrize(("name", "zero", "world_size"), sweep(product(ZOO, range(4), range(1, 5)), QUICK))
def test_plain_sgd_follows_the_reference(ranks, name, zero, world_size):
    ranks.run(world_size, check_training, name, {"zero": zero})


@pytest.mark.parametrize("name", sweep(["mlp", "nanogpt", "gpt2", "llama", "resnet"], quick=["mlp"]))
@stages(2)
def test_adamw_with_clipping_follows_the_reference(ranks, name, zero):
    ranks.run(2, check_training, name, {"zero": zero}, optimizer=adamw, max_norm=0.1, steps=4)


@pytest.mark.parametrize("name", sweep(ZOO, quick=["mlp"]))
def test_automatic_strategy_follows_the_reference(ranks, name):
    ranks.run(2, check_training, name, "auto", example_inputs=True)
