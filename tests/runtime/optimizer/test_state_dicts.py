"""`torch.save` of a state dict writes what a single process would, or is refused before it opens the file."""

import copy
import types
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn, optim

import autopar
from autopar.runtime.comm import meeting
from tests.checkpoint.job import Job, assert_same
from tests.checkpoint.test_resume import LAYOUTS
from tests.support.marks import sweep

FILES = Path(__file__).parents[2] / "files"


def save_on_rank_0(strategy, optimizer, path):
    job = Job(strategy, optimizer)
    job.train(2)
    states = {"model": job.model.state_dict(), "optimizers": [each.state_dict() for each in job.optimizers]}
    if dist.get_rank() == 0:
        torch.save(states, path)


SAVERS = [("zero3 even", "adamw"), ("tp", "adafactor"), ("zero1", "adagrad"), ("pp", "nadam"), ("hybrid", "muon")]
SAVERS += [("tp zero1 even", "fused"), ("uneven tp", "sgd"), ("cpu", "transformers"), ("disk", "adamw")]


@pytest.mark.parametrize(("layout", "optimizer"), sweep(SAVERS, SAVERS[:2]))
def test_file_that_rank_0_saves_resumes_in_plain_torch(ranks, tmp_path, layout, optimizer):
    ranks.run(LAYOUTS[layout][0], save_on_rank_0, LAYOUTS[layout][1], optimizer, tmp_path / "run.pt")
    saved, reference = torch.load(tmp_path / "run.pt"), Job(None, optimizer)
    reference.train(2)
    assert_same(dict(saved["model"]), reference.state()[0], 1e-9)
    assert_same([each["state"] for each in saved["optimizers"]], reference.state()[1], 1e-9)
    for each, expected in zip(saved["optimizers"], reference.optimizers, strict=True):
        assert each["param_groups"] == expected.state_dict()["param_groups"]


def save_alone(folder):
    job, twin = Job({"zero": 3}), Job(None)
    job.train(1)
    calls = [job.optimizers[0].state_dict, job.model.state_dict, job.model.layers[1].state_dict]
    calls.append(nn.ModuleDict({"outer": job.model}).state_dict)
    if dist.get_rank() == 0:
        torch.save("earlier", path := folder / "run.pt")
        for state_dict in calls:
            with (
                mock.patch.object(meeting, "_PATIENCE_SECONDS", 0.05),
                pytest.raises(autopar.AutoparError, match=r"only 1 of 2 ranks.*on every rank"),
            ):
                torch.save({"step": 1, "state": state_dict()}, path)
            assert torch.load(path) == "earlier"
        assert job.model.state_dict(keep_vars=True).keys() == twin.model.state_dict().keys()
    dist.barrier()
    job.train(1)
    twin.train(2)
    assert_same(job.optimizers[0].state_dict()["state"], twin.state()[1][0], 1e-9)


def test_rank_0_alone_is_refused_with_the_earlier_file_intact_and_training_goes_on(ranks, tmp_path):
    ranks.run(2, save_alone, tmp_path)


def save_derived_tensors(folder):
    model, expected = Job({"zero": 3, "partition": "even"}).model, Job(None).state()[0]
    state, path = model.state_dict(), folder / f"{dist.get_rank()}.pt"
    if dist.get_rank() == 0:
        halved = {name: each.detach().cpu().clone().half() for name, each in state.items()}
        torch.save((copy.deepcopy(state), halved), path)
        assert_same(torch.load(path), (expected, {name: each.half() for name, each in expected.items()}))
    state["gain"].mul_(2)
    assert model.gain.item() == 1
    torch.save((state, model.gain), path)
    saved, gain = torch.load(path)
    assert_same(dict(saved), expected | {"gain": 2 * expected["gain"]})
    assert (type(gain), gain.item()) == (nn.Parameter, 1)
    assert saved["head.weight"].data_ptr() == saved["embedding.weight"].data_ptr()


def test_entries_stay_aliases_and_their_copies_and_edits_are_saved_too(ranks, tmp_path):
    ranks.run(2, save_derived_tensors, tmp_path)


def save_an_average_alone(folder):
    model, expected = Job({"zero": 3, "partition": "even"}).model, Job(None).state()[0]
    state = model.state_dict()
    average = {name: (0.5 * each).lerp_(each, 0.5) for name, each in state.items() if each.is_floating_point()}
    optimizer = optim.Adam(model.parameters())
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save(average, folder / "average.pt")
        torch.testing.assert_close(torch.load(folder / "average.pt"), {name: 0.75 * expected[name] for name in average})
        with pytest.raises(autopar.AutoparError, match="state_dict"):
            copy.deepcopy(optimizer)


def test_rank_0_saves_an_average_of_state_dicts_but_cannot_pickle_the_optimizer(ranks, tmp_path):
    ranks.run(2, save_an_average_alone, tmp_path)


def save_as_safetensors(folder):
    model, path = Job({"zero": 3}).model, folder / f"{dist.get_rank()}.safetensors"
    save_file({"earlier": torch.ones(1)}, path)
    with pytest.raises(autopar.AutoparError, match="full_state_dict"):
        save_file(model.layers.state_dict(), path)
    assert list(load_file(path)) == ["earlier"]


def test_safetensors_is_refused_with_the_earlier_file_intact(ranks, tmp_path):
    ranks.run(2, save_as_safetensors, tmp_path)


def save_without_room():
    job = Job({"zero": 3})
    job.train(1)
    free = types.SimpleNamespace(available=100 if dist.get_rank() else 2**40)
    for state_dict in (job.model.state_dict, job.optimizers[0].state_dict):
        with (
            mock.patch.object(psutil, "virtual_memory", lambda: free),
            pytest.raises(autopar.AutoparError, match=r"host memory.*autopar\.save"),
        ):
            state_dict()


def test_state_that_fits_no_host_is_refused_on_all_ranks(ranks):
    ranks.run(2, save_without_room)


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
            p.sub_(0.01 * mean / (mean.abs() + 0.1))


PER_RANK = {
    "auto-adamw": ({"zero": 2}, partial(optim.AdamW, lr=0.01)),
    "auto-adafactor": ({"zero": 3}, optim.Adafactor),
    "even-lion": ({"zero": 1, "partition": "even"}, Lion),
    "tp-adagrad": ({"tp": 2}, optim.Adagrad),
}
"""Version 0.1.0 ran `trained(case, 2)` on two ranks, and each saved its `optimizer.state_dict()`."""


def lopsided():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def trained(case, steps, model=None, is_parallel=True, state=None):
    (strategy, make), batch = PER_RANK[case], torch.linspace(-1, 1, 18, dtype=torch.float64).view(3, 6)
    model = model or lopsided()
    model = autopar.compile(model, strategy, example_inputs=batch) if is_parallel else model
    optimizer = make(model.parameters())
    if state:
        optimizer.load_state_dict(state)
    for _ in range(steps):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def resume_per_rank_files(case):
    def resumed(rank):
        state = torch.load(FILES / "per_rank_optimizer" / f"{case}-{rank}.pt")
        return trained(case, 2, trained(case, 2, is_parallel=False)[0], state=state)[0]

    expected = trained(case, 4, is_parallel=False)[0].state_dict()
    assert_same(autopar.full_state_dict(resumed(dist.get_rank())), dict(expected), 1e-9)
    with pytest.raises(autopar.AutoparError, match="one per rank"):
        resumed(0)


@pytest.mark.parametrize("case", sweep(PER_RANK, ["auto-adamw", "even-lion"]))
def test_per_rank_files_resume_on_their_own_ranks_only(ranks, case):
    ranks.run(2, resume_per_rank_files, case)
