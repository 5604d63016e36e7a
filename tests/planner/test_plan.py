from functools import cache

import pytest
import sympy
import torch
from torch import nn

import autopar
from autopar.cost_models.hardware import Cluster
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.formulas import formulas
from autopar.planner.stacks import find_stacks
from autopar.planner.workload import Workload
from autopar.strategy import Strategy
from tests.support.reference import check_training
from tests.support.zoo import HIDDEN, ZOO, GptBlock

DEPTH = 7


class Deep(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.embedding = nn.Embedding(256, HIDDEN)
        self.blocks = nn.ModuleList(GptBlock(0.0) for _ in range(depth))
        self.head = nn.Linear(HIDDEN, 256)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Counted(Deep):
    def forward(self, tokens):
        x = self.embedding(tokens)
        for index in range(DEPTH):
            x = self.blocks[index](x)
        return self.head(x).square().mean()


def on_meta(cls=Deep):
    with torch.device("meta"):
        return cls()


def tokens(size=4, length=64):
    return torch.zeros(size, length, dtype=torch.long)


@cache
def whole_workload():
    return Workload(on_meta(), tokens(), on_gpu=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"zero": 3, "partition": "even", "recompute": "full"},
        {"zero": 2, "recompute": "none", "tp": 2, "sequence_parallel": True},
        {"zero": 1, "recompute": "selective", "pp": 2, "micro_batches": 4},
        pytest.param({"zero": 0, "recompute": "selective", "precision": "bf16"}, marks=pytest.mark.wide),
        pytest.param({"zero": 1, "shard_size": 2, "recompute": "none", "micro_batches": 2}, marks=pytest.mark.wide),
        pytest.param(
            {"zero": 3, "recompute": "none", "overrides": {"blocks.[0-2]": {"zero": 2}}}, marks=pytest.mark.wide
        ),
    ],
    ids=str,
)
def test_a_few_repeated_blocks_are_priced_like_the_model_at_full_depth(fields):
    estimator = Estimator(whole_workload(), Cluster.load("4xa100-80gb"))
    strategy = with_degrees(Strategy(**{"sequence_parallel": False, "partition": "even"} | fields), 4)
    folded, whole = (estimator.estimate(strategy, 4, whole=each) for each in (False, True))
    assert folded.prediction.heaviest.program.repeats and not whole.prediction.heaviest.program.repeats
    assert 0.995 * whole.peak_bytes <= folded.peak_bytes <= 1.03 * whole.peak_bytes
    assert folded.step_seconds == pytest.approx(whole.step_seconds, rel=0.02)


def test_only_four_blocks_are_traced_and_the_model_is_left_whole():
    model = on_meta()
    traced = Workload(model, tokens(), on_gpu=False).at(4, None)
    assert [(each.path, each.depth) for each in traced.stacks] == [("blocks", DEPTH)]
    assert {each.name.split(".")[1] for each in traced.program.parameters if "blocks" in each.name} == set("0123")
    assert len(model.blocks) == DEPTH and len(traced.parameters) == len(list(model.parameters()))


def test_model_that_counts_on_its_depth_is_traced_whole():
    traced = Workload(on_meta(Counted), tokens(), on_gpu=False).at(4, None)
    assert traced.stacks == [] and traced.program.parameters == traced.parameters


def test_shared_blocks_are_not_shortened():
    assert find_stacks(nn.Sequential(*[GptBlock(0.0)] * 5)) == []


def test_plans_are_ranked_and_respect_pins_and_the_budget():
    roomy = autopar.estimate(on_meta(), {"zero": 0, "recompute": "none"}, tokens(), cluster="4xa100")
    budget = roomy.peak_bytes // 2
    plans = autopar.plan(
        on_meta(), tokens(), cluster="4xa100", global_batch=16, fixed={"tp": 1, "memory_budget": budget}
    )
    fitting = [each for each in plans if each.fits]
    assert fitting and plans[: len(fitting)] == fitting
    assert [each.step_seconds for each in fitting] == sorted(each.step_seconds for each in fitting)
    assert all(each.strategy.tp == 1 and each.fits == (each.peak_bytes <= budget) for each in plans)


@pytest.mark.wide
def test_formulas_give_the_estimate_at_another_length_and_the_longest_that_fits():
    fields = {"zero": 2, "recompute": "none", "precision": "bf16", "memory_budget": "20MB", "bucket_mb": 0.05}

    def at(length):
        return autopar.estimate(on_meta(), fields, tokens(length=length), cluster="2xa100")

    found = formulas(at(256)._estimate)  # Long enough for the chunked loss, since formulas hold decisions fixed.
    longest = found.largest("seq")
    sizes = {each: longest if each.name == "seq" else value for each, value in found.sizes.items()}
    assert float(sympy.sympify(found.peak_bytes).xreplace(sizes)) == pytest.approx(at(longest).peak_bytes, rel=0.01)
    assert at(longest).fits and not at(longest + longest // 20).fits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 0}, "global_batch"),
        ({"global_batch": 6, "fixed": {"tp": 1, "pp": 1}}, "multiple of dp"),
        ({"global_batch": 8, "fixed": {"zeor": 2}}, "Did you mean 'zero'"),
        ({"global_batch": 8, "fixed": {"tp": 3}}, "tp=3"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(autopar.AutoparError, match=message):
        autopar.plan(on_meta(), tokens(), cluster="4xa100", **options)


def test_compile_runs_a_saved_plan_unchanged(ranks, tmp_path):
    workload = ZOO["mlp"]
    best = autopar.plan(workload.model(), workload.batch(), cluster="2xcpu", global_batch=6, fixed={"tp": 1, "pp": 1})[
        0
    ]
    best.save(tmp_path / "plan.json")
    assert ranks.run(2, check_training, "mlp", str(tmp_path / "plan.json"), strategy_of) == [best.strategy] * 2


def strategy_of(run):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
    for rank in run.turns():
        run.backward(run.loss(0, rank))
    run.update(optimizer)
    return getattr(run.model, "strategy", None)


def small(width=256):
    return nn.Sequential(nn.Embedding(8, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 8))


def test_formulas_follow_a_peak_that_moves_as_the_batch_grows():
    def at(size):
        fields = {"zero": 0, "recompute": "none", "optimizer": "sgd", "memory_budget": "50MB"}
        return autopar.estimate(small(), fields, tokens(size, 4), cluster="1xa100")

    largest = formulas(at(2)._estimate).largest("batch")
    assert at(largest).fits and not at(largest + largest // 20).fits


def test_blocks_that_hide_buffers_or_all_differ_are_not_shortened():
    def stacks(change):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        for index, block in enumerate(model):
            change(block, index)
        return find_stacks(model)

    assert stacks(lambda block, index: vars(block).update(index=index, rate=index / 10))
    assert not stacks(lambda block, index: vars(block).update(window=2**index))
    assert not stacks(lambda block, index: block.register_buffer("mask", torch.empty(512, 512)))


def test_a_16_bit_model_keeps_its_own_storage():
    model = small().bfloat16()
    before = [each.data for each in model.parameters()]
    autopar.estimate(model, {"precision": "bf16", "recompute": "none"}, tokens(), cluster="1xa100")
    assert all(each.is_set_to(data) for each, data in zip(model.parameters(), before, strict=True))


def test_pinned_micro_batches_rule_out_only_the_meshes_with_too_few_samples():
    fixed = {"micro_batches": 4, "recompute": "none"}
    plans = autopar.plan(small(), tokens(), cluster="2xa100", global_batch=4, fixed=fixed)
    assert {each.strategy.dp for each in plans} == {1}


def test_a_budget_above_the_device_makes_nothing_fit():
    fields = {"recompute": "none", "memory_budget": "4000GB"}
    assert not autopar.estimate(small(), fields, tokens(), cluster="1xa100", global_batch=2**21).fits
