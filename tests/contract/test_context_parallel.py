"""Context parallelism equals the reference, by both methods and for any length."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.errors import StrategyError
from autopar.ir.op_table import flops
from autopar.ir.split import Split
from autopar.passes import context_parallel
from autopar.passes.context_parallel.methods import BY_HEADS, GATHERED
from tests.contract.test_experts import workload as mixture
from tests.passes.test_skip_padding import both, checkpointed, decoder, padded, padded_pairs
from tests.support.attending import Attending
from tests.support.marks import sweep
from tests.support.reference import check_training, sgd, train_step
from tests.support.zoo import CASTS_TO_FLOAT32, HIDDEN, TEXT_SIZES, ZOO, Workload, padded_tokens, tokens

METHODS = {"heads": BY_HEADS, "gather": GATHERED}


def mistral():
    import transformers

    config = transformers.MistralConfig(**TEXT_SIZES, num_key_value_heads=1, sliding_window=4, use_cache=False)
    return transformers.MistralForCausalLM(config)


def bloom():
    import transformers

    return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=101, hidden_size=16, n_layer=1, n_head=4))


def embeddings(size, length):
    return {"src": torch.randn(size, length, HIDDEN, dtype=torch.float64)}


def packed(size, length):
    return tokens(size, length) | {"position_ids": (torch.arange(length) % 5).expand(size, -1)}


loosely = partial(Workload, tolerance=CASTS_TO_FLOAT32)
WORKLOADS = {
    **{name: ZOO[name] for name in ("llama", "gpt2", "bert", "t5")},
    "mistral": loosely(mistral, tokens),
    "packed": loosely(partial(decoder, 101, use_cache=False), packed),
    "chunked": loosely(partial(decoder, 4000), padded),
    "bart": loosely(both, padded_pairs),
    "checkpointed": loosely(checkpointed, padded),
    **{form: Workload(partial(Attending, form), padded) for form in ("flag and mask", "masked_fill")},
    "bloom": loosely(bloom, padded_tokens),
    "nanogpt": ZOO["nanogpt"],
    "vit": ZOO["vit"],
    "gpt-oss": mixture("GptOss", padded_tokens),
}


def lengths(run, sizes=(7, 13, 3)):
    """`cp` divides none, and may exceed the last. The middle of the sequence, a rank's whole part, has no label."""
    optimizer = sgd(run.model.parameters())
    for step, length in enumerate(sizes):
        for rank in run.turns():
            batch = run.batch(step, rank, length=length)
            if step == 1 and "labels" in batch and batch["labels"].ndim == 2:
                batch["labels"] = batch["labels"].clone()
                batch["labels"][:, 4:11] = -100
            run.record("loss", train_step(run, batch))
        run.update(optimizer)
    if not run.is_parallel:
        return None
    outcomes = {each.name: each.program for each in run.model._engine.explanation.outcomes}
    whole, part = (outcomes[name] for name in ("tensor_parallel", "context_parallel"))
    sizes = run.model._engine.resolution.costs(whole).sizes
    return sum(sizes(flops(node)) for node in part.nodes) / sum(sizes(flops(node)) for node in whole.nodes)


def check_with(method, *args):
    with mock.patch.object(context_parallel, "choose_method", lambda *_: METHODS[method]):
        return check_training(*args)


CASES = [*product(list(WORKLOADS)[:5], (2, 4), METHODS), *product(list(WORKLOADS)[5:], (2,), METHODS)]


@pytest.mark.parametrize(("name", "cp", "method"), sweep(CASES, [("llama", 2, "heads"), ("gpt2", 2, "gather")]))
def test_it_equals_the_reference_and_divides_the_work(ranks, name, cp, method):
    shares = ranks.run(cp, check_with, method, WORKLOADS[name], {"cp": cp, "zero": 2}, lengths)
    assert sum(shares) < 1.1


STRATEGIES = {
    "dp": (4, {"zero": 3}),
    "unsharded": (4, {"zero": 0}),
    "recompute": (2, {"zero": 3, "recompute": "full"}),
    "offload": (2, {"zero": 3, "offload": "cpu", "recompute": "full"}),
    "skip_padding": (2, {"skip_padding": True}),
    "tp": (4, {"tp": 2, "sequence_parallel": False}),
    "sequence": (4, {"tp": 2, "sequence_parallel": True, "zero": 1}),
    "pp": (4, {"pp": 2, "micro_batches": 2}),
}


@pytest.mark.wide
@pytest.mark.parametrize(("name", "method"), list(product(STRATEGIES, METHODS)))
def test_it_composes(ranks, name, method):
    size, strategy = STRATEGIES[name]
    shares = ranks.run(size, check_with, method, ZOO["llama"], strategy | {"cp": 2}, partial(lengths, sizes=(7, 13)))
    assert max(shares) < 0.65


def one_token_and_evaluation(run):
    for rank in run.turns():
        run.backward(run.loss(0, rank, length=1))
    run.update(sgd(run.model.parameters()))
    run.model.eval()
    with torch.no_grad():
        for rank in run.turns():
            run.record("evaluation", run.loss(1, rank))


@pytest.mark.wide
@pytest.mark.parametrize("method", METHODS)
def test_a_rank_without_a_position_and_a_fused_evaluation(ranks, method):
    encoder = Workload(ZOO["transformer_encoder"].construct, embeddings)
    ranks.run(2, check_with, method, encoder, {"cp": 2}, one_token_and_evaluation)


def outside_loss(run):
    optimizer = sgd(run.model.parameters())
    for step in range(2):
        for rank in run.turns():
            output = run.model(**run.batch(step, rank), output_hidden_states=True)
            run.backward(output.loss + output.logits.square().mean() + output.hidden_states[1].abs().mean())
        run.update(optimizer)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "tp"), [("llama", 1), ("chunked", 1), ("llama", 2)])
def test_outputs_are_whole_for_a_loss_outside(ranks, name, tp):
    ranks.run(2 * tp, check_training, WORKLOADS[name], {"cp": 2, "tp": tp}, outside_loss)


@pytest.mark.parametrize(("length", "ranks"), list(product((1, 3, 16, 37), (2, 4))))
def test_mirrored_parts_cover_the_sequence_and_balance_causal_work(length, ranks):
    split, whole, again = Split(0, 1, length, is_mirrored=True), torch.arange(length), torch.zeros(length).long()
    parts = [split.take(whole, rank, ranks) for rank in range(ranks)]
    for rank, part in enumerate(parts):
        split.put(again, part, rank, ranks)
    assert torch.equal(again, whole)
    assert length % (2 * ranks) or len({int(each.sum()) for each in parts}) == 1


class Recurrent(nn.Module):
    def __init__(self, attends):
        super().__init__()
        self.first, self.cell = (
            nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True),
            nn.GRU(8, 8, batch_first=True),
        )
        self.attends = attends

    def forward(self, x):
        return self.cell(self.first(x) if self.attends else x)[0].sum()


def refusals():
    for attends, message in ((False, "no attention.*Use cp=1"), (True, "cell.*position by position. Use cp=1")):
        with pytest.raises(StrategyError, match=message):
            autopar.compile(Recurrent(attends), {"cp": 2}, example_inputs=torch.randn(3, 6, 8))
    model = autopar.compile(ZOO["llama"].model(), {"cp": 2}, example_inputs=ZOO["llama"].batch())
    assert (model.dp_rank, model.dp_size) == (0, 1) and model.mesh.mesh_dim_names == ("cp",)
    with pytest.raises(autopar.AutoparError, match=r"context-parallel ranks.*different batches"):
        model(**ZOO["llama"].batch(torch.distributed.get_rank()))


@pytest.mark.wide
def test_a_recurrence_and_different_batches_are_refused(ranks):
    ranks.run(2, refusals)
