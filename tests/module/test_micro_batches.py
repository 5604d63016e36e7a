"""Micro-batches equal the uncut batch, however the loss reduces and wherever the batch has its samples."""

import copy
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import autopar
from tests.support.losses import ACROSS, EXACT, LAYOUTS, REFUSED, WIDTH, Layout, layout, tagger
from tests.support.marks import sweep
from tests.support.reference import (
    assert_close,
    check_training,
    sgd,
    train_step,
    train_step_by_pieces,
    with_unequal_labels,
)
from tests.support.zoo import (
    GROUPED_QUERY_SIZES,
    TEXT_SIZES,
    ZOO,
    Workload,
    padded_tokens,
    tokens,
)

SAMPLES = 5


def uncut(run, step=train_step, prepare=lambda batch: batch):
    optimizer = sgd(run.model.parameters())
    for number in range(3):
        for rank in run.turns():
            run.record("loss", step(run, prepare(run.batch(number, rank, size=SAMPLES))))
        run.update(optimizer)


def check_exact(workload, strategy, **options):
    """Also that the batch is really cut, and that nothing warns."""
    rows = []

    def loop(run):
        if run.is_parallel and "pp" not in strategy:
            run.model.register_forward_pre_hook(lambda *_: rows.append(None))
        uncut(run, **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "With micro_batches")
        check_training(workload, {"zero": 0, **strategy}, loop)
    assert "pp" in strategy or len(rows) == 3 * strategy["micro_batches"]


def check_loss(name, strategy):
    check_exact(tagger(EXACT[name]), strategy)


QUICK = [("class weights", 5), ("label smoothing", 4), ("sum over len", 2), ("sum and mean", 2), ("stacked", 5)]
QUICK += [("if any is unlabelled", 2), ("if any is labelled", 5), ("up to the longest", 5)]


@pytest.mark.parametrize(("name", "count"), sweep([*product(EXACT, (2, 5)), ("label smoothing", 4)], QUICK))
def test_losses(ranks, name, count):
    ranks.run(1, check_loss, name, {"micro_batches": count})


STRATEGIES = {
    "zero3": {"zero": 3},
    "pp": {"pp": 2},
    "tp": {"tp": 2, "sequence_parallel": True},
    "recompute": {"zero": 2, "recompute": "full"},
}
SEVERAL_TERMS = ["smoothing and weights", "divided first", "given count and mean", "learned scale", "mean of selected"]


@pytest.mark.parametrize(
    ("name", "strategy"), sweep(product(SEVERAL_TERMS, STRATEGIES), [("given count and mean", "pp")])
)
def test_losses_under_strategies(ranks, name, strategy):
    ranks.run(2, check_loss, name, {"micro_batches": 4, **STRATEGIES[strategy]})


def check_layout(name):
    check_exact(layout(name), {"micro_batches": 2})


@pytest.mark.parametrize(
    "name", sweep(LAYOUTS, ["sequence first, pooled", "shared weights first", "flattened patches"])
)
def test_layouts(ranks, name):
    ranks.run(1, check_layout, name)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(WIDTH, 3), torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, labels):
        longest = (labels >= 0).sum(1).max().item()
        scores = self.linear(x[:, :longest]).flatten(0, 1)
        return F.cross_entropy(scores, labels[:, :longest].flatten()) * self.scale.exp()


def scale_beside_a_piece_without_labels():
    reference = Scaled()
    model = autopar.compile(copy.deepcopy(reference), {"micro_batches": 2})
    batch = (rows(), torch.where(torch.arange(6) < torch.tensor([[0], [0], [4], [2]]), 1, -100))
    (expected := reference(*batch)).backward()
    assert_close(model.train_step(batch), expected.detach(), "loss", 1e-5)
    assert_close(
        [each.grad for each in model.parameters()], [each.grad for each in reference.parameters()], "gradients", 1e-5
    )


def test_a_learned_scale_gets_its_gradient_when_a_trimmed_piece_has_no_labels(ranks):
    ranks.run(1, scale_beside_a_piece_without_labels)


def pretraining():
    from transformers import BertConfig, BertForPreTraining

    return BertForPreTraining(BertConfig(**TEXT_SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0))


def answering():
    from transformers import BertConfig, BertForQuestionAnswering

    return BertForQuestionAnswering(BertConfig(**TEXT_SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0))


def sentence_pairs(size, length):
    return {**padded_tokens(size, length), "next_sentence_label": torch.randint(2, (size,))}


def spans(size, length):
    """Positions past the end are ignored."""
    starts, ends = torch.randint(length, (2, size))
    starts[0], ends[1], ends[2] = 99, 99, 99
    return {"input_ids": tokens(size, length)["input_ids"], "start_positions": starts, "end_positions": ends}


def with_count(batch):
    batch = with_unequal_labels(batch)
    return {**batch, "num_items_in_batch": (batch["labels"][:, 1:] != -100).sum()}


MODELS = {
    **{name: (ZOO[name], with_unequal_labels) for name in ("llama", "t5", "mixtral", "nanogpt")},
    "llama with num_items_in_batch": (ZOO["llama"], with_count),
    "masked words and next sentence": (Workload(pretraining, sentence_pairs), with_unequal_labels),
    "start and end": (Workload(answering, spans), with_unequal_labels),
}


def check_model(name, strategy):
    workload, prepare = MODELS[name]
    check_exact(workload, strategy, prepare=prepare)


@pytest.mark.parametrize("name", sweep(MODELS, []))
def test_models(ranks, name):
    ranks.run(1, check_model, name, {"micro_batches": 4})


@pytest.mark.wide
@pytest.mark.parametrize("strategy", ["pp", "tp"])
def test_two_counted_terms_of_a_library_model_on_two_ranks(ranks, strategy):
    ranks.run(2, check_model, "masked words and next sentence", {"micro_batches": 2, **STRATEGIES[strategy]})


def no_labels_at_all(name):
    workload = tagger(EXACT[name])
    model, batch = autopar.compile(workload.model(), {"micro_batches": 2}), workload.batch(size=4)
    assert model.train_step({**batch, "labels": torch.full_like(batch["labels"], -100)}) == 0
    assert not any(each.grad.any() for each in model.parameters() if each.grad is not None)


@pytest.mark.parametrize("name", sweep(["tokens", "class weights", "clamped count"], ["tokens"]))
def test_a_batch_without_labels_gives_zero(ranks, name):
    ranks.run(1, no_labels_at_all, name)


def check_across(name):
    loss, op = ACROSS[name]

    def by_pieces(run, batch):
        batch["count"] = batch["count"].expand(SAMPLES)
        return train_step_by_pieces(run, batch, 2)

    with pytest.warns(UserWarning, match=rf"micro_batches=2, \w*{op}") as caught:
        check_training(tagger(loss), {"micro_batches": 2}, uncut, step=by_pieces)
    assert sum("micro_batches" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    "name", sweep(ACROSS, ["contrastive", "batch norm", "auxiliary loss in backward", "normalised gradient"])
)
def test_what_works_across_samples_is_per_piece_with_one_warning(ranks, name):
    ranks.run(1, check_across, name)


def balanced_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {**GROUPED_QUERY_SIZES, "num_hidden_layers": 1, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(**sizes, output_router_logits=True, router_aux_loss_coef=0.5))


def tokens_whole_and_balance_by_pieces(run, batch):
    if run.is_parallel:
        return train_step(run, batch)
    output = run.model(**batch)
    loss = output.loss - 0.5 * output.aux_loss
    for ids, mask in zip(batch["input_ids"].tensor_split(2), batch["attention_mask"].tensor_split(2), strict=True):
        loss = loss + 0.5 * run.model(ids, mask).aux_loss * len(ids) / SAMPLES
    loss.backward()
    return loss.detach()


def check_balance():
    workload = replace(ZOO["mixtral"], construct=balanced_experts, inputs=padded_tokens)
    with pytest.warns(UserWarning, match="micro_batches=2.*modeling_mixtral"):
        options = {"step": tokens_whole_and_balance_by_pieces, "prepare": with_unequal_labels}
        check_training(workload, {"micro_batches": 2}, uncut, **options)


@pytest.mark.wide
def test_beside_a_balance_loss_the_tokens_are_still_counted(ranks):
    ranks.run(1, check_balance)


def check_refused(model, batch, message):
    model = autopar.compile(model, {"micro_batches": 2}, example_inputs=batch)
    with pytest.raises(autopar.AutoparError, match=f"{message}.*micro_batches=1"):
        model.train_step(batch)
    assert all(each.grad is None for each in model.parameters())


def refused_loss(name):
    loss, message = REFUSED[name]
    check_refused(tagger(loss).model(), tagger(loss).batch(size=4), message)


@pytest.mark.parametrize("name", sweep(REFUSED, ["size inside", "branch on the size"]))
def test_a_loss_that_cannot_be_weighted_is_refused(ranks, name):
    ranks.run(1, refused_loss, name)


def rows(size=4):
    return torch.randn(size, 6, WIDTH)


BAD_BATCHES = {
    "list of lengths": (
        lambda m, x, lengths: torch.stack(
            [m.linear(r[:n]).square().mean() for r, n in zip(x, lengths, strict=True)]
        ).mean(),
        lambda: {"x": rows(), "lengths": [6, 5, 1, 1]},
    ),
    "list made a tensor": (
        lambda m, x, labels: F.cross_entropy(m.linear(x)[:, 0], torch.tensor(labels)),
        lambda: {"x": rows(), "labels": [0, 1, 2, 1]},
    ),
    "list of samples": (
        lambda m, x, y: F.cross_entropy(torch.stack([m.linear(each).amax(0) for each in x]), y),
        lambda: {"x": list(rows()), "y": torch.tensor([0, 1, 2, 1])},
    ),
    "edges of a graph": (
        lambda m, x, edges: m.linear(x)[edges[0]].mul(x[edges[1]]).square().mean(),
        lambda: {"x": rows()[:, 0], "edges": torch.randint(4, (2, 1))},
    ),
    "unequally many images": (
        LAYOUTS["an image for each"][0],
        lambda: {"x": rows(2), "places": torch.arange(6) < torch.tensor([[4], [0]]), "images": rows(2)[:, :2]},
    ),
}


def refused_batch(name):
    loss, batch = BAD_BATCHES[name]
    check_refused(Layout(loss), batch(), "cannot (cut|weight)")


@pytest.mark.parametrize("name", sweep(BAD_BATCHES, ["list made a tensor"]))
def test_a_batch_that_cannot_be_cut_is_refused(ranks, name):
    ranks.run(1, refused_batch, name)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return self.lstm(x)[0][-1]


def pieces_for_loss_fn():
    model, twin = autopar.compile(Workload(Encoder).model().float(), {"micro_batches": 2}), Workload(Encoder).model()
    batch = {
        "x": torch.randn(3, 4, WIDTH),
        "y": torch.tensor([0, 1, 2, 1]),
        "names": list("abcd"),
        "size": (8, 8),
        "lengths": (5, 6, 7, 8),
        "ids": np.arange(4),
    }
    seen = []

    def loss_fn(output, piece):
        seen.append((piece["x"].shape, piece["y"].tolist(), piece["names"], piece["size"]))
        assert (
            [each - 5 for each in piece["lengths"]]
            == list(piece["ids"])
            == [ord(each) - ord("a") for each in piece["names"]]
        )
        return F.cross_entropy(output, piece["y"])

    loss = model.train_step(batch, loss_fn=loss_fn)
    assert seen == [
        ((3, 2, WIDTH), [0, 1], ["a", "b"], batch["size"]),
        ((3, 2, WIDTH), [2, 1], ["c", "d"], batch["size"]),
    ]
    assert_close(loss, F.cross_entropy(twin.float()(batch["x"]), batch["y"]), "loss", 1e-5)


def test_loss_fn_gets_its_part_of_lists_and_of_sequence_first_tensors(ranks):
    ranks.run(1, pieces_for_loss_fn)


def cut_along_time():
    layer = torch.nn.Linear(WIDTH, WIDTH)
    layer.forward = lambda x: torch.stack([F.linear(each, layer.weight) for each in x])
    with pytest.raises(autopar.AutoparError, match="cannot cut this batch"):
        autopar.compile(layer, {"micro_batches": 2}).train_step(
            rows(), loss_fn=lambda y, _: y.diff(dim=1).square().mean()
        )


def test_a_loss_fn_is_not_given_pieces_of_what_may_be_time(ranks):
    ranks.run(1, cut_along_time)


def planned(workload, **options):
    plans = autopar.plan(workload.model(), workload.batch(size=4), cluster="1xcpu", global_batch=4096, **options)
    return {each.strategy.micro_batches for each in plans}


# With so little memory, no plan fits unless it cuts the batch.
TIGHT = {"memory_budget": 2**18, "recompute": "none", "offload": None}


@pytest.mark.parametrize("name", sweep(EXACT, ["tokens and tags"]))
def test_the_planner_cuts_what_is_exact(name):
    assert max(planned(tagger(EXACT[name]), fixed=TIGHT)) > 1


@pytest.mark.parametrize("name", sweep([*ACROSS, *REFUSED], ["contrastive", "size inside"]))
def test_the_planner_cuts_nothing_else(name):
    assert planned(tagger((ACROSS | REFUSED)[name][0]), fixed=TIGHT) == {1}


def test_the_planner_leaves_a_loss_outside_the_model_to_the_user():
    assert planned(ZOO["mlp"], fixed=TIGHT) == {1}
    assert planned(ZOO["mlp"], fixed={**TIGHT, "micro_batches": 8}) == {8}


def normalised_in_training(t):
    return F.batch_norm(
        t.scores.mT, t.model.class_weights + 0, t.model.class_weights + 1, training=t.model.training
    ).mean()


@pytest.mark.wide
def test_the_planner_looks_at_the_training_mode_of_a_model_that_is_not_in_it():
    workload = tagger(normalised_in_training)
    model = workload.model().eval()
    plans = autopar.plan(model, workload.batch(size=4), cluster="1xcpu", global_batch=4096, fixed=TIGHT)
    assert {each.strategy.micro_batches for each in plans} == {1}
    assert not any(each.training for each in model.modules())
