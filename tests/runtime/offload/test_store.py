"""What offload keeps on the device and moves, and its files."""

import mmap
import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.cost_models.prediction import predict_alone
from autopar.ir import ops
from autopar.planner.plan_file import write_plan
from autopar.runtime.offload.store import DiskStore, Store
from autopar.strategy import read_strategy
from tests.compiler.test_memory_budget import LAYOUTS, at_smallest_budget, compiled, smallest_budget, train
from tests.support.marks import sweep
from tests.support.stack import Stack
from tests.support.zoo import Workload

STACK = Workload(Stack)
CPU = torch.device("cpu")


def program_of(model):
    return model._engine.session.latest.program


def prediction_of(model):
    return predict_alone(program_of(model), model._engine.resolution.costs(program_of(model)))


def moved_bytes(model):
    return sum(each.read_bytes + each.written_bytes for each in model._engine.weights.stores.values())


def offloaded_names(model):
    weights = model._engine.weights
    return {each.name for i, each in enumerate(weights.described) if weights.partition.places[i][0].offload}


@pytest.mark.parametrize("layout", sweep(LAYOUTS, []))
def test_the_smallest_budget_that_a_refusal_names_is_met(ranks, layout):
    """Host buffers are outside torch's allocator, which thus sees what a GPU's would."""
    world, fields = LAYOUTS[layout]
    for budget, peak in ranks.run(world, at_smallest_budget, "tower", offload="cpu", length=4, **fields):
        assert peak <= budget


def under_budgets():
    options = {"offload": "cpu", "recompute": "none", "length": 4, "later_length": 4}
    whole = smallest_budget("tower", recompute="none", length=4)
    least = smallest_budget("tower", recompute="none", length=4, offload="cpu")
    with pytest.raises(autopar.AutoparError, match="offload='cpu' or 'disk'"):
        compiled("tower", memory_budget=least)
    budgets = (least, (least + whole) // 2, whole + 4096)
    runs = [train("tower", memory_budget=each, **options) for each in budgets]
    return budgets, [peak for _, peak in runs], [moved_bytes(model) for model, _ in runs]


@pytest.mark.wide
def test_as_much_stays_resident_as_the_budget_allows(ranks):
    ((budgets, peaks, moved),) = ranks.run(1, under_budgets)
    assert budgets[0] < 0.6 * budgets[2]
    assert all(0.8 * budget <= peak <= budget for budget, peak in zip(budgets, peaks, strict=True))
    assert moved[0] > moved[1] > moved[2] == 0


def moved_and_predicted(**fields):
    model, rows = compiled("tower", recompute="full", **fields), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        rows.append(moved_bytes(model))
        model(x=torch.ones(4, 32, 48))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(program_of(model).calls(ops.evict_input)) == 1, "the second of three blocks has its input offloaded"
    return moved_bytes(model) - rows[1], prediction_of(model).paged_bytes


@pytest.mark.parametrize(("zero", "tier"), sweep([(0, "cpu"), (1, "disk"), (2, "cpu"), (3, "disk")], [(1, "disk")]))
def test_the_bytes_moved_are_those_predicted(ranks, zero, tier):
    for moved, predicted in ranks.run(2, moved_and_predicted, zero=zero, offload=tier):
        assert moved == predicted > 0


def mapped_share(folder):
    """Of the model's state, the most that is in memory after any part of a step."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    model = autopar.compile(model, {"offload": "disk", "offload_dir": folder})
    optimizer, seen = torch.optim.AdamW(model.parameters()), []

    def look():
        seen.append(sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(folder))))

    look()
    for _ in range(2):
        loss = model(torch.ones(2, 256)).sum()
        for work in (loss.backward, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step):
            look()
            work()
    look()
    return max(seen) / (16 * sum(each.numel() for each in model.parameters()))


def test_evicted_pages_leave_the_process(ranks, tmp_path):
    assert ranks.run(1, mapped_share, tmp_path)[0] < 0.15


def explained(folder):
    strategy = {"offload": "disk", "overrides": {"blocks.0": {"offload": None}}}
    model = autopar.compile(STACK.model(), strategy, example_inputs=STACK.batch(), dump_dir=folder)
    return model.explain(), offloaded_names(model)


def test_the_chunks_are_explained_and_dumped(ranks, tmp_path):
    ((text, names),) = ranks.run(1, explained, tmp_path)
    assert "blocks.1.up.weight" in names
    assert not any(name.startswith("blocks.0") for name in names)
    for words in ("chunk size: ", "of model state in", "offload moves"):
        assert words in text
        assert words in (tmp_path / "decisions.txt").read_text()
    for words in ("chunk 0 on disk", "start_fetch(", "evict(", "evict_gradients("):
        assert words in next(tmp_path.glob("*_offload.txt")).read_text()


@contextmanager
def files_limited(nbytes):
    """As good as a full disk, on rank 1 alone."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def without_room(folder):
    model = STACK.model(dist.get_rank())
    before = [(each, each.data_ptr(), each.detach().clone()) for each in model.parameters()]
    with files_limited(mmap.PAGESIZE), pytest.raises(autopar.AutoparError, match=r"offload_dir=.*too large.*room for"):
        autopar.compile(model, {"zero": 3, "offload": "disk", "offload_dir": folder})
    with pytest.raises(autopar.AutoparError, match=r"offload_dir=.*writable folder"):
        autopar.compile(model, {"zero": 3, "offload": "disk", "offload_dir": folder / "file" / "below"})
    for now, (parameter, address, value) in zip(model.parameters(), before, strict=True):
        assert now is parameter
        assert now.data_ptr() == address
        assert torch.equal(now, value)

    # Space is reserved for plain SGD, so Adam's state needs more.
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
    model = autopar.compile(layers, {"zero": 0, "optimizer": "sgd", "offload": "disk", "offload_dir": folder})
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 128)).sum().backward()
    size = model._engine.weights.stores["disk"]._space.nbytes
    with files_limited(size), pytest.raises(autopar.AutoparError, match=r"offload_dir=.*too large"):
        optimizer.step()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_a_full_disk_or_a_bad_folder_is_an_error_on_all_ranks(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks.run(2, without_room, tmp_path)


def test_the_file_is_private_and_has_no_name(tmp_path):
    store = DiskStore(CPU, tmp_path / "new")
    store.put(torch.ones(5))
    status = os.fstat(store._descriptor)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_a_block_is_used_again_only_when_no_tensor_shows_it(tier, tmp_path):
    store = DiskStore(CPU, tmp_path) if tier == "disk" else Store(CPU)
    value = torch.arange(6.0).view(2, 3).t()
    row = store.put(value)[0]
    address = row.data_ptr()
    other = store.put(-value)
    assert torch.equal(row, value[0])
    assert store.fetch(other)().stride() == value.stride()
    store.release(value)
    assert torch.equal(-value, other)
    del row
    assert store.put(value).data_ptr() == address


def test_plan_files_keep_offload(tmp_path):
    strategy = autopar.Strategy(offload="disk", offload_dir=Path("My Disk/None"), overrides={"a": {"offload": None}})
    write_plan(tmp_path / "plan.json", strategy, 1.0, 1, "a100")
    assert read_strategy(tmp_path / "plan.json") == strategy


@pytest.mark.parametrize(
    "fields", [{"offload": "nvme"}, {"offload_dir": "here"}, {"overrides": {"a": {"offload": True}}}], ids=str
)
def test_a_setting_that_would_do_nothing_is_refused(fields):
    with pytest.raises(autopar.AutoparError, match="offload"):
        autopar.Strategy(**fields)
