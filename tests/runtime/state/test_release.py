"""A model that the user drops takes its weights and gradients with it."""

import gc
import weakref

import pytest
import torch

import autopar
from tests.support.zoo import ZOO


def is_freed(strategy, ending):
    workload = ZOO["mlp"]
    model = autopar.compile(workload.model(), strategy, example_inputs=workload.batch())
    optimizer = torch.optim.AdamW(model.parameters())
    workload.loss(model(**workload.batch())).backward()
    if ending == "failed step":
        optimizer.param_groups[0]["lr"] = "none"
        with pytest.raises(TypeError):
            optimizer.step()
    elif ending != "backward":
        optimizer.step()
    if ending == "zero_grad":
        optimizer.zero_grad()
    weights = weakref.ref(model._engine.weights)
    del model, optimizer
    gc.collect()
    gc.collect()
    return weights() is None


@pytest.mark.parametrize("ending", ["backward", "step", "zero_grad", "failed step"])
@pytest.mark.parametrize(
    "strategy", [{"zero": 0}, {"zero": 2}, {"zero": 3}, {"tp": 2}, {"zero": 2, "offload": "disk"}], ids=str
)
def test_a_dropped_model_is_freed(ranks, strategy, ending):
    assert ranks.run(2, is_freed, strategy, ending) == [True, True]
