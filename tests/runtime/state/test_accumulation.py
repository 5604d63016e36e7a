"""Any pattern of forwards and backwards between two steps."""

from contextlib import nullcontext

import pytest

from tests.support.marks import stages
from tests.support.reference import check_training, sgd


def accumulate(run, defer, set_to_none):
    optimizer = sgd(run.model.parameters(), momentum=0.9)
    for step, backwards in enumerate([1, 3, 2]):
        for rank in run.turns():
            for index in range(backwards):
                with run.no_sync() if defer and index < backwards - 1 else nullcontext():
                    run.backward(run.loss(10 * step + index, rank))
        run.update(optimizer, set_to_none=set_to_none)


@pytest.mark.parametrize(
    ("defer", "set_to_none"),
    [
        pytest.param(False, True, id="sync-none"),
        pytest.param(True, False, id="no_sync-zeros"),
        pytest.param(False, False, id="sync-zeros", marks=pytest.mark.wide),
        pytest.param(True, True, id="no_sync-none", marks=pytest.mark.wide),
    ],
)
@stages(0, 1, 2, 3)
def test_gradients_accumulate_over_a_varying_number_of_backwards(ranks, zero, defer, set_to_none):
    ranks.run(2, check_training, "mlp", {"zero": zero}, accumulate, defer=defer, set_to_none=set_to_none)


def never_sync(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with run.no_sync():
                run.backward(run.loss(step, rank))
                run.backward(run.loss(step + 10, rank))
        optimizer.step()
        optimizer.zero_grad()


@stages(0, 1)
def test_step_after_only_deferred_backwards_still_averages(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, never_sync)


def discard_gradients(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            with run.no_sync() if step else nullcontext():
                run.backward(run.loss(step + 10, rank))
        run.model.zero_grad(set_to_none=step != 2)
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        run.update(optimizer)


@stages(1, 2)
def test_zero_grad_discards_gradients_that_no_step_used(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, discard_gradients)


def keep_gradients(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.backward(run.loss(step, rank))
        optimizer.step()


@stages(1, 3)
def test_gradients_survive_a_step_without_zero_grad(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, keep_gradients)


def two_forwards(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            first, second = run.loss(step, rank), run.loss(step + 10, rank, length=9)
            if step == 1:
                run.backward(first)
                run.backward(second)
            else:
                run.backward(first * second)
        run.update(optimizer)


@stages(0, 2, 3)
def test_two_forwards_may_precede_their_backwards(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, two_forwards)


def drop_forwards(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.loss(step + 10, rank)
            loss = run.loss(step, rank)
            run.loss(step + 20, rank)
            run.backward(loss)
        run.update(optimizer)


@stages(2, 3)
def test_forward_whose_result_is_dropped_changes_nothing(ranks, zero):
    ranks.run(2, check_training, "mlp", {"zero": zero}, drop_forwards)
