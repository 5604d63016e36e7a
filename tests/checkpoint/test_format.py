"""What a checkpoint holds, and what is refused, in a world of one."""

import json
import pickle
from collections import Counter, OrderedDict, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from autopar.checkpoint import manifest, transfer
from tests.checkpoint.job import Job, assert_same

VERSION_1 = Path(__file__).parents[1] / "files" / "checkpoint_v1"
"""Saved on four ranks with tp=2, zero=1 and partition="even", after two steps. Never write it again."""


@pytest.fixture(scope="module")
def trained():
    job = Job({})
    job.train(2)
    return job


@pytest.fixture
def saved(trained, tmp_path):
    trained.save(tmp_path)
    return tmp_path


def test_version_1_loads_and_continues_its_curve():
    job = Job({}, seed=1)
    values = job.load(VERSION_1)
    assert values["step"] == 2
    assert_same(job.train(2), values["next_losses"], 1e-9)


def test_plain_values_keep_their_types_without_pickle(trained, tmp_path):
    values = {
        "atoms": [None, True, 2**80, -0.1, float("-inf"), "naïve\n", b"\0\xff", 1 + 2j, range(1, 9, 2), Path("a/b")],
        "torch": (torch.bfloat16, torch.device("cpu"), torch.Size([2]), torch.ones(0, 2), torch.eye(3).bfloat16().T),
        "a/b": {1: {2}, "1": frozenset("a"), (1, 2): OrderedDict(b=Counter("aab"), a=deque([1], 4))},
        "a": {"b": torch.tensor(True), 1: torch.tensor([1j]).conj(), "1": torch.arange(9)[::3]},
        "numpy": [np.float32(1.5), np.arange(6).reshape(2, 3).T, np.array(["x", "yz"]), np.zeros(0), np.array(2.0)],
    }
    with mock.patch.object(transfer, "CHUNK_BYTES", 16):
        autopar.save(tmp_path, trained.model, extra=values)
    with mock.patch.multiple(pickle, load=None, Unpickler=None), mock.patch.object(torch, "load", None):
        loaded = autopar.load(tmp_path, trained.model)
    assert loaded["torch"][4].tolist() == values["torch"][4].tolist()
    assert repr(loaded) == repr(values)


def test_stateful_objects_are_restored_in_place(trained, tmp_path):
    def objects(seed):
        torch.manual_seed(seed)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        return {"scaler": scaler, "head": nn.Linear(2, 2), "order": torch.Generator().manual_seed(seed)}

    first, second = objects(3), objects(4)
    autopar.save(tmp_path, trained.model, extra=first)
    assert autopar.load(tmp_path, trained.model, extra=second) == {}
    assert second["scaler"].get_scale() == 8
    assert second["order"].initial_seed() == 3
    assert_same(second["head"].weight, first["head"].weight)


def edit_manifest(folder, old, new):
    file = folder / manifest.NAME
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def data(folder):
    return next(folder.glob("*/rank-0.bin"))


def flip_a_bit_of(folder, key):
    """Of the file's index, if there is no key."""
    ((start, _),) = json.loads((folder / manifest.NAME).read_text())["indices"]
    content = bytearray(data(folder).read_bytes())
    if key:
        (chunk,) = json.loads(content[start:])["tensors"][key]["chunks"]
        start = chunk["start"]
    content[start] ^= 1
    data(folder).write_bytes(content)


DAMAGE = {
    r"rank-0\.bin is truncated": lambda folder: data(folder).write_bytes(data(folder).read_bytes()[:-1]),
    r"rank-0\.bin is missing": lambda folder: data(folder).unlink(),
    "checksum of model/layers.1.down.bias": lambda folder: flip_a_bit_of(folder, "model/layers.1.down.bias"),
    "checksum of optimizer-0/state/gain": lambda folder: flip_a_bit_of(folder, "optimizer-0/state/gain/exp_avg"),
    "checksum of its index": lambda folder: flip_a_bit_of(folder, None),
    "json is truncated": lambda folder: (folder / manifest.NAME).write_text('{"format": "autop'),
    "json is corrupted": lambda folder: edit_manifest(folder, "0.999", "0.998"),
    "version 3.*Upgrade": lambda folder: edit_manifest(folder, '"version": 2', '"version": 3'),
    "no complete checkpoint": lambda folder: (folder / manifest.NAME).unlink(),
}


def assert_refused(job, folder, message, **extra):
    def state():
        return job.state(), job.scheduler.last_epoch, torch.get_rng_state()

    before = state()
    with pytest.raises(autopar.AutoparError, match=message):
        job.load(folder, **extra)
    assert_same(state(), before)


@pytest.fixture(scope="module")
def fresh():
    return Job({}, seed=1)


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_name_before_anything_changes(saved, fresh, message):
    DAMAGE[message](saved)
    assert_refused(fresh, saved, message)


def test_mismatch_is_refused_by_name_before_anything_changes(trained, fresh, saved):
    assert_refused(Job({}, classes=8), saved, r"embedding.weight as float64 \[7, 6\], but here it is float64 \[8, 6\]")
    assert_refused(Job({}, "sgd"), saved, "state of torch.optim.AdamW, not of torch.optim.SGD")
    assert_refused(fresh, saved, "no stateful object 'head'", head=nn.Linear(2, 2))
    with pytest.raises(autopar.AutoparError, match="lacks bias, weight and also has"):
        autopar.load(saved, autopar.compile(nn.Linear(2, 2), {"zero": 0}))
    regrouped = torch.optim.AdamW([{"params": each["params"][1:]} for each in fresh.optimizers[0].param_groups])
    with pytest.raises(autopar.AutoparError, match=r"also has embedding\.weight in parameter group 0"):
        autopar.load(saved, fresh.model, regrouped)
    trained.save(saved, head=nn.Linear(2, 2), tail=nn.Linear(2, 2))
    weight = (head := nn.Linear(2, 2)).weight.clone()
    assert_refused(fresh, saved, r"extra\['tail'\] refuses", head=head, tail=nn.Linear(2, 3))
    assert_same(head.weight, weight)


def test_bad_arguments_are_refused(trained, tmp_path):
    for arguments, extra, message in [
        ((tmp_path, nn.Linear(1, 1)), None, "autopar.compile returned"),
        ((None, trained.model), None, "is a folder"),
        ((tmp_path, trained.model, trained.scheduler), None, "Pass other objects in extra"),
        ((tmp_path, trained.model), [1], "extra is a dict"),
        ((tmp_path, trained.model), {"a": {"b": print}}, "extra/a/b is a builtin"),
        ((tmp_path, trained.model), {"a": trained.optimizers[0]}, "Pass it as optimizer"),
    ]:
        with pytest.raises(autopar.AutoparError, match=message):
            autopar.save(*arguments, extra=extra)
    assert not list(tmp_path.iterdir())


def test_save_clears_its_own_leftovers_and_nothing_else(trained, saved):
    foreign = [saved / "notes.txt", saved / "rank-0.bin", data(saved).with_name("notes.txt")]
    leftover = saved / f"autopar-data-{'0' * 16}" / "rank-3.bin"
    leftover.parent.mkdir()
    for each in (*foreign, leftover):
        each.write_text("kept")
    trained.save(saved)
    assert [each.read_text() for each in foreign] == ["kept"] * 3
    assert len(list(saved.glob("*/*.bin"))) == 1
    edit_manifest(saved, '"version": 2', '"version": 3')
    with pytest.raises(autopar.AutoparError, match="version 3"):
        trained.save(saved)


def test_fp32_state_of_bf16_weights_is_not_rounded(tmp_path):
    model = autopar.compile(nn.Linear(2, 2).bfloat16(), {"zero": 0})
    first, second = (torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    first.state[model.weight]["momentum_buffer"] = torch.rand(2, 2)
    autopar.save(tmp_path, model, first)
    autopar.load(tmp_path, model, second)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])
