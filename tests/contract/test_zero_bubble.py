"""The zero-bubble schedule equals the reference, and idles less than 1F1B in no more memory."""

from itertools import accumulate, product

import pytest

from autopar.ir.pipeline import Timetable
from tests.support.marks import sweep
from tests.support.reference import check_training, sgd, train_step

STRATEGIES = {
    "alone": (2, {}),
    "zero1": (4, {"zero": 1}),
    "zero3": (4, {"zero": 3, "recompute": "full"}),
    "offload": (2, {"offload": "cpu", "recompute": "full"}),
    "tp": (4, {"tp": 2, "sequence_parallel": True}),
    "deep": (4, {"pp": 4}),
}


def steps(run):
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            run.record("loss", train_step(run, run.batch(step, rank, size=5 - 2 * step - rank % 2 * (step < 2))))
        run.update(optimizer)
    return run.is_parallel and "weight gradients" in run.model.graphs


@pytest.mark.parametrize(("name", "strategy"), sweep(product(["gpt2", "t5"], STRATEGIES), [("gpt2", "alone")]))
def test_it_equals_the_reference(ranks, name, strategy):
    size, fields = STRATEGIES[strategy]
    pauses = ranks.run(
        size, check_training, name, {"pp": 2, "micro_batches": 4, "schedule": "zero_bubble"} | fields, steps
    )
    assert pauses[-1] and not pauses[0]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_it_idles_a_third_as_long_as_1f1b_and_holds_no_more(ranks):
    def idle(kind):
        table = Timetable(kind, ranks, 1, 3 * ranks)
        times = table.times(lambda task: 2.0 if task.is_backward and kind == "1f1b" else 1.0)
        return max(stop for _, stop in times.values()) - 3 * table.micro_batches

    assert idle("zero_bubble") == ranks - 1 == idle("1f1b") / 3
    for rank in range(ranks):
        tasks = Timetable("zero_bubble", ranks, 1, 3 * ranks).tasks(rank)
        assert max(accumulate((not each.is_backward) - each.is_late for each in tasks)) <= ranks
