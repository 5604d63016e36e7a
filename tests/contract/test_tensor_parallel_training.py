from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from tests.support.decoder import ATTENTIONS, Block, MergedRows, ResidualMlp, decoder, many_activations
from tests.support.marks import placements, sweep
from tests.support.reference import adamw, check_training, sgd, train
from tests.support.zoo import HIDDEN, VOCABULARY, Workload

SEQUENCE = {"tp": 2, "sequence_parallel": True}
LOSSES = {
    "smoothed": {"loss": {"label_smoothing": 0.1}},
    "weighted": {"class_weights": True},
    "smoothed and weighted": {"loss": {"label_smoothing": 0.1}, "class_weights": True},
    "by position": {"loss": {"label_smoothing": 0.1}, "class_weights": True, "by_position": True},
    "by position, per token": {"loss": {"reduction": "none"}, "by_position": True},
    "summed": {"loss": {"reduction": "sum", "label_smoothing": 0.1}},
    "per token": {"loss": {"reduction": "none", "label_smoothing": 0.1}, "class_weights": True},
}
QUICK_ATTENTIONS = {("fused unequal", True), ("two key heads", True)}


@pytest.mark.wide
@pytest.mark.parametrize(("variant", "sequence_parallel"), sweep(product(ATTENTIONS, (False, True)), QUICK_ATTENTIONS))
def test_attention_variants_train_and_export_in_the_original_order(ranks, variant, sequence_parallel):
    ranks.run(4, check_training, decoder(**ATTENTIONS[variant]), {"tp": 4, "sequence_parallel": sequence_parallel})


@pytest.mark.parametrize(("variant", "tp"), sweep(product(LOSSES, (2, 4)), {("smoothed and weighted", 2)}))
def test_cross_entropy_options_hold_on_a_vocabulary_that_does_not_divide(ranks, variant, tp):
    ranks.run(tp, check_training, decoder(**LOSSES[variant]), {"tp": tp, "sequence_parallel": True})


def unusual_blocks():
    return nn.Sequential(ResidualMlp(20, many_activations), Block(), MergedRows(24))


def hidden_states(size, length):
    return {"input": torch.randn(size, length, HIDDEN, dtype=torch.float64)}


@pytest.mark.parametrize("sequence_parallel", sweep((False, True), []))
def test_unusual_blocks_with_a_replicated_input_follow_the_reference(ranks, sequence_parallel):
    workload = Workload(unusual_blocks, hidden_states)
    ranks.run(2, check_training, workload, {"tp": 2, "sequence_parallel": sequence_parallel})


def decoder_layer():
    return nn.TransformerDecoderLayer(HIDDEN, 4, 20, dropout=0.0)


def target_and_memory(size, length):
    return {"tgt": hidden_states(length, size)["input"], "memory": hidden_states(length + 2, size)["input"]}


@pytest.mark.wide
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_cross_attention_that_cuts_one_packed_weight_follows_the_reference(ranks, sequence_parallel):
    workload = Workload(decoder_layer, target_and_memory)
    ranks.run(2, check_training, workload, {"tp": 2, "sequence_parallel": sequence_parallel})


@pytest.mark.wide
@placements((1, "construction"), (3, "even"))
def test_every_stage_and_partition_clips_like_the_reference(ranks, zero, partition):
    strategy = {**SEQUENCE, "zero": zero, "partition": partition}
    ranks.run(4, check_training, decoder(fused=True), strategy, max_norm=0.05)


@pytest.mark.wide
@pytest.mark.parametrize(("zero", "partition"), list(product((1, 2, 3), ("use", "greedy"))))
def test_the_other_partitions_clip_like_the_reference(ranks, zero, partition):
    strategy = {"tp": 2, "sequence_parallel": False, "zero": zero, "partition": partition}
    ranks.run(4, check_training, decoder(fused=True), strategy, max_norm=0.05)


def changing_shapes(run, shapes):
    optimizer = sgd(run.model.parameters())
    for step, (size, length) in enumerate(shapes):
        for rank in run.turns():
            run.backward(run.loss(step, rank, size=size, length=length + rank))
        run.update(optimizer)


@pytest.mark.wide
def test_lengths_may_change_and_be_shorter_than_the_degree(ranks):
    strategy = {"tp": 4, "sequence_parallel": True}
    ranks.run(4, check_training, decoder(), strategy, changing_shapes, shapes=[(3, 9), (2, 3), (3, 2), (2, 1)])


@pytest.mark.wide
@pytest.mark.parametrize("name", ["nanogpt", "llama"])
def test_data_parallel_ranks_may_have_different_lengths(ranks, name):
    shapes = [(3, 2), (1, 6), (2, 11)]
    ranks.run(4, check_training, name, {**SEQUENCE, "zero": 3}, changing_shapes, shapes=shapes)


def training_and_evaluation(run):
    train(run, steps=1)
    run.model.eval()
    for rank in run.turns():
        with torch.no_grad():
            logits, loss = run.model(**run.batch(7, rank, length=5))
        run.record("loss", loss)
        run.record("logits", logits)
        run.record("predictions", logits.argmax(-1))


def test_evaluation_gives_whole_logits(ranks):
    ranks.run(2, check_training, decoder(), SEQUENCE, training_and_evaluation)


def loss_outside(run):
    optimizer = sgd(run.model.parameters())
    for step, own_share in enumerate((0, 1, 0)):
        for rank in run.turns():
            batch = run.batch(step, rank)
            logits, own = run.model(**batch)
            loss = F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), batch["labels"][:, 1:].flatten())
            run.backward(loss + own if own_share else loss)
        run.update(optimizer)


@pytest.mark.parametrize("sequence_parallel", sweep((False, True), [True]))
def test_a_loss_may_be_computed_from_the_logits_outside_the_model(ranks, sequence_parallel):
    ranks.run(2, check_training, decoder(), {"tp": 2, "sequence_parallel": sequence_parallel}, loss_outside)


def compiled(strategy):
    workload = decoder()
    return workload, autopar.compile(workload.model(), strategy, example_inputs=workload.batch())


def vocabulary_wide_tensors_before_and_after_reading():
    workload, model = compiled(SEQUENCE)

    def count(work):
        with torch.profiler.profile(record_shapes=True) as profile:
            result = work()
        writes = (each for each in profile.events() if each.name == "aten::reshape" and each.input_shapes[0])
        return result, sum(each.input_shapes[0][-1] == VOCABULARY for each in writes)

    def step():
        logits, loss = model(**workload.batch())
        loss.backward()
        return logits

    logits, in_step = count(step)
    return in_step, count(logits.sum)[1]


def test_logits_are_gathered_only_when_they_are_read(ranks):
    for in_step, on_reading in ranks.run(2, vocabulary_wide_tensors_before_and_after_reading):
        assert in_step == 0 < on_reading


def train_on_batches_by_global_rank():
    workload, model = compiled({"tp": 2})
    with pytest.raises(autopar.AutoparError, match="dp_rank"):
        model(**workload.batch(dist.get_rank()))


def test_different_batches_in_one_group_are_refused_on_the_first_step(ranks):
    ranks.run(2, train_on_batches_by_global_rank)


def replicated_weights_after_training():
    workload, model = compiled({"tp": dist.get_world_size(), "sequence_parallel": True})
    optimizer = adamw(model.parameters())
    for step in range(3):
        model(**workload.batch(step))[1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    names = ["attention_norm.weight", "attention_norm.bias", "mlp_norm.weight", "attention.output.bias", "down.bias"]
    return [model.state_dict()[f"block.{name}"].tolist() for name in names]


@pytest.mark.parametrize("tp", sweep((2, 4), [2]))
def test_replicas_stay_bit_identical_under_sequence_parallelism(ranks, tp):
    first, *others = ranks.run(tp, replicated_weights_after_training)
    assert all(each == first for each in others)
