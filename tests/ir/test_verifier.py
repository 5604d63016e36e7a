"""Each test breaks a sound program in one way."""

from dataclasses import replace

import pytest
import torch

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.verifier import play, verify
from autopar.passes import order
from tests.passes.programs import after_passes, of_shapes

aten = torch.ops.aten


def insert_after(anchor, target, *args):
    with anchor.graph.inserting_after(anchor):
        anchor.graph.call_function(target, args).meta["facts"] = facts(anchor)


def drop_facts(program):
    del program.calls(ops.result)[0].meta["facts"]


def mislabel_phase(program):
    node = program.calls(ops.keep_gradients)[-1]
    node.meta["facts"] = replace(facts(node), phase="forward")


def read_too_early(program):
    node = program.calls(ops.result)[0]
    ops.operand(node).prepend(node)


def work_in_place(program):
    node = program.calls(aten.sum.default)[0]
    insert_after(node, aten.relu_.default, node)


def view_a_bucket_in_flight(program):
    start = program.calls(ops.start_reduce)[0]
    insert_after(start, aten.alias.default, ops.operand(start))


def write_after_the_start(program):
    write = program.calls(ops.write_gradient)[0]
    next(each for each in ops.operand(write).users if each.target is ops.start_reduce).append(write)


def forget_the_wait(program):
    start = program.calls(ops.start_reduce)[-1]
    (wait,) = start.users
    wait.replace_all_uses_with(start)
    program.graph.erase_node(wait)


def wait_twice(program):
    start = program.calls(ops.start_reduce)[0]
    insert_after(start, ops.wait, start)


def write_twice(program):
    write = program.calls(ops.write_gradient)[0]
    insert_after(write, ops.write_gradient, *write.args)


def never_hand_on(program):
    start = program.calls(ops.start_reduce)[0]
    (wait,) = start.users
    for node in (*wait.users, wait, start):
        program.graph.erase_node(node)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_facts, "has no facts"),
        (mislabel_phase, "belongs to forward but stands in backward"),
        (read_too_early, "before it is defined"),
        (work_in_place, "works in place"),
        (view_a_bucket_in_flight, "is using it"),
        (write_after_the_start, "is using it"),
        (forget_the_wait, "exactly one wait"),
        (wait_twice, "exactly one wait"),
        (write_twice, "produced twice"),
        (never_hand_on, "handed on exactly once"),
    ],
)
def test_ill_formed_program_is_rejected(damage, message):
    program = after_passes(of_shapes([(3, 3)] * 4), 2, zero=2, bucket_mb=0)
    damage(program)
    with pytest.raises(VerifierError, match=message):
        verify(program)


def test_runner_names_the_pass_that_broke_the_program(monkeypatch):
    def careless(program, context):
        write_twice(program)
        return replace(program)

    monkeypatch.setitem(order.PASSES, "careless", careless)
    with pytest.raises(VerifierError, match=r"After the pass careless: .* produced twice"):
        after_passes(of_shapes([(3, 3)] * 4), 2, zero=2)


def test_buckets_in_different_orders_are_a_mismatch():
    both = (0, 1)
    with pytest.raises(VerifierError, match="Rank 0 calls a where rank 1 calls b"):
        play({0: [(both, "a"), (both, "b")], 1: [(both, "b"), (both, "a")]})


def test_call_that_one_rank_skips_is_a_deadlock():
    both = (0, 1)
    with pytest.raises(VerifierError, match="deadlock: rank 0 waits in b"):
        play({0: [(both, "a"), (both, "b")], 1: [(both, "a")]})


def test_cycle_across_groups_is_a_deadlock_although_each_group_agrees():
    a, b, c = ((0, 1), "a"), ((1, 2), "b"), ((0, 2), "c")
    play({0: [a, c], 1: [a, b], 2: [b, c]})
    with pytest.raises(VerifierError, match="deadlock: rank 0 waits in a; rank 1 waits in b; rank 2 waits in c"):
        play({0: [a, c], 1: [b, a], 2: [c, b]})
