"""One run of the model, forward and backward, on fake tensors."""

import contextvars
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn

from autopar.capture.branches import Branches, Findings
from autopar.capture.call import Call, require_dense, tags_of
from autopar.capture.fake_ops import FakeOps
from autopar.capture.functionalise import functionalise, mutates
from autopar.capture.graph import build_graph
from autopar.capture.outcome import Outcome
from autopar.capture.premises import ArgumentCopy, Premises
from autopar.capture.readable import IsCompiling
from autopar.capture.recorder import Recorder
from autopar.capture.simplify import simplify
from autopar.capture.sizes import SymbolicSizes
from autopar.capture.state.places import Kind, Place, Write
from autopar.capture.state.watcher import Watcher
from autopar.capture.tape import Record
from autopar.capture.traced import Trace
from autopar.capture.value_guards import Choices
from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import Facts, Origin, facts
from autopar.ir.program import Parameter, Program, Symbol
from autopar.torch_private import (
    ShapeEnv,
    fake_mode,
    memory_format_of,
    outside_recording,
    tracing,
    without_cudnn,
)


@dataclass(frozen=True)
class Approach:
    symbolic: frozenset[tuple[int, int]]
    reveals: bool = True
    """Whether libraries may test masks as they do in eager."""
    fixes_integers: bool = False


class Attempt:
    def __init__(
        self,
        parameters: tuple[Parameter, ...],
        call: Call,
        device: torch.device,
        choices: Choices | None,
        approach: Approach,
        findings: Findings,
    ) -> None:
        self.model, self.call, self.device, self.approach = call.model, call, device, approach
        self.parameters = parameters
        self.symbolic_sizes = SymbolicSizes()
        self.shape_env = self.symbolic_sizes.shape_env
        self.mode = fake_mode(self.shape_env)
        self.recorder = Recorder(call.model, len(call.tensors), FakeOps(self.mode), self._stand_in)
        self.branches = Branches(self.recorder, call.tensors, findings, approach.fixes_integers, choices)
        self.is_compiling = IsCompiling(True)
        self.buffers = {id(each): name for name, each in call.model.named_buffers()}
        self.fakes: dict[int, torch.Tensor] = {}
        """By the id of the real tensor."""
        self.reals: dict[int, torch.Tensor] = {}
        """By the id of its fake, each parameter and each tensor that was found in the model's state."""
        self.leaves: dict[Record, torch.Tensor] = {}
        self.names: dict[Record, str] = {}
        self.inner_results: dict[int, int] = {}
        self._hooks = ExitStack()
        """The collector cannot see through autograd's nodes, so a hook that stayed would keep the model for ever."""
        self.watcher = Watcher(self._stand_in, lambda fake: self.reals.get(id(fake)))
        self.watcher.accesses.is_throwaway = self.branches.is_exploring
        self.symbols: dict[str, tuple[torch.SymInt, int, int]] = {}
        self.sizes: list[tuple[int | str, ...]] = []
        self._symbol_names: dict[tuple[int, int], str] = {}

    def run(self) -> Trace:
        call, recorder = self.call, self.recorder
        grad = torch.set_grad_enabled
        enabled = torch.is_grad_enabled()
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            grad(enabled),
            tracing(self.mode, self.is_compiling),
        ):
            self._make_fakes()
            with self._running():
                # Context variables have no undo but a copy.
                outcome, expected = contextvars.copy_context().run(self._forward_and_backward)
            held = recorder.sort_inputs()
            # The casts that autocast made are on record, and it must add none where the model had turned it off.
            with torch.autocast(self.device.type, enabled=False):
                records, renamed = functionalise(recorder) if mutates(recorder.records) else (recorder.records, {})
        torch.clear_autocast_cache()
        renames = {old: new.node.expr for old, new in renamed.items() if hasattr(new, "node")}
        symbols = []
        for name, (size, tensor, dim) in self.symbols.items():
            if (expression := size.node.expr).is_Symbol and expression not in renames:
                renames[expression] = sympy.Symbol(name, integer=True, positive=True)
                symbols.append(Symbol(renames[expression], tensor, dim, call.tensors[tensor].shape[dim]))
        names = {record.facts.origin: name for record, name in self.names.items() if record.facts.origin}
        graph = build_graph(records, names, lambda each: self.shape_env.replace(each).xreplace(renames))
        program = Program(simplify(graph), self.parameters, tuple(symbols), expected, self.inner_results)
        code = self.shape_env.produce_guards_expression(
            [each[0] for each in self.symbols.values()], ignore_static=False
        )
        guard = partial(ShapeEnv().evaluate_guards_expression, code or "True")
        premises, known = self.premises(), [*outcome.known.values, *held]
        guards = (premises, tuple(self.sizes), guard, self.branches.guards())
        references = tuple(outcome.reference(each, premises) for each in known)
        edits = ((facts(ops.operand(node)).origin, facts(node).source) for node in program.calls(ops.write_back))
        edited = {
            each.index: line
            for each, line in edits
            if each and each.kind == "tensor" and each.index < len(call.tensors)
        }
        (returned, *writes), constants = outcome.nestings, recorder.constants[len(held) :]
        traced = Trace(program, *guards, returned, writes[0], writes[1], references, len(held), constants, edited)
        if isinstance(objects := premises.objects(call), str):
            raise CaptureError(f"The model reads something that is new each time: {objects}.")
        return traced.bound(objects, call)

    def premises(self) -> Premises:
        return self.arguments.premises(self.watcher.journal)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # With cuDNN, a recurrent layer whose weights were swapped compares their addresses.
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in self.model.modules())
        self.shape_env.ask = self.branches.answer
        try:
            with (
                without_cudnn() if is_recurrent else nullcontext(),
                self.recorder.revealing() if self.approach.reveals else nullcontext(),
                self.branches.watching(),
                self.recorder,
                self._hooks,
            ):
                yield
        finally:
            self.shape_env.ask = None
            self.watcher.journal.undo()

    def _make_fakes(self) -> None:
        call = self.call
        real: torch.Tensor
        for index, (real, described) in enumerate(zip(call.parameters, self.parameters, strict=True)):
            fake = self._make_fake(real, real.shape, self.device, described.memory_format)
            self._enter(real, fake, self._input(fake, Origin("parameter", index), "replicated"), described.name)
            self.reals[id(fake)] = real
        labels = {id(value): name for name, value in call.given[1].items()}
        for index, real in enumerate(call.tensors):
            self.sizes.append(tuple(self._size(index, dim, size) for dim, size in enumerate(real.shape)))
            shape = [self.symbols[each][0] if isinstance(each, str) else each for each in self.sizes[-1]]
            fake = self._make_fake(real, shape, self.device, memory_format_of(real))
            self._enter(real, fake, self._input(fake, Origin("tensor", index), "split"), labels.get(id(real), "input"))
            vars(self.fakes[id(real)]).update(tags_of(real))
        self.arguments = ArgumentCopy(call, [self.fakes[id(real)] for real in call.tensors])

    def _input(self, fake: torch.Tensor, origin: Origin, layout: Any) -> Record:
        return self.recorder.placeholder(fake, Facts(layouts={"dp": layout}, origin=origin))

    def _stand_in(self, real: torch.Tensor, is_state: bool = True) -> torch.Tensor | None:
        """The fake for a tensor. One that is met in the model's state for the first time becomes an input."""
        if id(real) not in self.fakes and is_state and not nn.parameter.is_lazy(real):
            require_dense([real])
            device = self.device if real.is_meta or id(real) in self.buffers else real.device
            with outside_recording(self.mode), torch.inference_mode(False):
                fake = self._make_fake(real, real.shape, device, memory_format_of(real))
                name = self.buffers.get(id(real), "attribute")
                self._enter(real, fake, self.recorder.hold(real, fake, name), name)
            self.reals[id(self.fakes[id(real)])] = real
        return self.fakes.get(id(real))

    def _size(self, tensor: int, dim: int, size: int) -> int | str:
        """Equal sizes in the same dimension of two tensors are taken to be one size, until a call shows otherwise."""
        if size < 2 or (tensor, dim) not in self.approach.symbolic:
            return size
        if (dim, size) not in self._symbol_names:
            stem = ("batch", "seq", "size")[min(dim, 2)]
            taken = sum(name.startswith(stem) for name in self.symbols)
            name = self._symbol_names[dim, size] = f"{stem}{taken + 1}" if taken else stem
            self.symbols[name] = (self.symbolic_sizes.new(name, size), tensor, dim)
            self.recorder.known.sizes.append((self.symbols[name][0].node.expr, tensor, dim))
        return self._symbol_names[dim, size]

    @staticmethod
    def _make_fake(real: torch.Tensor, shape: Sequence[Any], device: torch.device, order: Any) -> torch.Tensor:
        fake = torch.empty(shape, dtype=real.dtype, device=device, memory_format=order)
        fake.requires_grad_(real.requires_grad)
        return nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake

    def _enter(self, real: torch.Tensor, fake: torch.Tensor, record: Record, name: str) -> None:
        record.facts = replace(record.facts, module=name.rpartition(".")[0])
        if _origin(record).kind == "tensor" and type(real) is torch.Tensor and not real.is_meta:
            self.recorder.add_known(record)
        self.names[record], self.leaves[record] = name.replace(".", "_"), fake
        if real.requires_grad and not real.is_leaf:
            with self.recorder, torch.enable_grad():
                fake = fake.clone()  # The model may work in place on it, which autograd forbids on a leaf.
        self.fakes[id(real)] = fake

    def _forward_and_backward(self) -> tuple[Outcome, frozenset[int]]:
        journal, args, kwargs = self.watcher.journal, self.arguments.args, self.arguments.kwargs
        journal.meet([*self.model.modules(), *args, *kwargs.values()])
        output = self.watcher.run(self.model, *args, **kwargs)
        writes = journal.writes()
        outcome = Outcome(self.call, self.arguments, journal, self.fakes, self.reals)
        outcome.take(output, [*writes, *self._new_data()])
        results = outcome.results.values
        if any(id(each) in self.watcher.accesses.tagged for each in (*results, *self.fakes.values())):
            raise CaptureError("The model sets an attribute on a tensor that outlives the call, which a graph drops.")
        if any(isinstance(each, torch.Tensor) and each.retains_grad for each in results):
            raise CaptureError("The model calls retain_grad() on a tensor that outlives the call.")
        if self.recorder.edits_an_array and any(isinstance(each, np.ndarray) for each in journal.old.values()):
            raise CaptureError(f"The model edits a numpy array through a tensor ({self.recorder.edits_an_array}).")
        if any(self.fakes[id(each)].requires_grad != each.requires_grad for each in self.call.parameters):
            raise CaptureError("The model freezes or unfreezes one of its parameters in its forward.")
        for index, value in enumerate(results):
            self.recorder.sink(ops.result, value, index)
        expected = self._backward(results)
        if changed := journal.written_since(writes):
            raise CaptureError(
                f"A hook, a custom backward or a checkpointed block stores something in Python during backward "
                f"({changed}), which a graph would do only once."
            )
        return outcome, expected

    def _new_data(self) -> list[Write]:
        """What forward assigned to the `.data` of the state's tensors."""
        writes = []
        for record, fake in self.leaves.items():
            if id(self.recorder.follow(fake)) in self.recorder.reassigned:
                if _origin(record).kind == "parameter" or id(fake) not in self.reals:
                    raise CaptureError(
                        f"The model assigns to the .data of {self.names[record]} in its forward, which a graph can do "
                        "for buffers only."
                    )
                writes.append(Write(Place(fake, Kind.DATA), fake.detach(), []))
        return writes

    def _count_terms(self, index: int, gradient: torch.Tensor | None) -> None:
        """Autograd starts with a result's tangent, and adds what comes from each op that has read the result."""
        record, terms = self.recorder.producer(gradient), 0
        while record and record.target is torch.ops.aten.add.Tensor:
            record, terms = record.args[0], terms + 1
        if terms:
            self.inner_results[index] = terms

    def _backward(self, results: list[Any]) -> frozenset[int]:
        """Trace the gradients, and return the results that the loss presumably uses: the scalars, or else the first."""
        recorder = self.recorder
        roots = {i: each for i, each in enumerate(results) if isinstance(each, torch.Tensor) and each.requires_grad}
        leaves = {record: fake for record, fake in self.leaves.items() if fake.requires_grad}
        if not roots or not leaves or not torch.is_grad_enabled():
            return frozenset()
        recorder.start_backward()
        tangents = []
        for index, root in roots.items():
            tangents.append(torch.empty(root.shape, dtype=root.dtype, device=root.device))
            known = Facts(None, "backward", layouts={"dp": "split"}, origin=Origin("tangent", index))
            self.names[recorder.placeholder(tangents[-1], replace(known, feeds=frozenset({index})))] = (
                f"tangent_{index}"
            )
            if root.grad_fn:
                self._hooks.enter_context(root.register_hook(partial(self._count_terms, index)))
        custom = [
            node
            for node in autograd_nodes(roots.values())
            if isinstance(node, torch.autograd.function.BackwardCFunction)
        ]
        for node in custom:
            # A hand-written backward need not be linear, so whether it runs cannot be read from its data flow.
            self._hooks.enter_context(node.register_prehook(lambda outputs: recorder.depend(outputs, on=outputs)))
            self._hooks.enter_context(node.register_hook(lambda inputs, outputs: recorder.depend(inputs, on=outputs)))
        reassigned = recorder.reassigned.copy()
        with torch.autocast(self.device.type, enabled=False):
            if any(type(node).__name__ == "CheckpointFunctionBackward" for node in custom):
                # Reentrant checkpoints allow nothing else.
                self.watcher.run(torch.autograd.backward, list(roots.values()), tangents)
                gradients: Sequence[Any] = [leaf.grad for leaf in leaves.values()]
            else:
                gradients = self.watcher.run(
                    torch.autograd.grad, list(roots.values()), list(leaves.values()), tangents, allow_unused=True
                )
        for record, fake in self.leaves.items():
            if recorder.reassigned[id(recorder.follow(fake))] != reassigned[id(fake)]:
                raise CaptureError(
                    f"A hook or a checkpointed block assigns to the .data of {self.names[record]} during backward."
                )
        for record, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None and gradient.layout is not torch.strided:
                raise CaptureError(f"{self.names[record]} has a sparse gradient, and a graph makes dense ones only.")
            if gradient is not None:
                kind, index = _origin(record).kind, _origin(record).index
                recorder.sink(ops.gradient if kind == "parameter" else ops.input_gradient, gradient, index)
        return frozenset([index for index, root in roots.items() if not root.ndim] or list(roots)[:1])


def _origin(record: Record) -> Origin:
    assert record.facts.origin
    return record.facts.origin


def autograd_nodes(roots: Collection[torch.Tensor]) -> set[Any]:
    seen: set[Any] = set()
    pending: list[Any] = [root.grad_fn for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return seen
