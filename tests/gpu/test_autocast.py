"""CUDA's autocast casts at other places than the CPU's. The passes and the planner must know them."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.ir import ops
from autopar.ir.facts import facts, tensor_types
from autopar.kernels import loss as loss_kernels
from autopar.planner.workload import Workload
from tests.contract.test_chunked_loss import SHAPE, Lm
from tests.gpu.compiling import captured, compiled, run_emitted
from tests.gpu.test_attention import Checkpointed
from tests.support.marks import sweep
from tests.support.zoo import HIDDEN, ZOO, padded_tokens


def chunked_losses():
    (stage,) = compiled(Lm(shifts=True), padded_tokens(**SHAPE))
    run_emitted(stage.program)
    softmaxes = [node for node in stage.program.nodes if "softmax" in ops.name_of(node)]
    return len(stage.program.calls(loss_kernels.chunked_cross_entropy)), len(softmaxes)


def test_the_loss_is_chunked_although_a_cast_follows_the_log_softmax(gpus):
    assert gpus.run(1, chunked_losses) == [(1, 0)]


class ByHand(nn.Module):
    """Norms, attention, an activation and a loss on 16-bit values, written out in single ops."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 11)

    def forward(self, x, labels):
        x = self.first(x)
        x = x.softmax(-1) * x.exp() + F.softplus(x) + x**3 + torch.rsqrt(x) + x.sum(-1, keepdim=True) + self.norm(x)
        logits = self.head(x)
        return F.cross_entropy(logits.mT, labels) + logits.logsumexp(-1).mean()


def model_and_batch(name):
    features = {"x": torch.randn(2, 7, HIDDEN)}
    if name == "by hand":
        return ByHand(), features | {"labels": torch.zeros(2, 7, dtype=torch.long)}
    if "checkpointed" in name:
        return Checkpointed(name == "reentrant checkpointed", 0.0), features
    return ZOO[name].model().float(), ZOO[name].batch(size=2)


def computed(program):
    """Each op that is more than a view, a cast or a constant, with its first result's type."""
    nodes = (node for node in program.nodes if node.op != "placeholder" and not ops.is_view(node))
    typed = ((ops.name_of(node), tensor_types(facts(node).value)) for node in nodes)
    return Counter((name, types[0].dtype) for name, types in typed if types and types[0].shape and name != "_to_copy")


def planned_and_real(name):
    model, batch = model_and_batch(name)
    batch = {key: each.to("meta") for key, each in batch.items()}  # A plan is for batches of any values.
    planned = Workload(model, batch, on_gpu=True).at(2, torch.bfloat16, whole=True).program
    return computed(planned), computed(captured(model, batch))


MODELS = ["by hand", "checkpointed", "reentrant checkpointed", "nanogpt", "gpt2", "bert"]


@pytest.mark.parametrize("name", sweep(MODELS, MODELS[:2]))
def test_the_planner_traces_the_ops_and_types_that_a_gpu_runs(gpus, name):
    ((planned, real),) = gpus.run(1, planned_and_real, name)
    assert planned == real
