"""Predicted bytes against those measured on real ranks."""

from contextlib import nullcontext

import pytest
import torch

import autopar
from autopar.cost_models.prediction import predict_alone
from autopar.runtime.state.sharded_tensor import ShardedTensor
from tests.runtime.traffic import nccl_lowering, sent_bytes
from tests.support.marks import sweep
from tests.support.zoo import ZOO, loss_of

PLACEMENTS = [(0, "auto"), *((zero, kind) for zero in (1, 2, 3) for kind in ("construction", "even"))]
SETTINGS = {
    "two": (2, {}),
    "padded": (3, {}),  # Three ranks do not divide the buckets.
    "replicated": (4, {"shard_size": 2}),
    "nccl_lowering": (2, {"native": True}),
    "frozen": (2, {"frozen": True}),
}
OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "adafactor": torch.optim.Adafactor}


def storage_bytes(tensors):
    """Of whole allocations, so that a small view of a large buffer counts for all that it keeps alive."""
    local = (each.shard.local if isinstance(each, ShardedTensor) else each for each in tensors if each is not None)
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in local}.values())


def predict_and_measure(native=False, frozen=False, optimizer="adamw", **fields):
    workload = ZOO["mlp"]
    module = workload.model()
    module.first.requires_grad_(not frozen)
    with nccl_lowering() if native else nullcontext():
        model = autopar.compile(module, {"optimizer": optimizer, "bucket_mb": 0.002, **fields})
        stepper = OPTIMIZERS[optimizer](model.parameters())
        for step in range(2):
            stepper.zero_grad()
            with sent_bytes(model) as sent:
                loss_of(model(**workload.batch(step + model.dp_rank))).backward()
                stepper.step()
    program = model._engine.session.latest.program
    prediction = predict_alone(program, model._engine.resolution.costs(program))
    state = [value for each in stepper.state.values() for key, value in each.items() if key != "step"]
    return {
        "weights": (prediction.heaviest.profile.state.weight_bytes, storage_bytes(model.parameters())),
        "gradients": (
            prediction.heaviest.profile.state.gradient_bytes,
            storage_bytes(each.grad for each in model.parameters()),
        ),
        "optimizer": (prediction.heaviest.profile.state.optimizer_bytes, storage_bytes(state)),
        "sent": (prediction.sent_bytes, sum(sent.values())),
    }


def assert_predicted(results):
    # Traffic is predicted as the mean over the ranks, rounded down: an owner and its peers send different amounts.
    predicted, measured = map(sum, zip(*(each.pop("sent") for each in results), strict=True))
    assert 0 <= measured - predicted < len(results) <= measured
    assert [{kind: pair[0] for kind, pair in each.items()} for each in results] == [
        {kind: pair[1] for kind, pair in each.items()} for each in results
    ]


@pytest.mark.parametrize(
    ("setting", "zero", "partition"),
    sweep(
        [(setting, *placement) for setting in SETTINGS for placement in PLACEMENTS],
        [*(("two", *placement) for placement in PLACEMENTS), ("padded", 2, "even"), ("replicated", 3, "construction")],
    ),
)
def test_predicted_bytes_equal_the_measured_ones(ranks, setting, zero, partition):
    world_size, options = SETTINGS[setting]
    assert_predicted(ranks.run(world_size, predict_and_measure, zero=zero, partition=partition, **options))


@pytest.mark.parametrize("optimizer", ["sgd", "adafactor"])
def test_state_of_other_optimizers_is_predicted(ranks, optimizer):
    assert_predicted(ranks.run(2, predict_and_measure, zero=2, partition="construction", optimizer=optimizer))
