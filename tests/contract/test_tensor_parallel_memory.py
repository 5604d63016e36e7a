import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.support import zoo
from tests.support.decoder import Block
from tests.support.marks import sweep
from tests.support.zoo import HEADS, HIDDEN, MLP_WIDTH

# By path, because FairScale installs a package named `benchmarks` that hides ours.
PEAK_MEMORY = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peak_memory.py"))
counting_on_all_threads, highest_total_bytes = (
    PEAK_MEMORY["counting_on_all_threads"],
    PEAK_MEMORY["highest_total_bytes"],
)

encoder_layer = partial(nn.TransformerEncoderLayer, HIDDEN, HEADS, MLP_WIDTH, batch_first=True)
BLOCKS = {
    "gated": Block,
    "gpt with dropout": partial(zoo.GptBlock, 0.1),
    "post-norm": partial(encoder_layer, dropout=0.0),
    "pre-norm": partial(encoder_layer, dropout=0.0, norm_first=True),
}


class Stack(nn.Module):
    """The first block's input is an activation that every rank computes whole, and the last one's output is reduced."""

    def __init__(self, kind: str, depth: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(BLOCKS[kind]() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x + 1).sum()


def kept_bytes(kind, depth, strategy):
    """What forward leaves allocated for backward, in the original model if there is no strategy."""
    model, x = Stack(kind, depth), torch.randn(4, 32, HIDDEN, requires_grad=True)
    if strategy:
        model = autopar.compile(model, strategy, example_inputs=x)
    with counting_on_all_threads():
        before_bytes = highest_total_bytes(lambda: None)
        loss = model(x)
        dist.barrier()
        after_bytes = highest_total_bytes(lambda: None)
        loss.backward()
        dist.barrier()
    return after_bytes - before_bytes


def share_of_activations(kind, depth):
    # Eager dropout keeps its masks as floats and a compiled one as booleans, which would flatter the split.
    unsplit = {"zero": 0} if "dropout" in kind else None
    split = {"tp": dist.get_world_size(), "sequence_parallel": True}
    return kept_bytes(kind, depth, split) / kept_bytes(kind, depth, unsplit)


CASES = [(kind, depth, tp) for kind in BLOCKS for depth, tp in ((1, 2), (1, 4), (3, 2))]


@pytest.mark.parametrize(("kind", "depth", "tp"), sweep(CASES, [("gated", 1, 2), ("post-norm", 1, 4)]))
def test_sequence_parallel_blocks_keep_their_share_of_the_activations(ranks, kind, depth, tp):
    shares = ranks.run(tp, share_of_activations, kind, depth)
    assert shares == pytest.approx([1 / tp] * tp, rel=0.1)
