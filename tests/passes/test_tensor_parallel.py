from collections import Counter
from functools import cache

import pytest
import sympy
import torch
from torch import fx, nn

from autopar import AutoparError
from autopar.ir import ops
from autopar.ir.facts import Phase, facts
from autopar.ir.program import Program
from autopar.ir.specialise import specialise
from tests.passes.programs import after_passes, from_zoo, resolved, traced
from tests.support.decoder import ATTENTIONS, HEAD_SIZE, Block, MergedRows, ResidualMlp, decoder, many_activations
from tests.support.marks import sweep
from tests.support.zoo import HIDDEN, LAYERS, MLP_WIDTH, VOCABULARY

TOKENS = 3 * 7
TENSOR_STARTS = (ops.start_all_reduce, ops.start_all_gather, ops.start_reduce_scatter)


def split(program: Program, tp: int, sequence_parallel: bool = False) -> Program:
    """Rank 0's program, which has the larger part of whatever does not divide."""
    local = after_passes(program, tp, tp=tp, sequence_parallel=sequence_parallel)
    return specialise(local, local.expected_results)


def matrix_share(original: Program, local: Program) -> float:
    pairs = [each for each in zip(original.parameters, local.parameters, strict=True) if len(each[0].shape) > 1]
    return sum(own.numel for _, own in pairs) / sum(whole.numel for whole, _ in pairs)


def activation_collectives(program: Program, phase: Phase) -> Counter[str]:
    """The collectives of tensors that grow with the batch and are at least as large as its hidden states."""

    def is_activation(node: fx.Node) -> bool:
        numel = sympy.sympify(facts(node).value.numel)
        return bool(numel.free_symbols) and bool(numel.subs(program.hints) >= TOKENS * HIDDEN)

    starts = [node for node in program.phase(phase) if node.target in TENSOR_STARTS]
    return Counter(
        ops.name_of(node).removeprefix("start_")
        for node in starts
        if is_activation(node) or is_activation(ops.operand(node))
    )


def explanation(program: Program, tp: int = 2) -> str:
    return "\n".join(
        map(str, resolved(program, tp, tp=tp, sequence_parallel=False).settled.decisions["tensor_parallel"])
    )


@cache
def variant(name: str) -> Program:
    workload = decoder(**ATTENTIONS[name])
    return traced(workload.model(), **workload.batch())


def on_hidden_states(model: nn.Module) -> Program:
    return traced(nn.Sequential(model), input=torch.randn(3, 7, HIDDEN, requires_grad=True))


# Besides attention and MLP: each embedding forward; the head and an encoder's output backward.
SUMS = dict.fromkeys(("gpt2", "llama", "bert", "nanogpt"), (2 * LAYERS + 1, 2 * LAYERS + 1))
SUMS |= {"t5": (5 * LAYERS + 2, 5 * LAYERS + 2), "vit": (2 * LAYERS, 2 * LAYERS)}
# The first attention's input needs no gradient.
SUMS |= {"transformer_encoder": (2 * LAYERS, 2 * LAYERS - 1), "lora_llama": (2 * LAYERS + 1, 2 * LAYERS)}
MODELS = sweep([(name, tp) for name in SUMS for tp in (2, 4)], [("nanogpt", 4), ("llama", 2)])


@pytest.mark.parametrize(("name", "tp"), MODELS)
def test_a_rank_holds_its_share_and_each_region_has_one_sum_each_way(name, tp):
    local = split(from_zoo(name), tp)
    assert matrix_share(from_zoo(name), local) <= 1.1 / tp
    for phase, count in zip(("forward", "backward"), SUMS[name], strict=True):
        assert activation_collectives(local, phase) == {"all_reduce": count}


@pytest.mark.parametrize(("name", "tp"), MODELS)
def test_sequence_parallelism_turns_each_sum_into_a_pair(name, tp):
    local = split(from_zoo(name), tp, sequence_parallel=True)
    forward, backward = SUMS[name]
    # A model with a head but no embedding starts and ends with a gather.
    gathers = forward + (name == "vit")
    assert activation_collectives(local, "forward") == {"reduce_scatter": forward, "all_gather": gathers}
    found = activation_collectives(local, "backward")
    assert found.keys() == {"reduce_scatter", "all_gather"}
    assert found["reduce_scatter"] == backward
    # One gather of the gradient and one of the saved input per region, and one for what made the first input.
    assert found["all_gather"] <= 2 * forward + 2


def test_the_gradient_sums_of_replicated_weights_share_one_collective():
    local = split(from_zoo("nanogpt"), 2, sequence_parallel=True)
    shapes = [facts(node).value.shape for node in local.calls(ops.start_all_reduce) if facts(node).phase == "backward"]
    vectors = 2 * (2 * LAYERS + 1) + 2 * LAYERS  # Each norm's weight and bias, and each region's last bias.
    assert [shape for shape in shapes if len(shape) == 1] == [(vectors * HIDDEN,)]


@pytest.mark.parametrize(("by_position", "sequence_parallel"), [(False, False), (True, True)])
def test_the_graph_never_holds_whole_logits(by_position, sequence_parallel):
    workload = decoder(by_position=by_position, loss={"label_smoothing": 0.1})
    local = split(traced(workload.model(), **workload.batch()), 2, sequence_parallel)
    assert local.calls(ops.split_result)
    assert not [node for node in local.nodes if VOCABULARY in getattr(facts(node).value, "shape", ())]


@pytest.mark.parametrize("name", sweep(ATTENTIONS, ["fused unequal", "two key heads", "one key head, fused"]))
def test_attention_variants_keep_the_layout(name):
    local = split(variant(name), 4)
    assert matrix_share(variant(name), local) <= 1.1 / 4
    assert local.parameters[[each.name for each in local.parameters].index("block.attention.output.weight")].shape == (
        HIDDEN,
        ATTENTIONS[name].get("heads", 4) * HEAD_SIZE // 4,
    )
    assert activation_collectives(local, "forward") == activation_collectives(local, "backward") == {"all_reduce": 3}


def test_a_shared_key_head_is_gathered_before_it_is_repeated():
    program = variant("one key head, fused")
    gathers = [node for node in split(program, 2).calls(ops.start_all_gather) if "attention" in facts(node).module]
    assert [(facts(node).phase, facts(node).value.shape[2:]) for node in gathers] == [("forward", (HEAD_SIZE,))] * 2
    assert "activations gathered: block.attention" in explanation(program)


def test_cross_attention_that_cuts_one_packed_weight_is_split():
    target, memory = (torch.randn(length, 3, HIDDEN, requires_grad=True) for length in (7, 9))
    local = split(traced(nn.TransformerDecoderLayer(HIDDEN, 4, MLP_WIDTH), tgt=target, memory=memory), 2)
    assert not local.calls(ops.start_all_gather)
    assert activation_collectives(local, "forward") == {"all_reduce": 3}
    assert activation_collectives(local, "backward") == {"all_reduce": 4}  # The memory's gradient comes on top.


def test_widths_are_split_rather_than_the_hidden_dimension():
    local = split(on_hidden_states(nn.Sequential(ResidualMlp(8), ResidualMlp(8))), 2)
    assert [each.shape for each in local.parameters if len(each.shape) > 1] == [(4, HIDDEN), (HIDDEN, 4)] * 2


def test_ops_that_leave_the_width_alone_do_not_stop_a_split():
    local = split(on_hidden_states(ResidualMlp(MLP_WIDTH, many_activations)), 2)
    assert activation_collectives(local, "forward") == activation_collectives(local, "backward") == {"all_reduce": 1}


def test_the_sequence_is_found_where_a_block_works_on_merged_rows():
    local = split(on_hidden_states(nn.Sequential(Block(), MergedRows(MLP_WIDTH))), 2, sequence_parallel=True)
    assert activation_collectives(local, "forward") == {"reduce_scatter": 3, "all_gather": 3}


def test_the_explanation_names_what_stayed_replicated_and_why():
    model = nn.Sequential(Block(), ResidualMlp(4, lambda x: x.sort(-1).values), nn.LayerNorm(HIDDEN))
    lines = [line for line in explanation(on_hidden_states(model)).splitlines() if line.startswith("replicated")]
    assert any("up.weight" in line and "sort has no sharding rule" in line for line in lines)
    assert any("attention_norm.weight" in line and "vectors" in line for line in lines)


@pytest.mark.parametrize(
    ("heads", "eager", "tp", "message"),
    [
        ((8,), False, 3, r"tp=3 does not divide the 8 attention heads of 0\.0\.attention\. Use tp=1, 2, 4 or 8\."),
        ((6,), True, 4, r"the 6 attention heads .* Use tp=1, 2, 3 or 6\."),
        ((12, 8), False, 8, r"the 12 attention heads .* Use tp=1, 2 or 4\."),
        ((4, 3), True, 2, r"the 3 attention heads of 0\.1\.attention\. Use tp=1\."),
    ],
)
def test_an_impossible_degree_is_refused_with_those_that_work(heads, eager, tp, message):
    program = on_hidden_states(nn.Sequential(*(Block(heads=each, eager=eager) for each in heads)))
    with pytest.raises(AutoparError, match=message):
        split(program, tp)
