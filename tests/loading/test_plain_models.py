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
from autopar.loading.recipe import Recipe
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
    with autopar.deferred():
        return construct()


def initialise_and_export(strategy, folder):
    torch.manual_seed(5 + torch.distributed.get_rank())
    model = autopar.compile(empty(), strategy, example_inputs=TOKENS if strategy.keys() & {"tp", "pp"} else None)
    model.save_pretrained(folder, max_shard_size=3000)
    return autopar.full_state_dict(model)


@pytest.mark.parametrize("strategy", sweep(STRATEGIES, ["even"]))
def test_rank_0s_seed_gives_the_weights_of_a_cpu_build_under_every_strategy(ranks, tmp_path, strategy):
    torch.manual_seed(5)
    expected = dict(Net().state_dict())
    for state in ranks.run(2, initialise_and_export, STRATEGIES[strategy], tmp_path):
        assert_same(state, expected)
    for model in (empty(), Net()):
        assert_same(autopar.full_state_dict(autopar.compile(model, weights=tmp_path)), expected)
    assert not torch.equal(autopar.compile(empty()).head.weight, expected["head.weight"])


def test_a_deferred_model_trains_like_a_real_one():
    torch.manual_seed(5)
    real = Net()
    torch.manual_seed(5)
    model = autopar.compile(empty(), example_inputs=TOKENS)
    assert model.head.weight is model.embedding.weight
    for each in (model, real):
        each(TOKENS).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(model(TOKENS), real(TOKENS))


def initialise_in_turns():
    torch.manual_seed(5 + torch.distributed.get_rank())
    table = torch.randn(300, 64)
    with autopar.deferred():
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.Embedding(300, 64))
        model[4].weight.data.copy_(table)
    computed, value = [], Recipe.value
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recipe, "value", lambda recipe: computed.append(recipe) or value(recipe))
        model = autopar.compile(model, {"zero": 3, "partition": "even"})
    return len(computed), autopar.full_state_dict(model)["4.weight"]


def test_the_ranks_share_the_computing_and_large_constants_stay_with_rank_0(ranks):
    counts, tables = zip(*ranks.run(3, initialise_in_turns), strict=True)
    assert counts == (3 + 1, 3, 2)
    assert_same(tables, [torch.randn(300, 64, generator=torch.Generator().manual_seed(5))] * 3)


def convolution():
    return nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)


def strides_and_values(strategy, folder):
    with torch.device("meta"):
        shell = convolution()
    torch.manual_seed(5)
    models = autopar.compile(empty(convolution), strategy), autopar.compile(shell, strategy, weights=folder)
    return [(model.weight.stride(), autopar.full_state_dict(model)) for model in models]


@pytest.mark.parametrize("strategy", ["zero0"])
def test_channels_last_weights_keep_their_strides(ranks, tmp_path, strategy):
    torch.manual_seed(5)
    real = convolution()
    save_file({name: each.contiguous() for name, each in real.state_dict().items()}, tmp_path / "model.safetensors")
    for stride, state in ranks.run(2, strides_and_values, STRATEGIES[strategy], tmp_path)[1]:
        assert stride == real.weight.stride()
        assert_same(state, dict(real.state_dict()))


def test_a_checkpoint_must_have_the_buffers_of_a_deferred_model(tmp_path):
    save_file({"weight": torch.ones(3), "bias": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(AutoparError, match="lacks running_mean"):
        autopar.compile(empty(partial(nn.BatchNorm1d, 3)), weights=tmp_path)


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
        return full_disk() if target.name == "model.safetensors" else replace(source, target)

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
