"""Each pass is compared with the original model, and the first wrong one is named with its module and line."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist

from autopar import Pass, Strategy
from autopar.passes.order import PASSES
from autopar.verification.check import check_rank
from tests.support.marks import sweep
from tests.support.zoo import HIDDEN, ZOO, GptBlock, Mlp, Workload

aten = torch.ops.aten
SPLIT = Strategy(tp=2, sequence_parallel=True, zero=3)


def hidden_states(size, length):
    return {"x": torch.randn(size, length, HIDDEN, dtype=torch.float64)}


MODELS = {"block": Workload(GptBlock, hidden_states), **ZOO}


def check(workload, strategy, passes=(), **options):
    return check_rank(workload.model(**options), strategy, workload.batch(), passes)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(i for i, line in enumerate(lines) if words in line)}"


@pytest.mark.parametrize("name", sweep(MODELS, quick=["block"]))
def test_tensor_and_sequence_parallel_zero_3_agree_with_dropout_pinned(ranks, name):
    strategy = Strategy(zero=3) if name == "resnet" else SPLIT
    report = ranks.run(4, check, MODELS[name], strategy, dropout=0.1)[0]
    assert report.ok, report
    assert "dropout keeps every element" in str(report)
    assert "not checked" not in str(report)


AXES = {
    "ep": Strategy(ep=2, zero=3),
    "cp": Strategy(cp=2, tp=2, skip_padding=True),
    "zero_bubble": Strategy(pp=2, ep=2, zero=1, schedule="zero_bubble", micro_batches=2),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", AXES)
def test_experts_context_and_zero_bubble_agree(ranks, name):
    report = ranks.run(4, check, ZOO["llama" if name == "cp" else "mixtral"], AXES[name], deadline=300)[0]
    assert report.ok, report
    changed = {"ep": "expert_parallel", "cp": "context_parallel"}.get(name, name)
    assert "gradients" in next(line for line in str(report).splitlines()[1:] if changed in line)


def scale(target, module, only_rank, graph_module, facts):
    graph = graph_module.graph
    node = next(each for each in facts if each.target == getattr(aten, target).default and facts[each].module == module)
    with graph.inserting_after(node):
        scaled = graph.call_function(aten.mul.Tensor, (node, 1.001 if only_rank in (None, dist.get_rank()) else 1))
    node.replace_all_uses_with(scaled, lambda reader: reader is not scaled)


def check_scaled(after, target, module, only_rank=None):
    return check(ZOO["nanogpt"], SPLIT, [Pass("wrong", after, partial(scale, target, module, only_rank))])


def check_scaled_mlp(after, target):
    return check(ZOO["mlp"], Strategy(zero=3), [Pass("wrong", after, partial(scale, target, "", None))])


@pytest.mark.parametrize(
    ("after", "target", "phase"),
    [("capture", "tanh", "forward"), ("bucket_communication", "tanh_backward", "backward")],
)
def test_a_wrong_pass_is_named_with_its_phase_and_line(ranks, after, target, phase):
    report = ranks.run(2, check_scaled_mlp, after, target)[0]
    assert not report.ok
    assert f"pass wrong, in {phase}" in str(report)
    assert line_of(Mlp.hidden, "tanh") in str(report)


@pytest.mark.wide
@pytest.mark.parametrize("after", [each.name for each in PASSES])
@pytest.mark.parametrize(("target", "phase"), [("gelu", "forward"), ("gelu_backward", "backward")])
def test_a_wrong_pass_is_traced_to_its_module_under_tensor_parallelism(ranks, after, target, phase):
    report = ranks.run(4, check_scaled, after, target, "blocks.1.mlp.1")[0]
    assert not report.ok
    for words in (f"pass wrong, in {phase}", "module  blocks.1.mlp.1\n", line_of(GptBlock.forward, "self.mlp(")):
        assert words in str(report)


@pytest.mark.wide
def test_a_pass_that_is_wrong_on_one_rank_is_found(ranks):
    report = ranks.run(2, check_scaled, "sequence_parallel", "gelu", "blocks.0.mlp.1", 1)[0]
    assert "module  blocks.0.mlp.1\n" in str(report)


class DiffersWhenTraced(Mlp):
    def hidden(self, x):
        return super().hidden(2 * x if torch.compiler.is_compiling() else x)


class KeepsState(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(7)

    def forward(self, x):
        hidden = self.norm(self.hidden(x))
        self.penalty = hidden.square().mean()
        return self.head(hidden + torch.randn_like(hidden))


def test_a_trace_that_differs_from_eager_is_blamed_on_capture(ranks):
    report = ranks.run(1, check, Workload(DiffersWhenTraced), Strategy())[0]
    assert "pass capture, in forward.\n  module  first\n" in str(report)


def differentiable_features(size, length):
    return {"x": ZOO["mlp"].inputs(size, length)["x"].requires_grad_()}


def test_buffers_stored_losses_noise_and_input_gradients_agree(ranks):
    report = ranks.run(2, check, Workload(KeepsState, differentiable_features), Strategy(zero=2, partition="even"))[0]
    assert report.ok, report


def check_in_bf16():
    batch = {"x": ZOO["mlp"].batch()["x"].float()}
    return check_rank(
        ZOO["mlp"].model(dropout=0.1).float(), Strategy(zero=3, precision="bf16", recompute="full"), batch
    )


def test_mixed_precision_and_recompute_agree_with_autocast(ranks):
    report = ranks.run(2, check_in_bf16)[0]
    assert report.ok, report
    assert "under autocast" in str(report)


PIPELINED = Strategy(pp=2, schedule="interleaved", zero=2)


@pytest.mark.parametrize("name", sweep(["nanogpt", "t5", "resnet"], []))
def test_a_pipeline_agrees_after_every_pass(ranks, name):
    report = ranks.run(4, check, ZOO[name], PIPELINED)[0]
    assert report.ok and "not checked" not in str(report), report


def scale_if_here(target, module, graph_module, facts):
    if any(facts[each].module == module and each.target == getattr(aten, target).default for each in facts):
        scale(target, module, None, graph_module, facts)


def check_scaled_stage(target):
    return check(
        ZOO["nanogpt"], PIPELINED, [Pass("wrong", "pipeline_split", partial(scale_if_here, target, "blocks.1.mlp.1"))]
    )


@pytest.mark.parametrize("target", sweep(["gelu", "gelu_backward"], ["gelu_backward"]))
def test_a_wrong_pass_is_traced_to_its_module_across_pipeline_stages(ranks, target):
    report = str(ranks.run(2, check_scaled_stage, target)[0])
    assert "pass wrong" in report and "blocks.1.mlp.1" in report
