"""What each rank of `verify` does: compile for real, then play, run and compare the program after every pass."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autopar.capture.call import split_example
from autopar.compiler.engine import Engine
from autopar.errors import AutoparError
from autopar.ir import ops
from autopar.ir.program import Program
from autopar.kernels.padding import pack_tangent
from autopar.module.entry import compile
from autopar.passes.order import Outcome
from autopar.passes.user_pass.definition import Pass
from autopar.strategy import Strategy, compute_dtype, timetable
from autopar.verification.against_capture import Baseline
from autopar.verification.against_eager import check_capture
from autopar.verification.deadlock import find_conflict
from autopar.verification.observed import Observed
from autopar.verification.rank_script import rank_script
from autopar.verification.report import Check, Difference, Report
from autopar.verification.run_program import run_program

_PINNED = "Random ops are pinned on both sides: dropout keeps every element (and still scales), and noise is constant."


def check_rank(model: nn.Module, strategy: Strategy, example_inputs: Any, passes: Sequence[Pass] = ()) -> Report:
    """The same report on every rank. `model` and the inputs are this process's to use up."""
    twin, twin_inputs = copy.deepcopy((model, example_inputs))
    engine = compile(twin, replace(strategy, capture="graph"), example_inputs=twin_inputs, passes=passes)._engine
    call, world = engine.describe(*split_example(twin_inputs)), engine.world
    traced, compiled = engine.compiled_for(call, False, engine.traces.find(call))
    tensors = traced.inputs(call)
    weights = [each.detach().clone() for each in model.parameters()]

    masks: dict[int, Any] = {}

    def run(stages: Sequence[Outcome], names: frozenset[str]) -> Observed:
        try:
            return run_program([each.program for each in stages], engine.session, weights, tensors, names, masks)
        except AutoparError:
            raise
        except Exception as error:
            raise AutoparError(
                f"The program after the pass {stages[0].name} fails to run: {type(error).__name__}: {error}"
            ) from error

    by_pass = list(zip(*compiled.outcomes, strict=True))
    first = by_pass[0][0]
    captured = run([first], frozenset(node.name for node in first.program.nodes))
    low = compute_dtype(strategy)
    autocast = torch.autocast("cpu", low, enabled=low is not None, cache_enabled=False)
    against_eager = check_capture(
        first.name, model, example_inputs, compiled.trace, captured, world.index("batch"), autocast
    )
    checks = [_agree(against_eager)]
    if packed := next((each for each in by_pass if any(pass_.program.calls(pack_tangent) for pass_ in each)), None):
        # Padded outputs are zero from that pass on, so they are left out on both sides.
        masks.update(dict.fromkeys(first.program.placeholders("tangent"), 0))
        outputs = {index: each for (kind, index), each in run(packed, frozenset()).outlets.items() if kind == "result"}
        masks.update(
            {index: outputs[index].ne(0).any(-1, keepdim=True) if outputs[index].ndim else 1 for index in masks}
        )
        captured = run([first], frozenset(captured.values))
    baseline = Baseline(first.program, captured, world, masks)
    for previous, stages in pairwise(by_pass):
        outcome, programs = stages[0], [each.program for each in stages]
        if any(each.difference for each in checks):
            checks.append(Check(outcome.name, "not checked"))
        elif all(_from_all(all(each.graph is was.program.graph for each, was in zip(programs, previous, strict=True)))):
            checks.append(Check(outcome.name, "ok: the graph is unchanged"))
        elif conflict := _conflict(programs, engine):
            # Running it would hang, or add up unrelated buffers.
            checks.append(Check(outcome.name, "OUT OF STEP", conflict))
        else:
            checks.append(_agree(baseline.check(outcome.name, programs, run(stages, baseline.names))))
    notes = [_PINNED] if any(map(ops.is_random, first.program.nodes)) else []
    notes += ["Outputs at padded positions are not compared."] if masks else []
    notes += [f"The original model ran under autocast to {low}."] if low else []
    notes += [] if first.program.trains else ["No output requires grad, so there is no backward to compare."]
    resolved = replace(engine.resolution.strategy, capture=strategy.capture)
    headline = f"{type(model).__name__} on {world.size} CPU rank(s), {resolved}"
    return Report(headline, tuple(checks), tuple(notes))


def _conflict(stages: Sequence[Program], engine: Engine) -> Difference | None:
    """Play every rank's own stages against the others'. All ranks reach the same verdict."""
    # A pipeline exchanges the weights of all of a rank's stages together, by a program that was not traced.
    complete = engine.session.complete
    exchange = complete.program if stages[0].cut and complete else stages[0]
    script = rank_script(stages, timetable(engine.resolution.strategy), exchange)
    if (found := find_conflict(dict(enumerate(_from_all(script))))) is None:
        return None
    place = found.place
    return Difference(0, place.phase, place.module, place.source, "communication", found.description, found.rank)


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _agree(own: Check) -> Check:
    """The earliest difference that any rank found, or else rank 0's verdict."""
    checks = _from_all(own)
    found = [(each.difference.position, rank) for rank, each in enumerate(checks) if each.difference]
    if not found:
        return checks[0]
    rank = min(found)[1]
    return replace(checks[rank], difference=replace(checks[rank].difference, rank=rank))
