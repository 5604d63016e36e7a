"""Long masked attention on a CPU makes no square tensor, and equals the reference for any pattern."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.ir.facts import facts, tensor_types
from tests.support.marks import sweep
from tests.support.reference import assert_close, check_training, sgd, train_step
from tests.support.zoo import CASTS_TO_FLOAT32, Workload

LENGTH = 800
SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def decoder():
    import transformers

    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=300, use_cache=False)
    return transformers.MistralForCausalLM(config)


def encoder():
    import transformers

    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **dropouts, max_position_embeddings=1024))


def both():
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=32, d_model=128, dropout=0.0, **stacks)
    )


def padded(size, length):
    """One row is padded on the left and has a hole, and the other on the right. A padded position has a label."""
    ids, (left, right) = torch.randint(3, 32, (2, LENGTH)), torch.randint(1, 600, (2,))
    positions = torch.arange(LENGTH)
    mask = torch.stack(((positions >= left) & (positions // 10 != 70), positions < right))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(positions % 3 == 0, -100)}


def packed(size, length):
    ids, (first, second) = torch.randint(3, 32, (2, LENGTH)), torch.randint(1, 390, (2,)).tolist()
    rows = [(first, second, LENGTH - first - second), (LENGTH - first, first)]
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in rows])
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


WORKLOADS = {
    "packed": (decoder, packed),
    "padded": (decoder, padded),
    "encoder": (encoder, padded),
    "both": (both, padded),
}
STRATEGIES = {
    "zero3": {"zero": 3},
    "recompute": {"zero": 1, "recompute": "full"},
    "tp": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2, "micro_batches": 2},
}


def train_without_squares(run):
    optimizer = sgd(run.model.parameters())
    for step in range(2):
        for rank in run.turns():
            run.record("loss", train_step(run, run.batch(step, rank)))
        run.update(optimizer)
    if run.is_parallel:
        nodes = [node for each in run.model.graphs.values() for node in each.graph.nodes if "facts" in node.meta]
        sizes = run.model._engine.explanation.outcomes[0].program.hints
        shapes = [each.shape for node in nodes for each in tensor_types(facts(node).value)]
        assert not [each for each in shapes if [sizes.get(size, size) for size in each[-2:]] == [LENGTH, LENGTH]]
        assert len(run.model._engine._compiled) == 1


CASES = [(name, strategy) for name in WORKLOADS for strategy in STRATEGIES]


@pytest.mark.parametrize(("name", "strategy"), sweep(CASES, [("packed", "recompute"), ("padded", "zero3")]))
def test_any_pattern_equals_the_reference_in_one_trace(ranks, name, strategy):
    workload = Workload(*WORKLOADS[name], tolerance=CASTS_TO_FLOAT32)
    ranks.run(2, check_training, workload, STRATEGIES[strategy], train_without_squares)


class Masked(nn.Linear):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(super().forward(x), x, x, mask)


def test_a_given_mask_per_head_with_rows_that_see_nothing():
    plain, x = Masked(96, 96).double(), torch.randn(1, 2, LENGTH, 96, dtype=torch.float64, requires_grad=True)
    mask = (torch.rand(1, 2, LENGTH, LENGTH) < 0.5).triu(100)
    mask[:, :, 256:512] = False
    expected = plain(x, mask)
    output = (model := autopar.compile(plain))(x, mask)
    assert "attention in blocks" in model.explain()
    assert_close(
        (output, *torch.autograd.grad(output.square().sum(), x)),
        (expected, *torch.autograd.grad(expected.square().sum(), x)),
    )
