"""The loss in chunks trains like the whole one, and logits exist only for who reads them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

import autopar
from tests.module.test_pipeline import pipelined
from tests.runtime.state.test_memory import measure_peak_bytes
from tests.support.marks import stages, sweep
from tests.support.reference import check_training, sgd, train
from tests.support.zoo import VOCABULARY, ZOO, Workload, padded_tokens

SHAPE = {"size": 15, "length": 37}


class Lm(nn.Module):
    def __init__(self, shifts=False, reduction="mean", vocabulary=VOCABULARY):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(vocabulary, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, vocabulary, bias=not shifts)
        if shifts:
            self.head.weight = self.embedding.weight
        self.shifts, self.reduction = shifts, reduction

    def forward(self, input_ids, attention_mask, labels):
        logits = scores = self.head(self.mix(self.embedding(input_ids)).tanh())
        if self.shifts:
            scores, labels = logits[:, :-1].contiguous(), labels[:, 1:]
        loss = F.cross_entropy(scores.view(-1, scores.size(-1)), labels.flatten(), reduction=self.reduction)
        return logits, loss if self.reduction == "mean" else loss / 500


def is_chunked(model):
    return "chunked_cross_entropy" in model.graphs["forward"].code


def reads_logits_now_and_then(run):
    optimizer = sgd(run.model.parameters())
    for step in range(4):
        for rank in run.turns():
            logits, loss = run.model(**run.batch(step, rank, size=15 - 12 * rank, length=37 + step))
            assert not run.is_parallel or is_chunked(run.model) == (rank == 0)
            run.backward((loss * 3, loss + logits.square().mean(), logits.mean(), loss)[step])
            if run.is_parallel or rank == run.dp_rank:
                kept = logits
        run.update(optimizer)
        run.record("logits after the step", kept)


@pytest.mark.parametrize("options", [{}, {"shifts": True, "reduction": "sum"}], ids=["plain", "shifted"])
@stages(3)
def test_logits_may_be_read_late_or_differentiated(ranks, zero, options):
    workload = Workload(partial(Lm, **options), padded_tokens)
    ranks.run(2, check_training, workload, {"zero": zero}, reads_logits_now_and_then)


def trains_in_chunks(run):
    train(run, **SHAPE)
    assert not run.is_parallel or is_chunked(run.model)


@pytest.mark.parametrize("name", sweep(["gpt2", "llama", "t5", "bert", "nanogpt", "lora_llama"], []))
def test_models(ranks, name):
    ranks.run(2, check_training, ZOO[name], {"zero": 2, "recompute": "full"}, trains_in_chunks)


def longer(size, length):
    return padded_tokens(size, 300)


def test_in_a_pipeline(ranks):
    workload = Workload(partial(Lm, shifts=True), longer)
    ranks.run(2, check_training, workload, {"pp": 2, "zero": 0, "micro_batches": 2}, pipelined)


def peak_and_budget():
    workload = Workload(partial(Lm, vocabulary=4000), padded_tokens, dtype=torch.float32)
    batch = workload.batch(size=16, length=128)
    model = autopar.compile(workload.model(), {"optimizer": "sgd"}, example_inputs=batch)
    _, peak_bytes = measure_peak_bytes(lambda: None, lambda _: model(**batch)[1].backward())
    with pytest.raises(autopar.AutoparError, match="smallest that works"):
        autopar.compile(workload.model(), {"optimizer": "sgd", "memory_budget": peak_bytes}, example_inputs=batch)
    return peak_bytes


def test_the_logits_never_exist_if_nobody_reads_them(ranks):
    assert ranks.run(1, peak_and_budget)[0] < 0.2 * 16 * 128 * 4000 * 4


def errors_against_float64(precision):
    workload, dtype = Workload(Lm, padded_tokens), {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    batch, exact, eager = workload.batch(**SHAPE), workload.model(), workload.model().float()
    model = autopar.compile(workload.model().float(), {"precision": precision}, example_inputs=batch)
    (1024 * exact(**batch)[1]).backward()
    (1024 * model(**batch)[1]).backward()
    with torch.autocast("cpu", dtype):
        loss = eager(**batch)[1]
    (1024 * loss).backward()
    assert is_chunked(model) == (precision == "bf16")
    flat = [torch.cat([each.grad.flatten() for each in one.parameters()]) for one in (exact, eager, model)]
    return [(each - flat[0]).norm().item() for each in flat[1:]]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_is_as_close_as_autocast(ranks, precision):
    ((autocast, ours),) = ranks.run(1, errors_against_float64, precision)
    assert ours <= 2 * autocast


def by_length():
    workload = Workload(Lm, padded_tokens)
    model, twin, chunked = autopar.compile(workload.model()), workload.model(), []
    for length in (4, 40, 5):
        batch = workload.batch(size=15, length=length)
        logits = model(**batch)[0].detach()
        chunked.append(is_chunked(model))
        torch.testing.assert_close(load(save({"logits": logits}))["logits"], twin(**batch)[0].detach())
    return chunked


def test_each_call_is_chunked_or_not_by_its_own_size_and_its_logits_have_storage(ranks):
    assert ranks.run(1, by_length) == [[False, True, False]]


def without_any_label():
    workload = Workload(Lm, padded_tokens)
    model, batch = autopar.compile(workload.model()), workload.batch(**SHAPE)
    loss = model(**{**batch, "labels": torch.full_like(batch["labels"], -100)})[1]
    loss.backward()
    assert is_chunked(model) and loss.isnan() and not any(each.grad.any() for each in model.parameters())
    with pytest.raises(IndexError):
        model(**{**batch, "labels": batch["labels"].abs() + VOCABULARY})


def test_no_label_and_a_label_out_of_range_behave_as_in_eager(ranks):
    ranks.run(1, without_any_label)
