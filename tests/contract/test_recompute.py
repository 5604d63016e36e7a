"""Recomputing changes memory and time, and no bit of any result."""

import re
from functools import partial

import pytest
import torch

import autopar
from tests.support.marks import sweep
from tests.support.reference import assert_close, check_training, sgd, whole
from tests.support.stack import STRATEGIES, Stack, compiled, gradients, repeated_ops
from tests.support.zoo import ZOO, Workload

STACK = Workload(Stack)


def observe(model, workload):
    """Two forwards are outstanding at once, and the user draws between them and their backward."""
    torch.manual_seed(1)
    optimizer, seen = sgd(model.parameters()), []
    for step in range(2):
        batches = [workload.batch(100 * step + 10 * each + getattr(model, "dp_rank", 0)) for each in range(2)]
        loss = sum(workload.loss(model(**batch)) for batch in batches)
        torch.rand(1)
        loss.backward()
        seen.append((whole(loss), gradients(model), [*map(whole, model.buffers())], torch.get_rng_state()))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def same_bits(strategy, modes, workload=STACK, marker="tanh", **options):
    plain = compiled(workload, {**strategy, "recompute": "none"}, dropout=0.3, **options)
    expected = observe(plain, workload)
    for mode in modes:
        model = compiled(workload, {**strategy, "recompute": mode}, dropout=0.3, **options)
        assert_close(observe(model, workload), expected, f"recompute={mode}", tolerance=0)
        assert mode != "full" or repeated_ops(model, marker) > repeated_ops(plain, marker)


@pytest.mark.parametrize(
    "name", sweep(["zero2", "zero3", "zero3 even", "mixed stages", "tp", "sequence"], ["sequence"])
)
def test_results_with_dropout_keep_their_bits(ranks, name):
    ranks.run(2, same_bits, STRATEGIES[name], ["full", "selective"])


@pytest.mark.parametrize(("world_size", "zero"), sweep([(1, 0), (2, 3), (3, 0)], [(1, 0)]))
def test_batch_norm_statistics_and_the_random_state_move_once(ranks, world_size, zero):
    ranks.run(world_size, same_bits, {"zero": zero}, ["full"], batch_norm=True)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["sequence"])
def test_attention_with_dropout_keeps_its_bits(ranks, name):
    ranks.run(2, same_bits, STRATEGIES[name], ["full"], ZOO["nanogpt"], "gelu")


@pytest.mark.wide
def test_stage_3_with_sequence_parallelism_keeps_its_bits(ranks):
    ranks.run(4, same_bits, {"zero": 3, "tp": 2, "sequence_parallel": True}, ["full"])


CHECKPOINTED = [
    (name, mode, flag) for name in ("zero3", "sequence") for mode in ("none", "full") for flag in (True, False)
]


@pytest.mark.parametrize(("name", "mode", "reentrant"), sweep(CHECKPOINTED, [("zero3", "full", True)]))
def test_a_model_that_checkpoints_itself_equals_the_reference(ranks, name, mode, reentrant):
    ranks.run(2, check_training, partial(Stack, reentrant=reentrant), {**STRATEGIES[name], "recompute": mode})


def checkpointed_dropout(reentrant):
    """A world of one draws as eager does."""
    options = {"dropout": 0.3, "reentrant": reentrant}
    model = compiled(STACK, {"recompute": "full"}, **options)
    assert_close(observe(model, STACK), observe(STACK.model(**options), STACK), "a checkpointed run")


@pytest.mark.parametrize("reentrant", sweep([True, False], [False]))
def test_a_models_own_checkpoints_repeat_their_dropout(ranks, reentrant):
    ranks.run(1, checkpointed_dropout, reentrant)


def smallest_budget():
    batch = STACK.batch(size=8, length=32)

    def within(budget):
        strategy = {"zero": 3, "memory_budget": budget, "optimizer": "sgd"}
        return autopar.compile(STACK.model(dropout=0.3), strategy, example_inputs=batch)

    def step(model):
        torch.manual_seed(1)
        STACK.loss(model(**batch)).backward()
        return gradients(model)

    with pytest.raises(autopar.AutoparError, match="Also helps") as refusal:
        within("100kB")
    tight, roomy = within(int(re.search(r"memory_budget=(\d+)", str(refusal.value))[1])), within("1GiB")
    assert (tight.strategy.recompute, roomy.strategy.recompute) == ("auto", "none")
    assert_close(step(tight), step(roomy), "gradients within the budget", tolerance=0)
    tight.zero_grad()
    with pytest.raises(autopar.AutoparError, match="more than the budget"):
        tight(**STACK.batch(size=8, length=64))


def test_the_smallest_budget_works_and_refuses_a_longer_batch(ranks):
    ranks.run(2, smallest_budget)


@pytest.mark.parametrize("value", [True, None, 1, "ful", ["full"]])
def test_a_bad_mode_is_refused(value):
    with pytest.raises(autopar.AutoparError, match=r"recompute=.*none, selective, full"):
        autopar.Strategy(recompute=value)


@pytest.mark.parametrize("value", [0, -1, True, float("nan"), float("inf"), "", "lots", "40 GiBs", "-1GB", "0GB", [1]])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(autopar.AutoparError, match=r"memory_budget=.*40GiB"):
        autopar.Strategy(memory_budget=value)


@pytest.mark.parametrize(
    ("value", "count"), [("40GiB", 40 * 2**30), (" 1.5 gb", 15 * 10**8), ("5e8", 5 * 10**8), (2e9, 2 * 10**9)]
)
def test_a_budget_is_read_as_bytes(value, count):
    assert autopar.Strategy(memory_budget=value).memory_budget == count
