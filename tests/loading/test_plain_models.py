"""Materialising and exporting models that are not from transformers."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import autopar
from autopar import AutoparError
from autopar.loading.files import Writer
from tests.support.marks import sweep

TOKENS = torch.arange(8).view(2, 4)
STRATEGIES = {
    "zero0": {"zero": 0},
    "zero2": {"zero": 2},
    "even": {"zero": 3, "partition": "even"},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "cpu": {"zero": 3, "offload": "cpu"},
    "disk": {"zero": 1, "offload": "disk"},
    "bf16": {"zero": 3, "precision": "bf16"},
}
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in range(2)))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("waves", torch.empty(4, 8), persistent=False)
        self.init_weights()

    def init_weights(self):
        self.waves[:, 0::2], self.waves[:, 1::2] = torch.arange(4.0).sin(), torch.arange(4.0).cos()
        self.scale = torch.full((8,), 2.0)
        nn.init.trunc_normal_(self.blocks[0][0].weight, std=0.1, a=-0.1, b=0.1)
        nn.init.orthogonal_(self.blocks[0][2].weight)
        self.blocks[1][0].weight.data = torch.randn(64, 8) * 0.01
        self.blocks[1][2].weight.data.mul_(0.01)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) * self.scale + self.waves))


def empty(construct=Net):
    with torch.device("meta"):
        return construct()


def initialise_and_export(strategy, folder):
    torch.manual_seed(5 + torch.distributed.get_rank())
    model = autopar.compile(empty(), strategy, example_inputs=TOKENS if strategy.keys() & {"tp", "pp"} else None)
    model.save_pretrained(folder, max_shard_size=3000)
    return autopar.full_state_dict(model)


@pytest.mark.parametrize("strategy", sweep(STRATEGIES, ["even"]))
def test_one_seed_gives_the_same_weights_under_every_strategy(ranks, tmp_path, strategy):
    torch.manual_seed(5)
    expected = autopar.full_state_dict(autopar.compile(empty()))
    for state in ranks.run(2, initialise_and_export, STRATEGIES[strategy], tmp_path):
        assert_same(state, expected)
    for model in (empty(), Net()):
        assert_same(autopar.full_state_dict(autopar.compile(model, weights=tmp_path)), expected)
    assert not torch.equal(autopar.compile(empty()).head.weight, expected["head.weight"])


def test_the_models_own_initialisers_run_and_it_trains_like_a_real_one():
    model, real = autopar.compile(empty(), example_inputs=TOKENS), Net()
    assert model.head.weight is model.embedding.weight
    assert_same((model.waves, model.scale), (real.waves, real.scale))
    assert 0.09 < model.blocks[0][0].weight.abs().max() <= 0.1
    torch.testing.assert_close(model.blocks[0][2].weight @ model.blocks[0][2].weight.T, torch.eye(8))
    assert 0.008 < model.blocks[1][0].weight.std() < 0.012
    assert 0 < model.blocks[1][2].weight.abs().max() <= 0.01 / 8
    assert not torch.equal(model.blocks[0][0].bias, model.blocks[1][0].bias)
    real.load_state_dict(autopar.full_state_dict(model))
    for each in (model, real):
        each(TOKENS).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(model(TOKENS), real(TOKENS))


class Applied(nn.Module):
    def __init__(self, scaled=False):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)
        self.apply(self._init_weights)
        if scaled:
            nn.init.normal_(self.last.weight, std=0.001)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=3)


class Direct(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.full((4,), 7.0, device=device)), nn.Linear(4, 4)


class Partial(Direct):
    def reset_parameters(self):
        self.gain[1:].zero_()


def test_an_applied_initialiser_runs_and_real_tensors_keep_their_values():
    assert 2.7 < autopar.compile(empty(Applied)).last.weight.std() < 3.3
    assert autopar.compile(empty(partial(Direct, "cpu"))).gain.tolist() == [7] * 4


def test_torchs_own_layers_are_initialised():
    def layers():
        return nn.ModuleList([nn.Transformer(8, 2, 1, 1, 8, batch_first=True), nn.LSTM(4, 4), nn.BatchNorm1d(4)])

    model = autopar.compile(empty(layers))
    assert all(each.abs().max() <= 1 for each in model.state_dict().values())
    assert_same(model[2].state_dict(), nn.BatchNorm1d(4).state_dict())
    assert model[1](torch.ones(3, 4))[0].isfinite().all()


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (Direct, "sets all of gain,"),
        (Partial, "sets all of gain,"),
        (partial(Applied, True), r"^last\.weight had edits"),
    ],
)
def test_what_no_initialiser_reproduces_is_refused_by_name(construct, message):
    with pytest.raises(AutoparError, match=message):
        autopar.compile(empty(construct))


def test_a_refusal_leaves_the_model_on_the_meta_device():
    model = empty()
    before = [*model.parameters(), model.waves, model.scale]
    with pytest.raises(AutoparError):
        autopar.compile(model, {"memory_budget": 10})
    assert list(map(id, before)) == list(map(id, [*model.parameters(), model.waves, model.scale]))


def test_damaged_checkpoints_are_refused_by_name(tmp_path):
    def refused(message, weights=tmp_path):
        with pytest.raises(AutoparError, match=message):
            autopar.compile(empty(partial(nn.Linear, 2, 3)), weights=weights)

    file, index = tmp_path / "model.safetensors", tmp_path / "model.safetensors.index.json"
    refused("no file or folder", tmp_path / "absent")
    refused("load_state_dict", {})
    torch.save({}, tmp_path / "pytorch_model.bin")
    refused("never read")
    refused("never read", tmp_path / "pytorch_model.bin")
    save_file({"weight": torch.ones(3, 2)}, file)
    refused("lacks bias")
    save_file({"weight": torch.ones(2, 3), "bias": torch.ones(3)}, file)
    refused(r"weight \(\[2, 3\] float32, in the model \[3, 2\]")
    file.write_bytes(file.read_bytes()[:-1])
    refused("model.safetensors is not a whole")
    index.write_text(json.dumps({"weight_map": {"weight": "gone.safetensors"}}))
    refused("gone.safetensors", index)
    index.write_text(json.dumps({"weight_map": {"weight": "../other.safetensors"}}))
    refused("outside its folder", index)


def export_with_faults(folder):
    def contents():
        return {each.name: each.read_bytes() for each in folder.iterdir()}

    def full_disk(*args):
        raise OSError("No space left on device")

    def failing_to_arrive(source, target, replace=Path.replace):
        return full_disk() if source.parent.name == "new" else replace(source, target)

    model = autopar.compile(Net(), {"zero": 3})
    model.save_pretrained(folder, max_shard_size=3000)
    torch.distributed.barrier()
    before = contents()
    for fault in ((Writer, "write", full_disk), (Path, "replace", failing_to_arrive)):
        torch.distributed.barrier()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(AutoparError, match="No space left"):
            patch.setattr(*fault)
            model.save_pretrained(folder)
        torch.distributed.barrier()
        assert contents() == before
    torch.distributed.barrier()
    model.save_pretrained(folder)


def test_a_failed_export_raises_on_all_ranks_and_keeps_the_earlier_one(ranks, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    ranks.run(2, export_with_faults, tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.safetensors", "tokenizer.json"]
    assert load_file(tmp_path / "model.safetensors").keys() == Net().state_dict().keys() - {"head.weight"}
