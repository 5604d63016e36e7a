"""Compare the captured program with the model itself, by its modules' outputs and its gradients."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from autopar.capture.call import describe_call, split_example
from autopar.capture.nesting import Constant, Leaves, flatten, is_attention_cache
from autopar.capture.state.places import Kind
from autopar.capture.trace import trace
from autopar.capture.traced import Trace
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.torch_private import pytree
from autopar.verification.closeness import describe, error, outlet_errors, tolerance
from autopar.verification.observed import Observed, tangents
from autopar.verification.outlets import outlet_name, sinks
from autopar.verification.pinning import Pinned
from autopar.verification.report import Check, Difference


@dataclass(frozen=True)
class _Output:
    module: str
    value: torch.Tensor


def check_capture(
    name: str,
    model: nn.Module,
    example_inputs: Any,
    traced: Trace,
    captured: Observed,
    dp_rank: int,
    autocast: torch.autocast,
) -> Check:
    """This runs `model`, and so changes its gradients and buffers."""
    program, allowed = traced.program, tolerance(traced.program)
    eager, outputs = _run_eager(model, example_inputs, captured, dp_rank, autocast)
    errors = outlet_errors(captured.outlets, eager.outlets)
    matches = _match_outputs(program, captured, outputs)
    wrong = {outlet: found for outlet, found in errors.items() if found > allowed}
    if not wrong:
        agreeing = sum(found <= allowed for _, _, found in matches)
        gradients = sum(kind == "gradient" for kind, _ in errors)
        largest = max(errors.values(), default=0.0)
        return Check(name, f"ok: {agreeing} module outputs and {gradients} gradients, largest error {largest:.0e}")
    order = {node: position for position, node in enumerate(program.nodes)}
    # Sinks stand in the parameters' order. What they read stands in the order in which it was computed.
    sources = {outlet: sink.all_input_nodes[-1] for outlet, sink in sinks(program).items() if sink.all_input_nodes}
    differences = [
        Difference(order[node], "forward", module, facts(node).source, "the module's output", describe(found, allowed))
        for module, node, found in matches
        if found > allowed
    ][:1]
    for outlet, found in wrong.items():
        node = sources.get(outlet) or program.placeholders("parameter").get(outlet[1]) or next(program.nodes)
        phase = "backward" if "gradient" in outlet[0] else "forward"
        position = order[node] if outlet in sources else len(order)
        where = (position, phase, facts(node).module, facts(node).source)
        differences.append(Difference(*where, outlet_name(program, outlet), describe(found, allowed)))
    return Check(name, "DIFFERS from the original model", min(differences, key=lambda each: each.position))


def _run_eager(
    model: nn.Module, example_inputs: Any, captured: Observed, dp_rank: int, autocast: torch.autocast
) -> tuple[Observed, list[_Output]]:
    args, kwargs = split_example(example_inputs)
    call = describe_call(model, args, kwargs)
    with autocast:
        traced = trace(call, torch.device("cpu"))  # The same program, with this model's own tensors and places.
    parameters, tensors = call.parameters, traced.inputs(call)
    for each in (*parameters, *tensors):
        each.grad = None
    outputs: list[_Output] = []

    def keep(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        leaves = pytree.tree_leaves(output)
        outputs.extend(_Output(path, each.detach().clone()) for each in leaves if isinstance(each, torch.Tensor))

    hooks = [module.register_forward_hook(partial(keep, path)) for path, module in model.named_modules()]
    pinning = Pinned if any(map(ops.is_random, traced.program.nodes)) else nullcontext
    with pinning(), autocast:
        returned = model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    results = {index: value for (kind, index), value in captured.outlets.items() if kind == "result"}
    # What forward stores in Python, such as an auxiliary loss, is a result too.
    output, writes = traced.outcome(list(results.values()))
    writes = [each for each in writes if not each.steps or each.place.kind is Kind.CONTENTS]
    stored = [each.place.get()[-len(each.steps) :] if each.steps else each.place.get() for each in writes]
    ours = _tensors_of((output, [each.steps or each.value for each in writes]))
    indices = {id(value): index for index, value in results.items()}
    theirs = _tensors_of((returned, stored))
    results |= {indices[id(each)]: other for each, other in zip_longest(ours, theirs) if id(each) in indices}
    roots = {index: results[index] for index in traced.program.placeholders("tangent")}
    roots = {index: each for index, each in roots.items() if each is not None and each.requires_grad}
    if given := list(tangents(roots, dp_rank).values()):
        with pinning():
            torch.autograd.backward(list(roots.values()), given)
    seen = Observed()
    seen.outlets |= {("result", i): each.detach() if torch.is_tensor(each) else each for i, each in results.items()}
    seen.outlets |= {(kind, index): tensors[index].detach() for kind, index in captured.outlets if kind == "update"}
    seen.outlets |= {("gradient", i): each.grad for i, each in enumerate(parameters) if each.grad is not None}
    seen.outlets |= {("input gradient", i): each.grad for i, each in enumerate(tensors) if each.grad is not None}
    return seen, outputs


def _tensors_of(output: Any) -> list[torch.Tensor]:
    leaves = Leaves()
    flatten(output, leaves, lambda each: Constant(type(None), None) if is_attention_cache(each) else None)
    return leaves.values


def _match_outputs(program: Program, captured: Observed, outputs: list[_Output]) -> list[tuple[str, Any, float]]:
    """A graph does not mark a module's output, so it is the closest of the values of its shape that the module made."""
    made = defaultdict(list)
    for node in program.phase("forward"):
        if node.name in captured.values:
            path = facts(node).module.split(".")
            for module in {".".join(path[:length]) for length in range(len(path) + 1)}:
                made[module, captured.values[node.name].shape].append(node)
    matches, allowed = [], tolerance(program)
    for output in outputs:
        if candidates := made[output.module, output.value.shape][::-1]:
            errors = (error(captured.values[node.name], output.value) for node in candidates)
            last = error(captured.values[candidates[0].name], output.value)
            matches.append((output.module, candidates[0], next((each for each in errors if each <= allowed), last)))
    return matches
