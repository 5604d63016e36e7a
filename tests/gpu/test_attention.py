"""What reaches the fused attention kernels."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.kernels import split as split_kernels
from autopar.kernels.attention_cuda import aligned_rows
from tests.gpu.compiling import check_aligned, compiled, run_emitted
from tests.gpu.fake_cuda import KERNELS
from tests.support.marks import sweep
from tests.support.reference import check_training
from tests.support.zoo import HEADS, HIDDEN, ZOO, GptBlock, Workload, tokens


def hidden_states(size, length):
    return {"x": torch.randn(size, length, HIDDEN, dtype=torch.float64)}


class Checkpointed(nn.Sequential):
    def __init__(self, is_reentrant, dropout):
        super().__init__(nn.Linear(HIDDEN, HIDDEN), GptBlock(dropout), GptBlock(dropout))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        first, *blocks = self
        x = first(x)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return x


def check_log_sum_exp(is_reentrant, dropout, recompute):
    model, batch = Checkpointed(is_reentrant, dropout), {"x": torch.randn(3, 7, HIDDEN)}
    (stage,) = compiled(model, batch, recompute=recompute)
    backwards = [node for node in stage.program.nodes if ops.name_of(node).endswith("attention_backward")]
    assert len(backwards) == 2
    for node in backwards:
        forward = ops.operand(ops.argument(node, "logsumexp"))
        assert ops.argument(forward, "compute_log_sumexp", True), f"{node} reads a buffer that {forward} never wrote"
    return {each.kernel for each in run_emitted(stage.program)}


CHECKPOINTS = list(product(KERNELS, (True, False), (0.0, 0.1), ("none", "selective")))
QUICK = [("efficient", True, 0.0, "none"), ("cudnn", True, 0.1, "selective"), ("flash", False, 0.1, "selective")]


@pytest.mark.wide
@pytest.mark.parametrize(("kernel", "is_reentrant", "dropout", "recompute"), sweep(CHECKPOINTS, QUICK))
def test_backward_of_a_checkpointed_block_gets_its_log_sum_exp(gpus, kernel, is_reentrant, dropout, recompute):
    assert gpus.run(1, check_log_sum_exp, is_reentrant, dropout, recompute, kernel=kernel) == [{kernel}]


def llama_attention(extra):
    batch = tokens(3, 7)
    mask = torch.ones_like(batch["input_ids"])
    extras = {
        "no mask": {},
        "full mask": {"attention_mask": mask},
        "no cache": {"use_cache": False},
        "full mask, no cache": {"attention_mask": mask, "use_cache": False},
        "padding": {"attention_mask": mask.tril(4)},
        "packing": {"position_ids": (torch.arange(7) % 4).expand(3, 7), "use_cache": False},
    }
    (stage,) = compiled(ZOO["llama"].model().float(), batch | extras[extra])
    return set(run_emitted(stage.program))


@pytest.mark.parametrize(
    "extra", sweep(["no mask", "full mask", "no cache", "full mask, no cache"], ["full mask, no cache"])
)
def test_an_unpadded_batch_reaches_the_flash_kernel_causal_and_with_grouped_keys(gpus, extra):
    (calls,) = gpus.run(1, llama_attention, extra)
    assert {each.is_backward for each in calls} == {False, True}
    for each in calls:
        assert (each.kernel, each.is_causal, each.has_bias) == ("flash", True, False)
        assert (each.query_heads, each.key_heads) == (8, 4)


@pytest.mark.parametrize("extra", sweep(["padding", "packing"], ["padding"]))
def test_a_padded_or_packed_batch_keeps_its_mask(gpus, extra):
    (calls,) = gpus.run(1, llama_attention, extra)
    assert calls and all(each.has_bias for each in calls)


class Alibi(nn.Module):
    """One bias per head for all layers and samples. The model aligns it itself, or leaves that to torch."""

    def __init__(self, aligns=False):
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(HIDDEN, 3 * HIDDEN) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))
        self.slopes, self.aligns = nn.Parameter(torch.rand(HEADS, 1, 1)), aligns

    def forward(self, x):
        size, length, _ = x.shape
        positions = torch.arange(length, device=x.device)
        bias = -self.slopes * (positions - positions[:, None]).abs()
        if self.aligns:
            bias = F.pad(bias, (0, 16 - length))[..., :length]
        for qkv, projection in zip(self.qkv, self.projections, strict=True):
            heads = (each.view(size, length, HEADS, -1).transpose(1, 2) for each in qkv(x).chunk(3, -1))
            attended = F.scaled_dot_product_attention(*heads, bias.expand(size, -1, -1, -1))
            x = x + projection(attended.transpose(1, 2).reshape(size, length, HIDDEN))
        return x


def run_alibi(aligns, is_trained, fields):
    model = Alibi(aligns)
    model.slopes.requires_grad_(is_trained)
    (stage,) = compiled(model, {"x": torch.randn(3, 7, HIDDEN)}, precision=None, **fields)
    calls = run_emitted(stage.program)
    assert calls and all(each.kernel == "efficient" and each.has_bias for each in calls)
    copies = [facts(node).value.shape for node in stage.program.calls(split_kernels.take)]
    return [each for each in copies if len(each) == 4 and each[0] != 1]


MOVES = {
    "tp": {"tp": 2},
    "sequence": {"tp": 2, "sequence_parallel": True, "recompute": "full"},
    "pp": {"pp": 2},
    "offload": {"zero": 3, "offload": "cpu", "recompute": "full"},
}
BIASES = list(product(MOVES, (False, True), (False, True)))


@pytest.mark.parametrize(("move", "aligns", "is_trained"), sweep(BIASES, [("tp", False, True), ("pp", True, False)]))
def test_a_bias_that_is_split_or_sent_stays_aligned(gpus, move, aligns, is_trained):
    copies_per_sample = gpus.run(2, run_alibi, aligns, is_trained, MOVES[move], kernel="efficient")
    assert copies_per_sample == [[], []]


def test_a_padded_and_broadcast_bias_is_split_like_the_reference(ranks):
    workload = Workload(PaddedAlibi, hidden_states)
    ranks.run(2, check_training, workload, {"tp": 2, "sequence_parallel": False})


class PaddedAlibi(Alibi):
    def __init__(self):
        super().__init__(aligns=True)


BASE = torch.randn(3, 4, 5, 16)


@pytest.mark.parametrize(
    "bias",
    [BASE[..., :7].contiguous(), BASE[..., 1:9], BASE[..., :8].mT, BASE[:1, :, :1, :7].clone().expand(3, 4, 5, 7)],
    ids=["dense", "offset", "transposed", "broadcast"],
)
def test_aligning_a_bias_keeps_its_values_and_writes_out_no_repeats(bias):
    aligned = aligned_rows(bias)
    check_aligned(aligned)
    assert torch.equal(aligned, bias)
    assert [each == 0 for each in aligned.stride()] == [each == 0 for each in bias.stride()]
    assert aligned_rows(aligned) is aligned
