"""Each rank's own program is played against the others'. Faults are planted in one rank's."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch.distributed as dist

import autopar
from autopar import Pass, Strategy
from autopar.ir import ops
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts
from autopar.ir.pipeline import Timetable
from autopar.ir.program import Builder
from autopar.strategy import timetable
from autopar.verification.check import check_rank
from autopar.verification.deadlock import find_conflict
from autopar.verification.rank_script import GroupCall, Place, Transfer, rank_script
from tests.gpu.nccl_rules import nccl_rules
from tests.module.test_pipeline import Skipping
from tests.passes.programs import from_zoo, resolved
from tests.support.marks import sweep
from tests.support.zoo import ZOO, Workload

THREE_AXES = {"tp": 2, "pp": 2, "zero": 3, "sequence_parallel": True, "micro_batches": 3, "bucket_mb": 0.01}


def programs_by_rank(name, world_size, **fields):
    """Each rank's stages, from passes run for that rank, with the schedule of the stage's first."""
    traced = from_zoo(name)
    resolution = resolved(traced, world_size, **fields)
    table, mesh = timetable(resolution.strategy), resolution.mesh
    programs = {rank: [] for rank in range(world_size)}
    for rank, stages in programs.items():
        for turn in range(table.virtual_stages):
            first = programs[mesh.group("stage", rank)[0]]
            settled = replace(resolution.settled, schedule=first[turn].schedule if first[turn:] else None)
            stages.append(resolution.run_for_group(replace(traced, virtual_stage=turn), rank, settled)[1][-1].program)
    return programs, table


@cache
def three_axes():
    return programs_by_rank("nanogpt", 8, recompute="none", **THREE_AXES)


def conflict_of(programs, table, tables=()):
    tables = dict.fromkeys(programs, table) | dict(tables)
    return find_conflict({rank: rank_script(stages, tables[rank], stages[0]) for rank, stages in programs.items()})


def test_tensor_data_and_pipeline_parallel_ranks_fit_each_other():
    programs, table = three_axes()
    assert conflict_of(programs, table) is None
    for (stage,) in programs.values():
        script = rank_script([stage], table, stage)
        assert {each.collective.axis for each in script if isinstance(each, GroupCall)} - {"team"} == {"tp", "shard"}
        subjects = [each.subject for entry in script if isinstance(entry, tuple) for each in entry]
        # Only the shard that owns the tied embedding has a gradient to sum over the stages.
        owns = stage.partition.places[0][0].bucket.owner == stage.mesh.index("shard", stage.rank)
        assert len(subjects) >= 2 * 3 and subjects[2 * 3 :] == ["a gradient's term", "a gradient's sum"] * owns


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "world_size", "fields"),
    [
        ("t5", 8, {"zero": 2, "partition": "even", "recompute": "full"}),
        ("llama", 16, {"tp": 4, "zero": 1, "schedule": "gpipe"}),
        ("gpt2", 16, {"shard_size": 2, "schedule": "interleaved", "micro_batches": 4}),
    ],
)
def test_other_models_meshes_and_schedules_fit(name, world_size, fields):
    assert conflict_of(*programs_by_rank(name, world_size, **THREE_AXES | fields)) is None


def in_phase(program, target, phase):
    return [node for node in program.calls(target) if facts(node).phase == phase]


def swap_two_buckets(program):
    first, second = in_phase(program, ops.start_gather, "forward")[:2]
    first.prepend(second)


def swap_sums_of_one_size(program):
    first, second = in_phase(program, ops.start_reduce_scatter, "forward")[:2]
    assert facts(first).value == facts(second).value
    first.prepend(second)


def cross_two_axes(program):
    """The order within each group stays as it is."""
    nodes = [node for node in program.phase("backward") if node.target in ops.STARTS]
    bucket, activation = next(
        (node, following)
        for node, following in pairwise(nodes)
        if node.target in ops.BUCKET_STARTS and following.target not in ops.BUCKET_STARTS
    )
    bucket.prepend(activation)


def forget_a_message(program):
    program.graph.erase_node(in_phase(program, ops.send, "backward")[0])


def untie(program):
    homes = tuple(frozenset({max(each)}) for each in program.cut.homes)
    return replace(program, cut=replace(program.cut, homes=homes))


@pytest.mark.parametrize(
    ("ranks_at_fault", "fault", "words"),
    [
        ([5], swap_two_buckets, ["rank 5 is in", "rank 7 is in", "weights"]),
        ([5], swap_sums_of_one_size, ["rank 5 is in reduce_scatter", "rank 4 is in reduce_scatter"]),
        ([5, 6], cross_two_axes, ["deadlock", "rank 4 waits", "rank 7 waits"]),
        ([5], forget_a_message, ["stage 1's backward of micro-batch 0 from rank 5 to rank 1 ()"]),
        ([5], untie, ["deadlock: rank 1 waits in the transfer of a gradient's term from rank 5"]),
    ],
)
def test_a_fault_in_some_ranks_programs_is_found(ranks_at_fault, fault, words):
    programs, table = three_axes()
    programs = dict(programs)
    for rank in ranks_at_fault:
        builder, (stage,) = Builder(), programs[rank]
        for node in stage.nodes:
            builder.copy(node)
        stage = replace(stage, graph=builder.graph)
        programs[rank] = [fault(stage) or stage]
    description = conflict_of(programs, table).description
    assert all(each in description for each in words), description


def test_a_stage_on_another_timetable_is_found():
    programs, table = three_axes()
    others = dict.fromkeys(range(4), Timetable("gpipe", 2, 1, 3))
    assert "deadlock" in conflict_of(programs, table, others).description


def call(name, *group):
    return GroupCall(group, Collective("all_reduce", "tp", 8), name, Place("forward"))


def test_a_cycle_across_groups_is_a_deadlock_although_each_group_agrees():
    a, b, c = call("a", 0, 1), call("b", 1, 2), call("c", 0, 2)
    assert find_conflict({0: [a, c], 1: [a, b], 2: [b, c]}) is None
    assert "deadlock" in find_conflict({0: [a, c], 1: [b, a], 2: [c, b]}).description
    assert "deadlock: rank 0 waits in all_reduce(a" in find_conflict({0: [a, a], 1: [a]}).description


def test_two_ranks_may_send_to_each_other_in_one_batch_only():
    there, back = (Transfer(sender, 1 - sender, "x", (), Place("forward")) for sender in (0, 1))
    assert find_conflict({0: [(there, back)], 1: [(back, there)]}) is None
    assert "deadlock" in find_conflict({0: [(there,), (back,)], 1: [(back,), (there,)]}).description


def scripted_and_issued(fields):
    """As kinds with their ranks. Besides the script, a step shares its loss along the pipeline."""
    workload = Workload(Skipping)
    batch = workload.batch(size=4)
    with nccl_rules() as rules:
        model = autopar.compile(workload.model(), fields, example_inputs=batch)
        rules.issued.clear()
        model.train_step(batch, loss_fn=lambda output, piece: output[0].mean() + output[1])
        issued = [(each.kind, each.ranks) for each in rules.issued]
    (compiled,) = model._engine._compiled
    stages = [outcomes[-1].program for outcomes in compiled.outcomes]
    scripted, rank = [], dist.get_rank()
    for entry in rank_script(stages, timetable(model.strategy), stages[0]):
        if isinstance(entry, tuple):
            scripted += [("send", (each.receiver,)) for each in entry if each.sender == rank]
            scripted += [("receive", (each.sender,)) for each in entry if each.receiver == rank]
        elif entry.place.phase != "update":
            scripted.append((entry.collective.kind, tuple(entry.group)))
    return scripted, issued[:-1]


def merged(calls):
    """A message travels tensor by tensor, so neighbouring transfers count once each."""
    result = []
    for each in calls:
        if len(each[1]) > 1:
            result.append(each)
        elif result and isinstance(result[-1], set):
            result[-1].add(each)
        else:
            result.append({each})
    return result


RUNS = [(4, 1, 3, "1f1b"), (4, 2, 0, "1f1b"), (4, 1, 1, "interleaved"), (8, 2, 2, "gpipe")]


@pytest.mark.parametrize(("world_size", "tp", "zero", "schedule"), sweep(RUNS, RUNS[:2]))
def test_the_script_is_what_the_runtime_does(ranks, world_size, tp, zero, schedule):
    fields = {"pp": 2, "tp": tp, "zero": zero, "schedule": schedule, "micro_batches": 2, "bucket_mb": 0.002}
    for scripted, issued in ranks.run(world_size, scripted_and_issued, fields):
        assert merged(scripted) == merged(issued)


def gather_in_another_order(graph_module, facts):
    if dist.get_rank() == 1:
        first, second = graph_module.graph.find_nodes(op="call_function", target=ops.start_gather)[:2]
        first.prepend(ops.operand(second))
        first.prepend(second)


def verify_with_a_fault():
    passes = [Pass("hasty", "bucket_communication", gather_in_another_order)]
    return check_rank(ZOO["mlp"].model(), Strategy(zero=3, bucket_mb=0.002), ZOO["mlp"].batch(), passes)


def test_verify_names_the_pass_after_which_the_ranks_do_not_fit(ranks):
    for report in ranks.run(2, verify_with_a_fault):
        assert not report.ok
        assert "after the pass hasty, in forward" in str(report)
        assert "rank 1 is in all_gather(torch.float64 weights" in str(report)
