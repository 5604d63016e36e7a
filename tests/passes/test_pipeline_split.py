"""The cut, what crosses it, and the timetables."""

import random
from itertools import combinations, pairwise, product

import pytest
import torch
from torch import nn

from autopar.errors import VerifierError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.pipeline import Task, Timetable
from autopar.passes.pipeline_split.cutting import unit_seconds, units
from autopar.passes.pipeline_split.dataflow import Dataflow
from tests.passes.programs import after_passes, from_zoo, resolved, traced
from tests.support.timetables import verify_timetable
from tests.support.zoo import HIDDEN

PLAIN = {"zero": 0, "sequence_parallel": False, "recompute": "none"}


@pytest.mark.parametrize("seed", range(3))
def test_the_heaviest_stage_is_as_light_as_any_cut_between_blocks_allows(seed):
    widths = random.Random(seed).choices([64, 512, 2048, 8192], k=8)
    blocks = (nn.Sequential(nn.Linear(256, each), nn.GELU(), nn.Linear(each, 256)) for each in widths)
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(9000, 256), nn.Sequential(*blocks), nn.Linear(256, 9000))
    program = traced(model, input=torch.zeros(8, 512, dtype=torch.long))
    for pp in (2, 3, 5):
        resolution, flow = resolved(program, pp, pp=pp, **PLAIN), Dataflow(program)
        loads = list(map(sum, unit_seconds(program, flow, units(program, flow), resolution.costs(program))))
        assert len(loads) == 10 and min(loads) > 0
        cuts = ((0, *inner, len(loads)) for inner in combinations(range(1, len(loads)), pp - 1))
        best = min(max(sum(loads[start:stop]) for start, stop in pairwise(cut)) for cut in cuts)
        assert max(map(sum, resolution.settled.cut.seconds)) == pytest.approx(best, rel=1e-4)


def sent_numels(program, phase):
    sends = (ops.operand(each) for each in program.calls(ops.send) if facts(each).phase == phase)
    return [int((facts(each).value.numel * 1).subs(program.hints)) for each in sends]


def test_only_a_slice_of_the_hidden_states_crosses_and_the_tied_gradient_does_not():
    fields = {**PLAIN, "pp": 2, "tp": 2, "sequence_parallel": True}
    first, last = (after_passes(from_zoo("nanogpt"), 4, rank, **fields) for rank in (0, 2))
    assert sent_numels(first, "forward") == sent_numels(last, "backward") == [3 * 4 * HIDDEN]


def test_masks_and_rotary_tables_are_made_where_they_are_needed():
    first = after_passes(from_zoo("llama"), 2, **PLAIN, pp=2)
    assert sent_numels(first, "forward") == [3 * 7 * HIDDEN]


def test_every_timetable_runs_under_blocking_sends_and_keeps_its_bound_on_forwards_in_flight():
    kinds = ("1f1b", "gpipe", "interleaved", "forward")
    for kind, ranks, turns, count in product(kinds, (2, 3, 5), (1, 2, 3), (1, 2, 3, 5, 7, 12)):
        verify_timetable(table := Timetable(kind, ranks, turns, count))
        for rank in range(ranks) if kind != "forward" else ():
            changes = torch.tensor([-1 if task.is_backward else 1 for task in table.tasks(rank)])
            assert changes.cumsum(0).max() == table.in_flight(rank)


@pytest.mark.parametrize(("kind", "turns"), [("1f1b", 1), ("gpipe", 1), ("interleaved", 3)])
def test_the_bubble_is_one_stage_per_other_rank(kind, turns):
    times = Timetable(kind, 4, turns, 8).nominal_times
    assert max(stop for _, stop in times.values()) == 3 * (8 * turns + 3)


class Hasty(Timetable):
    """Every rank makes all its sends before it receives anything that it does not need yet."""

    def script(self, rank):
        entries = []
        for task in self.tasks(rank):
            sender = Task(task.stage + (1 if task.is_backward else -1), *task[1:])
            entries += [(self.message(sender),)] if 0 <= sender.stage < self.stages else []
            entries += [task, (self.message(task),)] if self.message(task) else [task]
        return entries


def test_sends_that_are_not_batched_with_their_receives_are_a_deadlock():
    with pytest.raises(VerifierError, match="deadlocks"):
        verify_timetable(Hasty("1f1b", 2, 1, 4))
