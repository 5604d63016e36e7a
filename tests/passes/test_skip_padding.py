"""Padded batches equal the reference whatever their pattern, with and without `skip_padding`."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.support.attending import FORMS, Attending
from tests.support.marks import sweep
from tests.support.reference import assert_close, check_training, sgd, train_step
from tests.support.zoo import CASTS_TO_FLOAT32, FLOAT32, ZOO, Workload

LENGTH = 40
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
CLASSIFIER = {"task": "SequenceClassification", "problem_type": "single_label_classification"}
SKIP = {"skip_padding": True}


def decoder(vocab_size=32, task="CausalLM", **options):
    import transformers

    config = transformers.LlamaConfig(**SIZES, vocab_size=vocab_size, num_key_value_heads=2, pad_token_id=0, **options)
    return getattr(transformers, f"LlamaFor{task}")(config)


def encoder(vocab_size=32, task="MaskedLM", **options):
    import transformers

    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return getattr(transformers, f"BertFor{task}")(
        transformers.BertConfig(**SIZES, **dropouts, **options, vocab_size=vocab_size)
    )


def both():
    import transformers

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=32, d_model=16, dropout=0.0, **stacks)
    )


def checkpointed():
    model = decoder(use_cache=False)
    model.gradient_checkpointing_enable()
    return model


def padded(size, length):
    """Right padding, left padding with a hole, a full row, and a label on a padded position."""
    ids, (left, right) = torch.randint(3, 32, (4, LENGTH)), torch.randint(2, 20, (2,))
    positions = torch.arange(LENGTH)
    mask = torch.stack((positions < right, (positions >= left) & (positions != 30), positions >= 0, positions < 25))
    labels = ids.masked_fill(~mask | (positions % 3 == 0), -100)
    labels[0, -2] = 5
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def padded_pairs(size, length):
    source, target = padded(size, length), padded(size, length)
    mask = target["attention_mask"].flip(0)[:, :33].contiguous()
    return source | {"labels": target["labels"].flip(0)[:, :33].contiguous(), "decoder_attention_mask": mask}


def classes(size, length):
    batch = padded(size, length)
    return batch | {"input_ids": batch["input_ids"] * batch["attention_mask"], "labels": torch.tensor([0, 1, 1, 0])}


class Pooled(nn.Module):
    """Padded positions reach the loss in all but the masked mean."""

    def __init__(self, how):
        super().__init__()
        self.body, self.head, self.how = encoder().bert, nn.Linear(16, 32), how

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.body(input_ids, attention_mask).last_hidden_state
        if self.how == "shifted":
            return (F.cross_entropy(self.head(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),)
        pooled = {
            "masked mean": lambda: (hidden * attention_mask[..., None]).sum(1),
            "mean": lambda: hidden.mean(1),
            "cumsum": lambda: hidden.cumsum(1)[:, -1],
        }[self.how]()
        return (self.head(pooled).square().mean(),)


WORKLOADS = {
    "decoder": (decoder, padded),
    "encoder": (encoder, padded),
    "both": (both, padded_pairs),
    "chunked": (partial(decoder, 4000), padded),
    "chunked with a bias": (partial(encoder, 4000), padded),
    "unfused": (partial(decoder, attn_implementation="eager"), padded),
    "t5": (ZOO["t5"].construct, padded_pairs),
    "gpt2": (ZOO["gpt2"].construct, padded),
    "lora": (ZOO["lora_llama"].construct, padded),
    "checkpointed": (checkpointed, padded),
    "class token": (partial(encoder, **CLASSIFIER), classes),
    "last token": (partial(decoder, **CLASSIFIER), classes),
    "masked mean": (partial(Pooled, "masked mean"), padded),
    "shifted": (partial(Pooled, "shifted"), padded),
}
REACHING = {
    "mean": (partial(Pooled, "mean"), padded),
    "cumsum": (partial(Pooled, "cumsum"), padded),
    "mixtral": (ZOO["mixtral"].construct, padded),
}
STRATEGIES = {
    "zero3": {"zero": 3},
    "recompute": {"zero": 1, "recompute": "full"},
    "offload": {"zero": 3, "offload": "cpu", "recompute": "full"},
    "tp": {"tp": 2, "sequence_parallel": False},
    "sequence": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2, "micro_batches": 2},
    "inductor": {"zero": 2, "compiler": "inductor"},
}


def workload(name):
    # In float64 Mixtral has no kernel, and the unfused softmax makes NaN of a row that sees no key.
    options = {"dtype": torch.float32, "tolerance": FLOAT32} if name in ("unfused", "mixtral") else {}
    return Workload(*(WORKLOADS | REACHING)[name], **{"tolerance": CASTS_TO_FLOAT32} | options)


def skipped_share(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.record("loss", train_step(run, run.batch(step, rank)))
        run.update(optimizer)
    if run.is_parallel:
        assert not [each for each in run.model._engine.traces.history if "values" in each.cause]
        words = next(line for line in run.model.explain().splitlines() if "padding: skipped by" in line).split()
        return int(words[-4]) / int(words[-2])
    return None


CASES = [*product(["decoder", "encoder", "both"], STRATEGIES), *product(list(WORKLOADS)[3:], ["zero3"])]
QUICK = [("decoder", "recompute"), ("both", "zero3"), ("class token", "zero3"), ("chunked with a bias", "zero3")]


@pytest.mark.parametrize(("name", "strategy"), sweep(CASES, QUICK))
def test_any_pattern_equals_the_reference_in_one_trace(ranks, name, strategy):
    shares = ranks.run(2, check_training, workload(name), STRATEGIES[strategy] | SKIP, skipped_share)
    assert min(shares) > (0.55 if name in ("unfused", "t5") else 0.8)


@pytest.mark.parametrize("name", sweep(REACHING, ["mean"]))
def test_padding_that_reaches_the_loss_is_computed(ranks, name):
    ranks.run(2, check_training, workload(name), SKIP, skipped_share)


def awkward_batches(run):
    """One rank's batch is padded and the other's is not. Then the first has no label, and then only padding."""
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        outputs = {}
        for rank in run.turns():
            batch = run.batch(step, rank)
            masks = [name for name in batch if name.endswith("mask")]
            if rank or step == 2:
                batch |= {name: torch.full_like(batch[name], rank) for name in masks}
            if step and not rank:
                batch["labels"] = torch.full_like(batch["labels"], -100)
            output = run.model(**batch)
            run.record("loss", output.loss.nan_to_num(-1))
            output.loss.backward()
            outputs[rank] = output.logits, batch[masks[-1]].bool()
        run.update(optimizer)
        for rank in run.turns():
            logits, is_real = outputs[rank]
            run.record("logits after the step", logits.detach()[is_real])


@pytest.mark.parametrize(
    ("name", "skips"),
    sweep(product(["decoder", "encoder", "both", "chunked"], (False, True)), [("chunked", True), ("encoder", False)]),
)
def test_no_label_and_ranks_whose_batches_differ_in_kind(ranks, name, skips):
    ranks.run(2, check_training, workload(name), {"zero": 2, "skip_padding": skips}, awkward_batches)


@pytest.mark.parametrize("name", sweep(["decoder", "chunked with a bias"], ["decoder"]))
def test_outputs_at_padded_positions_are_zero_and_a_loss_that_reads_them_is_refused(name):
    plain, batch = workload(name).model(), workload(name).batch()
    model, is_real = autopar.compile(workload(name).model(), SKIP), batch["attention_mask"].bool()
    batch["labels"] = batch["labels"].masked_fill(~is_real | ~is_real.roll(1, 1), -100)
    logits, expected = model(**batch).logits, plain(**batch).logits
    assert_close(logits.detach() + 0, expected.detach() * is_real[..., None], tolerance=CASTS_TO_FLOAT32)
    for each in (logits, expected):
        each[is_real].square().mean().backward()
    gradients = ([each.grad for each in side.parameters()] for side in (model, plain))
    assert_close(*gradients, tolerance=CASTS_TO_FLOAT32)
    with pytest.raises(autopar.AutoparError, match="padded position"):
        model(**batch).logits.logsumexp(-1).mean().backward()


@pytest.mark.parametrize("form", FORMS)
def test_hand_written_attention(form):
    if form.startswith("flag") and torch.__version__ >= "2.16":
        pytest.skip("Torch refuses a mask beside is_causal.")
    each = Workload(partial(Attending, form), padded)
    model, plain, batch = autopar.compile(each.model(), SKIP), each.model(), each.batch()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for side in (model, plain):
        side(**batch)[0].backward()
    assert_close(*([parameter.grad for parameter in side.parameters()] for side in (model, plain)))
    assert ("skipped by" in model.explain()) == (form != "cap after mask")
