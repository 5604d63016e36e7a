"""Each test breaks a sound program in one way."""

from dataclasses import replace

import pytest
import torch

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder
from autopar.ir.verifier import verify
from autopar.passes.declaration import Declaration
from autopar.passes.order import PASSES
from tests.passes.programs import after_passes, of_shapes, resolved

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


def copied(program):
    builder = Builder()
    for node in program.nodes:
        builder.copy(node)
    return builder.graph


def test_runner_names_the_pass_that_broke_the_program():
    def careless(program, context):
        write_twice(program)
        return replace(program, graph=copied(program))

    program = of_shapes([(3, 3)] * 4)
    resolution = replace(resolved(program, 2, zero=2), order=[*PASSES, Declaration("careless", careless, "offload")])
    with pytest.raises(VerifierError, match=r"After the pass careless: .* produced twice"):
        resolution.run_passes(program, 0)
