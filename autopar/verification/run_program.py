"""Run the program as it stands after any pass, through the real emitter and collectives, and keep its values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Builder, Program
from autopar.runtime.comm.messages import Delivery, share
from autopar.runtime.comm.world import World
from autopar.runtime.execute.emit import emit
from autopar.runtime.execute.executable import Executable
from autopar.runtime.execute.lazy_result import LazyResult
from autopar.runtime.execute.session import Session
from autopar.runtime.execute.step import Step
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.verification.observed import Observed, tangents
from autopar.verification.pinning import pinned


def run_program(
    stages: Sequence[Program],
    session: Session,
    parameters: Sequence[torch.Tensor],
    tensors: Sequence[torch.Tensor],
    names: Collection[str],
    masks: Mapping[int, Any],
) -> Observed:
    """`stages` are this rank's, `parameters` are whole, and `names` are the nodes to keep.

    Each of `masks` multiplies a result's tangent.
    Gradients are local until the program has buckets, and then whole and averaged over the data-parallel ranks.
    """
    seen, world = Observed(), session.gradients.world
    tensors = [each.detach().clone() for each in tensors]
    is_cut = stages[0].cut is not None
    is_bucketed = has_buckets(stages[0], world)
    programs = [_with_taps(each, names, seen) for each in (stages if is_cut else stages[:1])]
    runners = [Executable(each, session) if is_bucketed else _Unbucketed(each, world, parameters) for each in programs]
    with (
        torch.no_grad(),
        runners[0].across_stages() if is_cut and isinstance(runners[0], Executable) else nullcontext(),
    ):
        _forward_and_backward(runners, len(stages) * world.mesh.size("pp") if is_cut else 1, tensors, seen, masks)
    for node in (node for each in programs for node in each.calls(ops.write_back)):
        if (origin := facts(ops.operand(node)).origin) and origin.kind == "tensor":
            seen.outlets["update", origin.index] = tensors[origin.index]
    if is_cut:
        payloads = [share(world, place, seen.outlets) for place in range(world.mesh.size("pp"))]
        seen.outlets = {}
        for outlet, value in (item for each in payloads for item in each.items()):
            seen.add(outlet, value)
    for index, parameter in enumerate(session.gradients.weights.parameters):
        if parameter.grad is not None:
            seen.outlets["gradient", index], parameter.grad = _whole(parameter.grad), None
    return seen


def _forward_and_backward(
    runners: Sequence[Any], count: int, tensors: list[torch.Tensor], seen: Observed, masks: Mapping[int, Any]
) -> None:
    """One stage after another."""
    world = runners[0].world

    def inbox(stage: int) -> dict[Any, Any]:
        return Delivery(world, (), (stage % world.mesh.size("pp"),)).wait()[0] if 0 <= stage < count else {}

    def hand_on(stage: int, outbox: dict[Any, Any]) -> None:
        Delivery(world, [(stage % world.mesh.size("pp"), outbox)] if 0 <= stage < count else [], ()).wait()
        outbox.clear()

    pending, results = [], []
    for runner in runners:
        stage = runner.program.stage if count > 1 else 0
        received = inbox(stage - 1)
        step, results, saved = runner.run_forward(tensors, 0, received, received.pop(None, {}))
        step.outbox[None] = step.sizes
        hand_on(stage + 1, step.outbox)
        pending.append((runner, stage, step, saved))
    seen.outlets |= {("result", index): _whole(each) for index, each in enumerate(results)}
    for runner, stage, step, saved in reversed(pending):
        used = frozenset(runner.program.placeholders("tangent"))
        given = tangents({index: results[index] for index in used} if stage == count - 1 else {}, world.index("batch"))
        given = {index: each * masks.get(index, 1) for index, each in given.items()}
        step.inbox = inbox(stage + 1)
        for index, gradient in (runner.run_backward(step, saved, given, used, None, False) if used else {}).items():
            seen.add(("gradient", ~index) if index < 0 else ("input gradient", index), gradient)
        hand_on(stage - 1, step.outbox)
        if step.resume:
            step.resume()


def has_buckets(program: Program, world: World) -> bool:
    """A pass may settle the schedule before another one writes it into the graph. A frozen stage has none to write."""
    own = any(node.target in (*ops.BUCKET_STARTS, ops.open_bucket, *ops.KEEPS) for node in program.nodes)
    return bool(world.roll_call("comparing a pass", "pp", numbers=(own, 0, 0))[0])


def _with_taps(program: Program, names: Collection[str], seen: Observed) -> Program:
    def tap(value: torch.Tensor, name: str) -> torch.Tensor:
        seen.values[name] = value.detach().clone()
        return value

    builder = Builder()
    for node in program.nodes:
        copy = builder.copy(node, draw=None)
        if ops.is_random(node):
            copy.target = _pin(node.target)
        elif node.target is ops.gradient:
            # The runtime has no op for a gradient outside a bucket, so it leaves as an input's does.
            copy.target, copy.args = ops.input_gradient, (copy.args[0], ~ops.literal(node))
        is_computed = node.op != "placeholder" and node.target not in ops.STARTS
        if is_computed and node.name in names and isinstance(facts(node).value, TensorType):
            builder.copies[node] = builder.call(tap, (copy, node.name), facts(copy), name=f"{node.name}_tap")
    return replace(program, graph=builder.graph)


def _pin(op: Any) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        return pinned(op, *args, **kwargs)

    return draw


class _Unbucketed:
    """Runs like an `Executable`, on weights that are split at most."""

    def __init__(self, program: Program, world: World, parameters: Sequence[torch.Tensor]) -> None:
        self.program, self.world, self._parameters = program, world, parameters
        self._placeholders = program.placeholders("parameter")

    def read(self, index: int) -> torch.Tensor:
        weight = self._parameters[index].detach().to(facts(self._placeholders[index]).value.dtype).contiguous()
        split = self.program.splits.get(index)
        weight = split.split.take(weight, *self.world.place("tp")) if split else weight
        group, groups = self.world.place("ep")
        return weight.chunk(groups)[group] if index in self.program.experts else weight

    def run_forward(self, tensors: list[torch.Tensor], seed: int, inbox: Any, known_sizes: Any) -> tuple[Any, ...]:
        unsharded: Any = SimpleNamespace(world=self.world, weights=self)
        sizes = {each.symbol.name: tensors[each.tensor].shape[each.dim] for each in self.program.symbols} | known_sizes
        step = Step(unsharded, None, sizes, seed, inbox=inbox)  # type: ignore[arg-type]
        values = {("tensor", index): tensor for index, tensor in enumerate(tensors)}
        results, saved = emit(self.program, "forward").forward(step, values)
        return step, [results[index] for index in range(len(results))], saved

    def run_backward(self, step: Step, saved: dict[Any, Any], given: dict[int, torch.Tensor], *case: Any) -> Any:
        saved |= {("tangent", index): each for index, each in given.items()}
        return emit(self.program, "backward").forward(step, saved)[0]


def _whole(value: Any) -> Any:
    value = value.whole() if isinstance(value, ShardedTensor | LazyResult) else value
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
