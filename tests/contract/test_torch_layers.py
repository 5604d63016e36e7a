"""Stock layers and idioms that a trace does not see, or sees differently from eager mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.support.reference import check_training
from tests.support.zoo import FEATURES, FLOAT32, Workload


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(FEATURES, FEATURES)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, :3].float())[0]


def test_float32_lstm_trains(ranks):
    ranks.run(2, check_training, Workload(Lstm, tolerance=FLOAT32, dtype=None), {"zero": 2})


class RunningMean(Projected):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.ones(FEATURES))

    def forward(self, x):
        hidden = self.projection(x) * self.mean.detach()
        self.mean.data = 0.9 * self.mean.data + hidden.detach().mean((0, 1))
        return hidden * self.mean


class StraightThrough(Projected):
    def forward(self, x):
        hidden = self.projection(x)
        hidden.data = hidden.data.sign()
        return self.projection(hidden)


class CheckpointedBatchNorm(Projected):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(FEATURES)

    def forward(self, x):
        return checkpoint(self.norm, self.projection(x).transpose(1, 2), use_reentrant=True)


class Upsampled(Projected):
    def forward(self, x):
        return F.interpolate(self.projection(x)[:, None], scale_factor=1.5, mode="bilinear") * (x.shape[1] / 4)


class CausalEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(FEATURES, 2, 8, 0.0, batch_first=True), 1)

    def forward(self, x):
        return self.encoder(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype))


class Gaussian(Projected):
    def forward(self, x, scale=1.0):
        return torch.distributions.Normal(self.projection(x), scale).log_prob(x)


@pytest.mark.parametrize(
    "model_class", [RunningMean, StraightThrough, CheckpointedBatchNorm, Upsampled, CausalEncoder, Gaussian]
)
def test_idiom_trains_like_the_reference(ranks, model_class):
    ranks.run(2, check_training, model_class, {"zero": 2})


def test_distribution_checks_its_arguments_on_every_call():
    model, x = autopar.compile(Gaussian()), torch.ones(2, FEATURES)
    model(x, torch.ones(FEATURES))
    with pytest.raises(RuntimeError, match=r"valid range at .*test_torch_layers\.py"):
        model(x, -torch.ones(FEATURES))


class ClampsItsWeight(Projected):
    def forward(self, x):
        self.projection.weight.data = self.projection.weight.data.clamp(min=0)
        return self.projection(x)


def test_assigning_to_the_data_of_a_parameter_in_forward_gets_no_graph():
    with pytest.raises(autopar.AutoparError, match=r"\.data of projection.weight"):
        autopar.compile(ClampsItsWeight(), {"capture": "graph"})(torch.ones(2, FEATURES))


def test_compiled_module_has_the_length_and_attributes_of_the_original():
    assert autopar.compile(Projected())
    model = autopar.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    assert len(model) == 2
    model.note = 1
    del model.note
    assert not hasattr(model, "note")
