"""What one rank exchanges and touches in `compile`, `save` and `load` does not grow with ranks times tensors."""

import io
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import autopar
from autopar.checkpoint import storage, transfer
from autopar.runtime.comm import groups
from tests.support.marks import sweep

WIDTH = 96
"""So that each of 1,024 ranks has a part of each matrix."""
FEW, MANY = 2, 6


@contextmanager
def watching(folder):
    """The bytes of all messages between hosts, and the name of each file that is opened, stat'ed or listed."""
    seen = {"bytes": 0, "files": [], "read": 0}

    def message(tensor, *_):
        seen["bytes"] += tensor.nbytes

    def file(path, *_):
        if str(path).startswith(str(folder)):
            seen["files"].append(Path(path).name)

    def chunk(_catalogue, _stream, key, record):
        seen["read"] += torch.Size(record["sizes"]).numel() * key.endswith("weight")

    def watch(stack, owner, name, note):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            if owner is not dist or any(each is host for each in args for host in hosts()):
                note(*args)
            return original(*args, **kwargs)

        stack.enter_context(mock.patch.object(owner, name, call))

    def hosts():
        made = groups._GROUPS.get(dist.group.WORLD, {})
        return [group for (_, _, purpose), group in made.items() if purpose == "lobby" or purpose[0] == "host"]

    with ExitStack() as stack:
        for owner, name, note in [
            (dist, "isend", message),
            (dist, "irecv", message),
            (io, "open", file),
            (os, "open", file),
            (os, "stat", file),
            (os, "listdir", file),
            (storage, "read_chunk", chunk),
            (transfer, "read_chunk", chunk),
        ]:
            watch(stack, owner, name, note)
        yield seen


def measure(folder, tensors, strategy, background=False):
    """Each matrix is a bucket, and each rank has other statistics in each buffer."""
    module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(tensors)))
    for layer in module:
        layer.register_buffer("statistic", torch.zeros(1))
    strategy, seen = strategy | {"partition": "even", "bucket_mb": WIDTH**2 * 4 / 2**20}, {}
    with watching(folder) as seen["compile"]:
        model = autopar.compile(module, strategy, example_inputs=torch.ones(2, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2, WIDTH)).sum().backward()
    optimizer.step()
    for each in model.buffers():
        each.fill_(dist.get_rank())
    with watching(folder) as seen["save"]:
        if pending := autopar.save(folder, model, optimizer, background=background):
            pending.wait()
    with watching(folder) as seen["load"]:
        autopar.load(folder, model, optimizer)
    return seen


def rehearse(folder, rank, world_size, tensors, zero=3):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    return measure(folder / f"{rank} of {world_size} with {tensors}", tensors, {"zero": zero})


@pytest.mark.parametrize(("rank", "zero"), sweep([(0, 3), (20, 1)], [(0, 3)]))
def test_tensor_costs_one_rank_of_1024_little_more_than_one_of_32(ranks, tmp_path, rank, zero):
    """Under the fake group every message is sent, and answered by one like it. There are twice as many rounds."""
    (few_32, many_32), (few_1024, many_1024) = (
        [ranks.run(1, rehearse, tmp_path, rank, size, tensors, zero)[0] for tensors in (FEW, MANY)]
        for size in (32, 1024)
    )
    for call in ("compile", "save", "load"):
        assert few_1024[call]["bytes"] > 0
        added_32, added_1024 = (
            b[call]["bytes"] - a[call]["bytes"] for a, b in ((few_32, many_32), (few_1024, many_1024))
        )
        assert added_1024 <= 3 * added_32, call
        assert few_1024[call]["bytes"] <= 3 * few_32[call]["bytes"], call
        assert len(many_1024[call]["files"]) <= len(few_32[call]["files"]), call


def measure_both(folder, strategy, background):
    few, many = (measure(folder / str(tensors), tensors, strategy, background) for tensors in (FEW, MANY))
    return few, many, [(folder / str(tensors) / "autopar-checkpoint.json").stat().st_size for tensors in (FEW, MANY)]


@pytest.mark.parametrize("background", sweep([False, True], [True]))
def test_real_rank_touches_few_files_and_replicas_share_the_checking(ranks, tmp_path, background):
    results = ranks.run(4, measure_both, tmp_path, {"zero": 1, "shard_size": 2}, background)
    opened = [Counter(name for name in many["load"]["files"] if name.endswith(".bin")) for _, many, _ in results]
    # Once each for its size, its index, the rehearsal, the checking and the reading.
    assert MANY > 5 >= max(times for each in opened for times in each.values())
    assert [set(each) - {"rank-0.bin", "rank-1.bin"} for each in opened[:2]] == [set(), set()]
    for rank, (_, many, _) in enumerate(results):
        if rank:
            others = {name for name in many["save"]["files"] if name.startswith("rank-")}
            assert {name.partition(".")[0] for name in others} <= {"rank-0", f"rank-{rank}"}
    weights = MANY * WIDTH**2
    assert sum(many["load"]["read"] for _, many, _ in results) == 2 * weights + weights


@pytest.mark.wide
def test_tensor_adds_as_little_to_the_manifest_and_to_rank_zeros_messages_on_more_real_ranks(ranks, tmp_path):
    """From 2 to 8 ranks there are three times the rounds, and seven times the peers."""
    added = []
    for size in (2, 8):
        few, many, (small, large) = ranks.run(size, measure_both, tmp_path / str(size), {"zero": 3}, False)[0]
        added.append({call: many[call]["bytes"] - few[call]["bytes"] for call in few} | {"manifest": large - small})
    assert added[1].pop("manifest") <= 1.05 * added[0]["manifest"]
    assert all(added[1][call] <= 3.5 * added[0][call] for call in added[1]), added


def save_beside_a_real_checkpoint(folder):
    autopar.save(folder / "real", autopar.compile(nn.Linear(4, 4), {"zero": 0}))
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    model = autopar.compile(nn.Linear(4, 4), {"zero": 0})
    with pytest.raises(autopar.AutoparError, match="holds a real checkpoint"):
        autopar.save(folder / "real", model)
    autopar.save(folder / "rehearsed", model, background=True).wait()
    dist.destroy_process_group()
    model = autopar.compile(nn.Linear(4, 4), {"zero": 0})
    with pytest.raises(autopar.AutoparError, match="under the fake process group"):
        autopar.load(folder / "rehearsed", model)
    autopar.load(folder / "real", model)


def test_rehearsed_save_neither_replaces_a_real_one_nor_passes_for_one(ranks, tmp_path):
    ranks.run(1, save_beside_a_real_checkpoint, tmp_path)
