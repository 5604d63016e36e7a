"""A compiled program as one node of the user's autograd graph."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from autopar.errors import AutoparError, OutOfStepError
from autopar.ir import ops
from autopar.ir.facts import evaluate, facts
from autopar.ir.program import Program
from autopar.ir.sharding import Bucket
from autopar.ir.specialise import deferred_reductions, specialise, with_gradients_shown
from autopar.runtime.comm.batch_check import require_same_batch
from autopar.runtime.execute.draws import draw_seed
from autopar.runtime.execute.emit import emit, emit_backward, emit_update, saved_values
from autopar.runtime.execute.ending import EAGER
from autopar.runtime.execute.outputs import WAY_OUT, Outputs
from autopar.runtime.execute.rounds import Rounds
from autopar.runtime.execute.session import Session
from autopar.runtime.execute.step import Step
from autopar.runtime.state.stage_gradients import forget_copies, mark_those_elsewhere
from autopar.runtime.state.tensor_replicas import average_replicated, mean_tangents
from autopar.torch_private import memory_format_of, will_accumulate


@dataclass(frozen=True)
class _Backward:
    graphs: Sequence[fx.GraphModule]
    """Two where it pauses."""
    reads: frozenset[str]
    weights: frozenset[int]
    writes: frozenset[int]
    communicates: bool


class Executable:
    def __init__(self, program: Program, session: Session) -> None:
        assert program.schedule
        self.program, self.schedule, self.session = program, program.schedule, session
        self.world = session.gradients.world
        self._forward = emit(program, "forward")
        self._backwards: dict[Any, _Backward] = {}
        self._updates: dict[frozenset[int], fx.GraphModule] = {}
        self._outlines: dict[tuple[frozenset[int], bool], Program] = {}
        self._reductions: dict[frozenset[int], fx.GraphModule] = {}
        self.trainable = [index for index, parameter in enumerate(program.parameters) if parameter.trainable]
        self.differentiable = frozenset(program.placeholders("tangent"))
        self._inputs = {index: node for index, node in program.placeholders("tensor").items() if node.users}
        self._inputs_with_gradient = [ops.literal(node) for node in program.calls(ops.input_gradient)]
        self.written = {
            index for index, node in self._inputs.items() if any(each.target is ops.write_back for each in node.users)
        }
        self._identity = hash((tuple(self.trainable), self.schedule.bucket_bytes, self.schedule.forward))
        self.fingerprint = program.fingerprint
        self._masters = [
            index
            for index, node in program.placeholders("parameter").items()
            if node.users and program.parameters[index].needs_master
        ]
        self._batch = [
            index for index, node in program.placeholders("tensor").items() if facts(node).layout("dp") == "split"
        ]
        self._draws = self.world.size > 1 and any(facts(node).draw is not None for node in program.nodes)
        self._anchor = torch.empty(0, requires_grad=True)
        """An input whose gradient is wanted exactly when all gradients are: in a plain `backward()`."""

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """The program's results for these inputs, buffers and constants."""
        self.session.begin_call()
        if not self.differentiable:
            with torch.no_grad():
                return self.run_forward(tensors)[1]
        self.session.latest = self
        parameters = self.session.gradients.weights.parameters
        tensors = list(tensors)
        for index in set(self._inputs_with_gradient).intersection(self._batch):
            tensors[index] = tensors[index].to(self.world.device)  # Autograd takes the gradient back.
        edges = [parameters[index] for index in self.trainable] + [
            tensors[index] for index in self._inputs_with_gradient
        ]
        steps: list[Step] = []
        outputs = _Node.apply(self, tensors, steps, self._anchor, *edges)
        steps[0].outputs = Outputs(outputs, self.differentiable, self.program.inner_results)
        return outputs

    def run_forward(
        self,
        tensors: Sequence[torch.Tensor],
        seed: int | None = None,
        inbox: dict[Any, Any] | None = None,
        known_sizes: dict[str, Any] | None = None,
    ) -> tuple[Step, list[Any], dict[str, Any]]:
        """The step, the results and what is saved for backward. The options come from a pipeline."""
        self.session.graphs["forward"] = self._forward
        rounds = self._rounds("forward") if self.announce_forward() else None
        sizes = {each.symbol.name: tensors[each.tensor].shape[each.dim] for each in self.program.symbols}
        if seed is None:
            seed = draw_seed() if self._draws else 0
        if self.program.experts:
            self._require_same_exchanges()
        if self.world.mesh.size("team") > 1:
            seed = require_same_batch(
                self.world, "team", [tensors[index] for index in self._batch], self.fingerprint, seed
            )
        step = Step(self.session.gradients, self.schedule, sizes | (known_sizes or {}), seed, inbox=inbox or {})
        values = {("tensor", index): self._as_traced(index, tensors[index]) for index in self._inputs}
        step.rounds, step.loads = rounds, self.session.expert_loads
        for index in self._masters:
            values["parameter", index] = rounds.master(index) if rounds else step.weights.masters.read([index])[index]
        edited = {index: values["tensor", index] for index in self.written}
        with torch.autocast(self.world.device.type, enabled=False), self.world.computing("forward"):
            results, saved = self._forward.forward(step, values)
        if self.world.stopwatch and self.differentiable:
            self.world.stopwatch.on_saved(step, saved)
        if rounds:
            rounds.serve_the_others()
        for index, moved in edited.items():
            if moved is not tensors[index]:
                tensors[index].copy_(moved)
        return step, [results[index] for index in range(len(results))], saved

    @cached_property
    def _exchanges(self) -> str:
        starts = (node for node in self.program.nodes if node.target in ops.STARTS)
        return " ".join(ops.name_of(each) for each in starts if ops.axis_of(each) not in ("tp", "cp"))

    def _require_same_exchanges(self) -> None:
        if not self.world.is_same("in a forward with experts", self._exchanges, self._identity, "dp"):
            raise OutOfStepError(
                "The ranks' calls take different paths through the model, but under ep each layer of experts needs "
                "all of them at the same point. Make the same call on every rank, or use ep=1."
            )

    def _with_others_results(
        self, step: Step, results: frozenset[int], tangents: dict[int, torch.Tensor]
    ) -> tuple[frozenset[int], dict[int, torch.Tensor]]:
        """A rank's experts serve the others' backwards, so it runs that of every result that one of them has used."""
        results, placeholders = (
            self.world.union("in backward", results, axis="dp"),
            self.program.placeholders("tangent"),
        )
        for index in results - tangents.keys():
            if value := facts(placeholders[index]).value:
                sizes = [evaluate(each, step.sizes) for each in value.shape]
                tangents = tangents | {index: torch.zeros(sizes, dtype=value.dtype, device=self.world.device)}
        return results, tangents

    def announce_forward(self, is_eager: bool = False) -> bool:
        """Whether there are weights to gather, and some rank of the shard group runs eagerly."""
        activity = "in a forward for training" if self.differentiable else "in a forward without gradients"
        numbers = (int(is_eager), 0, 0)
        return bool(self.schedule.forward and self.world.roll_call(activity, "shard", self._identity, numbers)[0])

    def announce_backward(self, present: frozenset[int]) -> frozenset[int]:
        return self.world.union("in backward", present, self._identity)

    def communicates(self, backward: Program) -> bool:
        """A rank that runs eagerly may need weights that no graph would gather again."""
        return bool(self.schedule.forward) or any(
            each.target in ops.BUCKET_STARTS for each in backward.phase("backward")
        )

    def _rounds(self, phase: str) -> Rounds:
        return Rounds(self.session.gradients.weights, self.schedule, f"in an eager {phase}")

    def reductions(self, parameters: Collection[int] | None, defer: bool) -> Program:
        """Of backward, just what becomes of the buckets that have these parameters. None stands for all."""
        buckets = enumerate(self.schedule.gradients)
        numbers = frozenset(i for i, each in buckets if parameters is None or set(each.parameters) & set(parameters))
        if (numbers, defer) not in self._outlines:
            self._outlines[numbers, defer] = specialise(deferred_reductions(self.program, numbers), (), None, defer)
        return self._outlines[numbers, defer]

    def add_unreduced(self, gradients: dict[int, torch.Tensor]) -> bool:
        """Add to what `no_sync` has put off. False, with nothing done, if a parameter's reduction cannot wait."""
        family, partition = self.session.gradients, self.session.gradients.weights.partition
        buckets = [each for each in self.schedule.gradients if not gradients.keys().isdisjoint(each.parameters)]
        if gradients.keys() - self.trainable or any(partition.zero(each) >= 2 for each in buckets):
            return False
        for bucket in buckets:
            present, opened = family.existing() | gradients.keys(), family.open(bucket)
            for index in gradients.keys() & bucket.parameters:
                opened.write(index, gradients[index].to_dense().to(self.world.device))
            family.defer(bucket, opened, present, self.reduce_deferred)
        family.weights.flush()
        return True

    def _as_traced(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """An argument moves to the model's device. What the model edits is written back to where it came from."""
        if index in self._batch:
            tensor = tensor.to(self.world.device, non_blocking=tensor.is_cpu)
        return tensor if index in self.written else tensor.contiguous(memory_format=memory_format_of(tensor))

    def _wanted(self) -> frozenset[int] | None:
        """The parameters whose gradient the running backward asks for; None for all."""
        if torch.is_grad_enabled():
            raise AutoparError(
                "create_graph=True needs a second derivative of the compiled graph, which has none. Use "
                "Strategy(capture='eager'), or call torch.autograd.grad inside the model's forward, where it is traced."
            )
        if will_accumulate(self._anchor):
            return None
        parameters = self.session.gradients.weights.parameters
        verdicts = {index: will_accumulate(parameters[index]) for index in self.trainable}
        if None in verdicts.values():
            raise AutoparError(
                "A graph sends its parameters' gradients straight into buckets, so torch.autograd.grad cannot return "
                "them. Call backward() and read .grad, or use Strategy(capture='eager')."
            )
        return frozenset(index for index, wanted in verdicts.items() if wanted)

    def _backward_for(
        self, results: frozenset[int], wanted: frozenset[int] | None, defer: bool, shown: frozenset[int]
    ) -> _Backward:
        if (key := (results, wanted, defer, shown)) not in self._backwards:
            if (whole := with_gradients_shown(self.program, shown) if shown else self.program) is None:
                raise AutoparError(
                    "An output of the model has a hook or retains its gradient, but that is never whole: it is "
                    f"split over ranks or computed in chunks. {WAY_OUT}"
                )
            program = specialise(whole, results, wanted, defer)
            self._backwards[key] = _Backward(
                emit_backward(program),
                frozenset(each.name for each in saved_values(program)),
                _weights_read(program),
                frozenset(ops.literal(node) for op in ops.WRITES for node in program.calls(op)),
                self.communicates(program),
            )
        return self._backwards[key]

    def _from_autograd(
        self, step: Step, optimizer_steps: int, saved: dict[Any, Any], tangents: Sequence[torch.Tensor | None]
    ) -> list[Any]:
        given = {
            index: each for index, each in enumerate(tangents) if each is not None and index in self.differentiable
        }
        given = {} if self.session.is_idle else given
        assert step.outputs
        case = (frozenset(given), self._wanted(), self.session.defer, step.outputs.watched(given))
        if optimizer_steps != self.session.optimizer_steps and any(
            self.session.changed_at.get(index, 0) > optimizer_steps for index in self._backward_for(*case).weights
        ):
            raise AutoparError(
                "An optimizer step changed the weights between this forward and its backward. Call backward() first."
            )
        gradients = self.run_backward(step, saved, given, *case)
        return [None] * len(self.trainable) + [gradients.get(index) for index in self._inputs_with_gradient]

    def run_backward(
        self,
        step: Step,
        saved: dict[Any, Any],
        tangents: dict[int, torch.Tensor],
        results: frozenset[int],
        wanted: frozenset[int] | None,
        defer: bool,
        shown: frozenset[int] = frozenset(),
    ) -> dict[int, torch.Tensor]:
        """The backward of `results`, as `specialise` narrows it. Returns the gradients of the inputs.

        One that pauses leaves the rest to `step.resume`.
        """
        if self.program.experts:
            results, tangents = self._with_others_results(step, results, tangents)
        backward = self._backward_for(results, wanted, defer, shown)
        self.session.graphs.update(zip(("backward", "weight gradients"), backward.graphs, strict=False))
        session = self.session
        if session.has_ending:
            session.ending().finish_collecting()
        step.present, step.reducer, step.rounds = (
            backward.writes | session.gradients.existing(),
            self.reduce_deferred,
            None,
        )
        if backward.communicates:
            step.present = self.announce_backward(step.present)
        if EAGER in step.present:
            session.ending().expect_any(True, backward.writes)
            step.present, step.rounds = self.trainable, self._rounds("backward") if self.schedule.forward else None
        elif session.has_ending and session.ending().present is not None:
            session.ending().expect_any(False, backward.writes)
        if self.world.mesh.size("team") > 1:
            self.world.roll_call("in backward", "team", (self.fingerprint, sorted(results), sorted(step.present)))
            tangents = mean_tangents(self.world, tangents)
        for name in saved.keys() - backward.reads:
            del saved[name]
        saved.update({("tangent", index): each.contiguous() for index, each in tangents.items()})
        return self._run_parts(backward.graphs, step, saved)

    def _run_parts(self, graphs: Sequence[fx.GraphModule], step: Step, saved: dict[Any, Any]) -> Any:
        step.resume, step.has_run_backward = None, True
        with torch.autocast(self.world.device.type, enabled=False), self.world.computing("backward"):
            gradients, kept = graphs[0].forward(step, saved)
        if graphs[1:]:
            step.resume = partial(self._run_parts, graphs[1:], step, saved | kept)
            return gradients
        if step.rounds:
            step.rounds.serve_the_others()
        step.weights.flush()
        if self.world.mesh.size("tp") > 1:
            average_replicated(self.session.gradients, step.present)
        return gradients

    def reduce_deferred(self, buckets: Collection[Bucket], present: Collection[int]) -> None:
        numbers = frozenset(number for number, each in enumerate(self.schedule.gradients) if each in buckets)
        if numbers not in self._reductions:
            self._reductions[numbers] = emit(deferred_reductions(self.program, numbers), "backward")
        gradients = self.session.gradients
        with torch.no_grad():
            self._reductions[numbers].forward(Step(gradients, self.schedule, {}, present=present), {})
        gradients.weights.flush()
        if self.world.mesh.size("tp") > 1:
            average_replicated(gradients, [index for each in buckets for index in each.parameters])

    @cached_property
    def _finish(self) -> fx.GraphModule:
        return emit(self.program, "finish")

    @contextmanager
    def across_stages(self) -> Iterator[None]:
        """Around a pipeline's backwards, on a rank's first stage. Afterwards the gradients are those of one model."""
        gradients = self.session.gradients
        forget_copies(gradients, [ops.literal(node) for node in self.program.calls(ops.sum_over_stages)])
        yield
        with torch.no_grad():
            self._finish.forward(Step(gradients, self.schedule, {}), {})
        mark_those_elsewhere(gradients)

    def exchange_weights(self, changed: frozenset[int]) -> None:
        """Send the parameters that an optimizer step changed from their owners to the ranks that store them too."""
        if changed not in self._updates:
            buckets = {i for i, bucket in enumerate(self.schedule.weights) if not changed.isdisjoint(bucket.parameters)}
            self._updates[changed] = emit_update(self.program, buckets)
        update = self._updates[changed]
        if update.graph.find_nodes(op="call_function", target=Step.start_gather, sort=False):
            self.session.graphs["update"] = update
            self.world.roll_call(
                "exchanging weights after an optimizer step or an edit", "shard", (self._identity, sorted(changed))
            )
            weights = self.session.gradients.weights
            weights.arrivals.wait()
            with torch.no_grad():
                update.forward(Step(self.session.gradients, self.schedule, {}), {})
            weights.arrivals.watch()


def _weights_read(program: Program) -> frozenset[int]:
    """The parameters that backward reads."""
    origins = (facts(ops.view_base(each)).origin for each in saved_values(program))
    views = (*program.calls(ops.weight), *program.calls(ops.chunk_weight))
    gathered = (ops.literal(node) for node in views if facts(node).phase == "backward")
    return frozenset((*gathered, *(each.index for each in origins if each and each.kind == "parameter")))


def autograd_outputs(context: Any, results: Sequence[Any], differentiable: frozenset[int]) -> tuple[Any, ...]:
    """What an autograd function's forward returns for a program's results. Unused ones get no tangent."""
    context.set_materialize_grads(False)
    # Autograd forbids in-place edits of a view that a custom function returns, such as `loss /= n`.
    outputs = tuple(each.detach() if isinstance(each, torch.Tensor) else each for each in results)
    constant = (each for index, each in enumerate(outputs) if index not in differentiable)
    context.mark_non_differentiable(*(each for each in constant if isinstance(each, torch.Tensor)))
    return outputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, executable: Executable, tensors: Sequence[torch.Tensor], steps: list[Step], *edges: torch.Tensor
    ) -> Any:
        context.executable = executable
        context.optimizer_steps = executable.session.optimizer_steps
        context.step, results, saved = executable.run_forward(tensors)
        steps.append(context.step)
        context.names = [name for name, value in saved.items() if isinstance(value, torch.Tensor)]
        context.save_for_backward(*(saved.pop(name) for name in context.names))
        context.others = saved
        return autograd_outputs(context, results, executable.differentiable)

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor | None) -> Any:
        saved = dict(zip(context.names, context.saved_tensors, strict=True)) | context.others
        context.maybe_clear_saved_tensors()
        return (
            None,
            None,
            None,
            None,
            *context.executable._from_autograd(context.step, context.optimizer_steps, saved, tangents),
        )
