"""Batch sizes and lengths change from call to call and from rank to rank."""

import pytest

from tests.support.marks import stages, sweep
from tests.support.reference import check_training, sgd
from tests.support.zoo import FEATURES, Mlp


def train_on_shapes(run, shapes):
    """`shapes[step][rank]` is a batch size and a length. Returns the number of forward graphs that ran."""
    optimizer = sgd(run.model.parameters())
    graphs = []
    for step, by_rank in enumerate(shapes):
        for rank in run.turns():
            size, length = by_rank[rank]
            run.backward(run.loss(step, rank, size=size, length=length))
            if run.is_parallel:
                graphs.append(run.model.graphs["forward"])
        run.update(optimizer)
    return len({id(graph) for graph in graphs})


@pytest.mark.parametrize("name", sweep(["mlp", "nanogpt", "gpt2", "llama", "bert", "t5"], quick=["nanogpt"]))
@stages(2, among=[2, 3])
def test_new_lengths_and_batch_sizes_need_no_new_trace(ranks, zero, name):
    shapes = [[(3, 7), (3, 7)], [(3, 7), (3, 11)], [(5, 9), (3, 13)], [(2, 19), (6, 5)], [(4, 4), (3, 7)]]
    assert ranks.run(2, check_training, name, {"zero": zero}, train_on_shapes, shapes=shapes) == [1, 1]


@stages(0, 2, 3)
def test_last_batch_may_hold_two_samples_and_one(ranks, zero):
    shapes = [[(3, 7), (3, 7)], [(3, 7), (3, 7)], [(2, 7), (1, 7)], [(3, 1), (3, 7)]]
    ranks.run(2, check_training, "mlp", {"zero": zero}, train_on_shapes, shapes=shapes)


@stages(3)
def test_sizes_that_coincide_in_the_first_batch_may_differ_later(ranks, zero):
    shapes = [[(FEATURES, FEATURES), (1, 1)], [(3, 7), (4, 4)], [(FEATURES, 5), (3, 7)]]
    ranks.run(2, check_training, "mlp", {"zero": zero}, train_on_shapes, shapes=shapes)


class BranchOnLength(Mlp):
    def forward(self, x):
        output = super().forward(x)
        return output / x.shape[1] if x.shape[1] > 8 else output.sin()


@stages(3)
def test_branch_on_a_length_is_taken_anew_by_the_rank_that_crosses_it(ranks, zero):
    shapes = [[(3, 7), (3, 7)], [(3, 7), (3, 9)], [(3, 11), (3, 5)]]
    ranks.run(2, check_training, BranchOnLength, {"zero": zero}, train_on_shapes, shapes=shapes)
