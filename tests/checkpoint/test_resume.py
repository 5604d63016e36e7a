"""Any strategy continues the curve of any other."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import autopar
from tests.checkpoint.job import Job, assert_same
from tests.support.marks import sweep

STEPS = 4
LAYOUTS = {
    "one": (1, {}),
    "zero0": (2, {}),
    "zero1": (2, {"zero": 1, "partition": "construction"}),
    "zero2 even": (2, {"zero": 2, "partition": "even"}),
    "zero3": (3, {"zero": 3, "partition": "construction"}),
    "zero3 even": (4, {"zero": 3, "partition": "even"}),
    "hybrid": (4, {"zero": 3, "shard_size": 2, "partition": "construction"}),
    "tp": (2, {"tp": 2}),
    "uneven tp": (3, {"tp": 3}),
    "tp zero1 even": (4, {"tp": 2, "zero": 1, "partition": "even"}),
    "pp": (2, {"pp": 2}),
    "pp zero2": (4, {"pp": 2, "zero": 2, "partition": "construction"}),
    "disk": (2, {"zero": 3, "offload": "disk", "partition": "construction"}),
    "cpu": (2, {"zero": 1, "offload": "cpu", "partition": "even"}),
}
NAMES = list(LAYOUTS)
ROW_27 = [("zero3 even", each, "adamw", 2) for each in ("zero3", "tp", "one")] + [("zero1", "zero0", "adamw", 0)]
PER_TENSOR = [
    (*pair, name, 2)
    for name in ("adafactor", "transformers", "muon")
    for pair in (("tp", "zero2 even"), ("zero3", "tp zero1 even"), ("cpu", "uneven tp"), ("pp", "disk"))
]
CASES = [
    *ROW_27,
    *PER_TENSOR,
    *((each, NAMES[index - 3], "adamw", 2) for index, each in enumerate(NAMES)),
    *(("tp zero1 even", "zero2 even", name, 2) for name in ("sgd", "nadam", "fused", "adagrad")),
    *((each, "zero3 even", "adagrad", 0) for each in ("tp zero1 even", "zero3")),
]


def start(strategy, optimizer, steps, path):
    job = Job(strategy, optimizer)
    job.train(steps)
    job.save(path)


def resume(strategy, optimizer, path):
    job = Job(strategy, optimizer, seed=1)
    job.load(path)
    return job.train(STEPS - job.step), job.state()


@pytest.mark.parametrize(
    ("saver", "loader", "optimizer", "steps"), sweep(CASES, [ROW_27[0], ROW_27[1], ROW_27[3], PER_TENSOR[0]])
)
def test_resumed_run_follows_the_uninterrupted_one(ranks, tmp_path, saver, loader, optimizer, steps):
    reference = Job(None, optimizer)
    losses = reference.train(STEPS)
    ranks.run(LAYOUTS[saver][0], start, LAYOUTS[saver][1], optimizer, steps, tmp_path)
    results = ranks.run(LAYOUTS[loader][0], resume, LAYOUTS[loader][1], optimizer, tmp_path)
    assert_same(np.mean([each for each, _ in results], 0).tolist(), losses[steps:], 1e-9)
    for _, state in results:
        assert_same(state, reference.state(), 1e-9)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed_by_rank():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())


def rewind(strategy, path):
    job = Job(strategy, dropout=0.3)
    seed_by_rank()
    job.train(2)
    job.model.shift.add_(job.model.dp_rank)
    job.save(path, background=True, rank=dist.get_rank())
    expected = job.train(2), draws(), job.state(), job.model.shift.clone()
    for each in (job, Job(strategy, seed=1, dropout=0.3)):
        assert each.load(path)["rank"] == dist.get_rank()
        assert_same((each.train(2), draws(), each.state(), each.model.shift), expected)


REWOUND = [{"zero": 3}, {"zero": 1, "precision": "bf16"}, {"zero": 3, "precision": "bf16", "offload": "disk"}]


@pytest.mark.parametrize("strategy", sweep([*REWOUND, {"tp": 2}, {"pp": 2}], REWOUND[:1]), ids=str)
def test_same_layout_resumes_to_the_bit_with_dropout(ranks, tmp_path, strategy):
    ranks.run(2, rewind, strategy, tmp_path)


def save_streams(path):
    job = Job({})
    seed_by_rank()
    random.seed(5)
    job.save(path)
    return draws()


def load_streams(strategy, path):
    Job(strategy).load(path)
    return draws()


def test_other_layout_keeps_replicas_apart_and_their_ranks_alike(ranks, tmp_path):
    saved = ranks.run(2, save_streams, tmp_path)
    assert ranks.run(2, load_streams, {"tp": 2}, tmp_path) == [saved[0]] * 2
    more = ranks.run(4, load_streams, {}, tmp_path)
    assert more[:2] == saved
    assert [len(set(each)) for each in zip(*more, strict=True)] == [4, 1, 4]


def continue_a_single_process(strategy, optimizer):
    plain, job = Job(None, optimizer), Job(strategy, optimizer, seed=1)
    plain.train(2)
    job.model.load_state_dict(plain.model.state_dict())
    job.optimizers[0].load_state_dict(copy.deepcopy(plain.optimizers[0].state_dict()))
    job.scheduler.load_state_dict(plain.scheduler.state_dict())
    job.step = 2
    assert_same(job.state(), plain.state(), 1e-9)
    plain.train(2)
    job.train(2)
    assert_same(job.state(), plain.state(), 1e-9)
    whole = autopar.full_optimizer_state_dict(job.model, job.optimizers[0], rank0_only=True)
    assert whole.get("param_groups") == (None if dist.get_rank() else plain.optimizers[0].state_dict()["param_groups"])


WHOLE = [("zero2 even", "adamw"), ("tp zero1 even", "sgd"), ("zero3", "adafactor"), ("pp", "adamw"), ("disk", "adamw")]
WHOLE += [("tp zero1 even", "adafactor"), ("cpu", "transformers")]


@pytest.mark.parametrize(("layout", "optimizer"), sweep(WHOLE, WHOLE[:1]))
def test_optimizer_takes_and_gives_single_process_state(ranks, layout, optimizer):
    ranks.run(LAYOUTS[layout][0], continue_a_single_process, LAYOUTS[layout][1], optimizer)


class Average:
    def __init__(self, model):
        self.weights = {name: each.detach().clone() for name, each in model.named_parameters()}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = state


def save_average(path):
    job = Job({"zero": 3, "partition": "even"})
    job.save(path, average=Average(job.model))


def load_average(path):
    job = Job({"zero": 3, "partition": "construction"}, seed=1)
    job.load(path, average=(average := Average(job.model)))
    for name, each in job.model.named_parameters():
        assert type(average.weights[name]) is type(each.detach())
        assert average.weights[name].tolist() == each.tolist()


def test_sharded_tensors_in_extra_are_resharded(ranks, tmp_path):
    ranks.run(2, save_average, tmp_path)
    ranks.run(3, load_average, tmp_path)
