"""What travels together, in which order, and when."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch
from torch import nn

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Parameter
from autopar.planner.skeleton import skeleton
from autopar.strategy import timetable
from autopar.verification.deadlock import find_conflict
from autopar.verification.rank_script import rank_script
from tests.passes.programs import after_passes, from_zoo, resolved, traced

KINDS = ["construction", "use", "greedy", "even"]
SMALL_MB = 0.02


def random_case(seed):
    """Mixed dtypes and frozen tensors, under any stage, partition and mesh."""
    draw = random.Random(seed)
    dtypes = (torch.float32, torch.float32, torch.bfloat16)
    parameters = tuple(
        Parameter(f"w{i}", (draw.randint(1, 40), draw.randint(1, 20)), draw.choice(dtypes), draw.random() < 0.8)
        for i in range(draw.randint(3, 20))
    )
    shard_size = draw.randint(2, 3)
    fields = {"zero": seed % 4, "partition": KINDS[seed // 4 % 4], "bucket_mb": draw.choice((0, 0.001, 0.004, 1))}
    return skeleton(parameters), shard_size * draw.randint(1, 2), fields | {"shard_size": shard_size}


def starts(program):
    return [node for node in program.nodes if node.target in ops.STARTS]


def start_order(program):
    return [(facts(node).phase, ops.name_of(node), ops.literal(node)) for node in starts(program)]


def computes(node):
    return node.target is ops.write_product or (
        isinstance(node.target, torch._ops.OpOverload) and not ops.is_view(node)
    )


def compute_between(program, first, last):
    nodes = list(program.nodes)
    return [node for node in nodes[nodes.index(first) + 1 : nodes.index(last)] if computes(node)]


@pytest.mark.parametrize("seed", range(32))
def test_every_gradient_is_in_exactly_one_bucket_within_the_cap(seed):
    program, world_size, fields = random_case(seed)
    final = after_passes(program, world_size, **fields)
    buckets = final.schedule.gradients
    trainable = [index for index, each in enumerate(program.parameters) if each.trainable]
    assert sorted(index for bucket in buckets for index in bucket.parameters) == trainable
    assert sorted(map(ops.literal, final.calls(ops.keep_gradients))) == list(range(len(buckets)))
    for bucket in (*buckets, *final.schedule.weights):
        members = [program.parameters[index] for index in bucket.parameters]
        assert len(members) == 1 or sum(each.nbytes for each in members) <= fields["bucket_mb"] * 2**20
        assert {each.dtype for each in members} == {bucket.dtype}
        assert all(before.stop <= after.start for before, after in pairwise(bucket.slots))
        assert bucket.slots[-1].stop <= bucket.numel


@pytest.mark.parametrize("seed", range(16))
def test_all_ranks_start_buckets_in_one_order(seed):
    program, world_size, fields = random_case(seed)
    orders = [start_order(after_passes(program, world_size, rank, **fields)) for rank in range(world_size)]
    assert orders[0]
    assert orders == [orders[0]] * world_size


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x).tanh()
        return x


@cache
def routed(*route):
    return traced(Routed(), x=torch.ones(3, 8), route=route)


@pytest.mark.parametrize("kind", ["construction", "even"])
@pytest.mark.parametrize("zero", range(4))
def test_other_traces_keep_to_the_settled_schedule(zero, kind):
    resolution = resolved(routed(*range(6)), 4, zero=zero, shard_size=2, partition=kind, bucket_mb=0.0003)
    first = resolution.run_passes(routed(*range(6)), 0, resolution.settled)[-1].program
    settled = replace(resolution.settled, schedule=first.schedule)
    others = (routed(5, 4, 3, 2, 1, 0), routed(2), routed(3, 0, 3, 5))
    programs = [first, *(resolution.run_passes(each, rank, settled)[-1].program for rank, each in enumerate(others, 1))]
    assert len(start_order(first)) >= 6
    assert [start_order(each) for each in programs] == [start_order(first)] * 4
    table = timetable(resolution.strategy)
    assert find_conflict({each.rank: rank_script([each], table, each) for each in programs}) is None


@pytest.mark.parametrize("kind", ["construction", "even"])
@pytest.mark.parametrize("zero", range(4))
def test_each_bucket_starts_as_soon_as_it_is_complete(zero, kind):
    final = after_passes(from_zoo("nanogpt"), 2, zero=zero, partition=kind, bucket_mb=SMALL_MB)
    reductions = [node for node in starts(final) if node.target is not ops.start_gather]
    assert len(reductions) > 8
    for start in reductions:
        writes = (node for node in final.nodes if node.target in ops.WRITES)
        *_, last_write = (node for node in writes if start.args[0] in (node, node.args[0]))
        # One op may finish several gradients at once, as a layer norm's backward does.
        assert not compute_between(final, last_write, start), start


@pytest.mark.parametrize("zero", range(4))
def test_reductions_run_behind_compute(zero):
    final = after_passes(routed(*range(6)), 2, zero=zero, bucket_mb=0.0003)
    *early, _ = (node for node in starts(final) if node.target is not ops.start_gather)
    assert len(early) == 5
    assert all(compute_between(final, start, *start.users) for start in early)


@pytest.mark.parametrize("kind", ["construction", "even"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_gathers_are_prefetched_one_ahead(phase, kind):
    final = after_passes(routed(*range(6)), 2, zero=3, partition=kind, bucket_mb=0.0003)
    gathers = [node for node in final.phase(phase) if node.target is ops.start_gather]
    assert len(gathers) >= (5 if phase == "forward" else 4)
    assert all(compute_between(final, start, *start.users) for start in gathers[1:])
    in_flight = 0
    for node in final.phase(phase):
        in_flight += (node in gathers) - (node.target is ops.wait and node.args[0] in gathers)
        assert in_flight <= 2


@pytest.mark.parametrize("kind", ["construction", "even"])
def test_backward_keeps_only_the_last_gather_of_forward_alive(kind):
    final = after_passes(from_zoo("nanogpt"), 2, zero=3, partition=kind, bucket_mb=SMALL_MB)
    read = {ops.view_base(source) for node in final.phase("backward") for source in node.all_input_nodes}
    gathered = [each for each in read if each.target is ops.wait and each.args[0].target is ops.start_gather]
    kept = {ops.literal(each.args[0]) for each in gathered if facts(each).phase == "forward"}
    assert len(kept) == 1 and len(set(gathered)) > 4


@pytest.mark.parametrize(
    ("zero", "phases"), [(0, set()), (1, {"update"}), (2, {"update"}), (3, {"forward", "backward"})]
)
def test_weights_travel_after_the_step_or_before_use(zero, phases):
    final = after_passes(routed(*range(6)), 2, zero=zero)
    assert {facts(node).phase for node in final.calls(ops.start_gather)} == phases
