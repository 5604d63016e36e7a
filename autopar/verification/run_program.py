"""Run the program as it stands after any pass, through the real emitter and collectives, and keep its values."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from autopar.ir import ops
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Builder, Program
from autopar.runtime.emit import emit
from autopar.runtime.executable import Executable, Session
from autopar.runtime.sharded_tensor import ShardedTensor
from autopar.runtime.split_result import SplitResult
from autopar.runtime.step import Step
from autopar.verification.observed import Observed, tangents
from autopar.verification.pinning import pinned


def run_program(
    program: Program,
    session: Session,
    parameters: Sequence[torch.Tensor],
    tensors: Sequence[torch.Tensor],
    names: Collection[str],
) -> Observed:
    """`parameters` are whole, and `names` are the nodes to keep.

    Gradients are local until the program has buckets, and then whole and averaged over the data-parallel ranks.
    """
    seen = Observed()
    tensors = [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
    tapped = _with_taps(program, names, seen)
    if has_buckets(program):
        results = _run_with_buckets(tapped, session, tensors, seen)
    else:
        results = _run_without_buckets(tapped, session, parameters, tensors, seen)
    for index, result in sorted(results.items()):
        seen.outlets["result", index] = _whole(result)
    for node in program.calls(ops.write_back):
        if (origin := facts(ops.operand(node)).origin) and origin.kind == "tensor":
            seen.outlets["update", origin.index] = tensors[origin.index].detach()
    return seen


def has_buckets(program: Program) -> bool:
    """A pass may settle the schedule before another one writes it into the graph."""
    return any(node.target in (*ops.BUCKET_STARTS, ops.open_bucket, ops.keep_gradients) for node in program.nodes)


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


def _run_without_buckets(
    program: Program, session: Session, parameters: Sequence[torch.Tensor], tensors: list[torch.Tensor], seen: Observed
) -> dict[int, Any]:
    world, placeholders = session.gradients.world, program.placeholders("parameter")

    def local(index: int) -> torch.Tensor:
        weight = parameters[index].detach().to(facts(placeholders[index]).value.dtype).contiguous()
        split = program.splits.get(index)
        return split.split.take(weight, world.index("tp"), world.mesh.tp) if split else weight

    unsharded: Any = SimpleNamespace(world=world, weights=SimpleNamespace(read=local))
    sizes = {each.symbol.name: each.hint for each in program.symbols}
    step = Step(unsharded, None, sizes)  # type: ignore[arg-type]
    with torch.no_grad():
        values = {("tensor", index): tensor for index, tensor in enumerate(tensors)}
        results, saved = emit(program, "forward", world.backend).forward(step, values)
        roots = {index: results[index] for index in program.placeholders("tangent")}
        saved |= {("tangent", index): each for index, each in tangents(roots, world.index("dp")).items()}
        for index, gradient in emit(program, "backward", world.backend).forward(step, saved)[0].items():
            seen.outlets[("gradient", ~index) if index < 0 else ("input gradient", index)] = gradient
    return results


def _run_with_buckets(
    program: Program, session: Session, tensors: list[torch.Tensor], seen: Observed
) -> dict[int, Any]:
    results = dict(enumerate(Executable(program, session)(tensors)))
    roots = {index: results[index] for index in program.placeholders("tangent")}
    if roots:
        given = tangents(roots, session.gradients.world.index("dp"))
        torch.autograd.backward(list(roots.values()), list(given.values()))
    parameters = session.gradients.weights.parameters
    seen.outlets |= {("gradient", i): _whole(each.grad) for i, each in enumerate(parameters) if each.grad is not None}
    seen.outlets |= {("input gradient", i): each.grad for i, each in enumerate(tensors) if each.grad is not None}
    for parameter in parameters:
        parameter.grad = None
    return results


def _whole(value: Any) -> Any:
    value = value.whole() if isinstance(value, ShardedTensor | SplitResult) else value
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
