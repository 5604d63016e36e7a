"""Trace one call, forward and backward, into a program."""

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import sympy
import torch
from torch import nn

from autopar.capture.branches import Branches, Explored, Findings
from autopar.capture.call import Call
from autopar.capture.fake_ops import FakeOps
from autopar.capture.functionalise import functionalise, mutates
from autopar.capture.graph import build_graph
from autopar.capture.nesting import (
    DROPPED,
    Constant,
    Container,
    Leaves,
    Nesting,
    flatten,
    has_leaves,
    is_attention_cache,
    unflatten,
)
from autopar.capture.python_state import PythonState
from autopar.capture.randomness import Generators
from autopar.capture.readable import IsCompiling
from autopar.capture.recorder import Recorder
from autopar.capture.simplify import simplify
from autopar.capture.sizes import SymbolicSizes
from autopar.capture.user_code import is_model_code, is_users
from autopar.capture.value_guards import Choices, ValueGuards
from autopar.errors import AutoparError, CaptureError
from autopar.ir import ops
from autopar.ir.facts import Facts, Origin, facts
from autopar.ir.program import Parameter, Program, Symbol
from autopar.torch_private import (
    DATA_DEPENDENT_ERRORS,
    ShapeEnv,
    fake_mode,
    memory_format_of,
    tracing,
    without_cudnn,
    without_dispatch_modes,
)

_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Trace:
    """A program, the calls for which it is right, and how to turn its results into the model's output."""

    program: Program
    call_key: tuple[Any, ...]
    constants: list[torch.Tensor]
    """Tensors that the program reads after the call's own."""
    outcome: Container
    """The output, the new entries of each holder of Python state that forward changed, and each new `.data`."""
    sizes: tuple[tuple[int | str, ...], ...]
    """Per tensor and dimension, the fixed size or the name of a symbolic one."""
    guard: Any
    value_guards: ValueGuards
    _keep_alive: Any
    """`call_key` holds ids, which must not pass to other objects."""
    _verdicts: dict[Any, bool] = field(default_factory=dict)

    def accepts(self, shapes: tuple[torch.Size, ...]) -> bool:
        if shapes not in self._verdicts:
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            values: dict[str, int] = {}
            self._verdicts[shapes] = all(
                size == (values.setdefault(traced, size) if isinstance(traced, str) else traced)
                for shape, sizes in zip(shapes, self.sizes, strict=True)
                for size, traced in zip(shape, sizes, strict=True)
            ) and self.guard(list(values.values()))
        return self._verdicts[shapes]

    def finish(self, state: PythonState, results: Sequence[Any]) -> Any:
        """Do to the Python state what forward would have done, and return its output."""
        output, *effects = unflatten(self.outcome, results)
        self._apply(state, *effects)
        return output

    def output(self, results: Sequence[Any]) -> Any:
        return unflatten(self.outcome.children[0], results)

    @cached_property
    def stores_tensors(self) -> bool:
        return any(map(has_leaves, self.outcome.children[1:]))

    @cached_property
    def draws(self) -> bool:
        return any(facts(node).draw is not None for node in self.program.nodes)

    def change_state(self, state: PythonState) -> None:
        """The first half of `finish`, where forward stores no tensor."""
        self._apply(state, *(unflatten(each, ()) for each in self.outcome.children[1:]))

    @staticmethod
    def _apply(state: PythonState, changes: Any, new_data: Any) -> None:
        for position, data in new_data:
            state.tensors.values[position].data = data
        for position, names, changed in changes:
            holder = state.holders[position]
            entries = holder.read() | changed
            holder.write({name: entries[name] for name in names})


def describe_parameters(model: nn.Module) -> tuple[Parameter, ...]:
    modules = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    tables = {id(parameter) for each in modules for parameter in each.parameters(recurse=False)}
    return tuple(
        Parameter(name, tuple(p.shape), p.dtype, p.requires_grad, None, id(p) in tables, memory_format_of(p))
        for name, p in model.named_parameters()
    )


# A mode around the caller, such as torch's CUDA sanitizer or FLOP counter, is there to watch real tensors.
@without_dispatch_modes()
def trace(
    model: nn.Module,
    call: Call,
    device: torch.device,
    varying: Collection[tuple[int, int]] = (),
    autocast: torch.dtype | None = None,
    as_built: Sequence[Parameter] = (),
    choices: Choices | None = None,
) -> Trace:
    """Trace `call` without changing the model.

    `varying` lists more (tensor, dimension) pairs to make symbolic. `as_built` describes a compiled model's parameters
    as they were before. A micro-batch gives the `choices` of its whole batch.
    """
    if autocast:
        # Without the cache, a weight that is used twice has its gradients widened before they are added.
        with torch.autocast(device.type, autocast, cache_enabled=False):
            return trace(model, call, device, varying, None, as_built, choices)
    parameters = describe_parameters(model)
    if as_built:
        pairs = zip(as_built, parameters, strict=True)
        parameters = tuple(replace(built, trainable=now.trainable) for built, now in pairs)
    search = partial(_search, partial(_Attempt, model, parameters, call, device, choices))
    generators = Generators(call.state.generators)
    try:
        traced = search(frozenset({*varying, *_batch_and_sequence_dims(call)}))
    except AutoparError:
        raise
    except Exception as error:
        raise _refusal(error) from error
    finally:
        drew = generators.rewind()
    if drew:
        with generators.locate_draws() as lines:
            search(frozenset())
        if lines:
            raise CaptureError(
                f"The model draws a Python or numpy random number at {lines[0]}, and a static graph would freeze that "
                "draw. Draw with torch and select with torch.where, or draw outside and pass the result in."
            )
    return traced


@dataclass(frozen=True)
class _Approach:
    symbolic: frozenset[tuple[int, int]]
    reveals: bool = True
    """Whether libraries may test masks as they do in eager."""
    fixes_integers: bool = False


def _search(start: Callable[[_Approach, Findings], "_Attempt"], symbolic: frozenset[tuple[int, int]]) -> Trace:
    """Run the model until a trace comes of it. Each failure gives up something that makes a trace fast or general."""
    approach = _Approach(symbolic)
    findings: Findings = {}
    while True:
        attempt = start(approach, findings)
        try:
            return attempt.run()
        except Explored:
            continue
        except AutoparError:
            raise
        except Exception as error:
            if attempt.is_compiling.has_denied:
                approach = replace(approach, reveals=False)
            elif attempt.branches.wanted_integer and not approach.fixes_integers:
                approach = replace(approach, reveals=True, fixes_integers=True)
            elif approach.symbolic and not isinstance(error, DATA_DEPENDENT_ERRORS):
                # Some ops and some Python code take plain sizes only. The price is a trace per shape.
                approach = replace(approach, reveals=True, symbolic=frozenset())
            else:
                raise


def _batch_and_sequence_dims(call: Call) -> Iterator[tuple[int, int]]:
    """Ids and masks vary in every dimension; the last one of features, and all but the first of images, are fixed."""
    for index, tensor in enumerate(call.tensors[: call.argument_count]):
        count = (2 if tensor.ndim == 3 else min(tensor.ndim, 1)) if tensor.is_floating_point() else tensor.ndim
        yield from ((index, dim) for dim in range(count))


def _refusal(error: Exception) -> CaptureError:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_model_code(each.filename)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    if isinstance(error, DATA_DEPENDENT_ERRORS):
        return CaptureError(
            f"The model's control flow depends on a tensor's value{where}. A graph can follow a test of the inputs "
            "alone, but would freeze this one. Compute both sides and select with torch.where, or decide outside and "
            "pass the result in. To only read a number, use tensor.item() in place of float(tensor) or int(tensor)."
        )
    if "Cannot access data pointer" in str(error):
        return CaptureError(
            f"The model takes a tensor's address{where}, as Triton and ctypes kernels do, and a graph would leave that "
            "kernel out. Register it with torch.library.custom_op, or use the model's plain torch code."
        )
    return CaptureError(
        f"The model could not be traced{where}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}\n"
        "Check that the uncompiled model accepts these arguments, and that it computes with torch ops only."
    )


class _Attempt:
    def __init__(
        self,
        model: nn.Module,
        parameters: tuple[Parameter, ...],
        call: Call,
        device: torch.device,
        choices: Choices | None,
        approach: _Approach,
        findings: Findings,
    ) -> None:
        self.model, self.call, self.device, self.approach = model, call, device, approach
        self.parameters = parameters
        self.symbolic_sizes = SymbolicSizes()
        self.shape_env = self.symbolic_sizes.shape_env
        self.mode = fake_mode(self.shape_env)
        self.recorder = Recorder(model, len(call.tensors), FakeOps(self.mode))
        self.branches = Branches(self.recorder, call.tensors, findings, approach.fixes_integers, choices)
        self.is_compiling = IsCompiling(True)
        self.buffers = set(map(id, model.buffers()))
        self.fakes: dict[int, torch.Tensor] = {}
        self.leaves: dict[Origin, torch.Tensor] = {}
        self.names: dict[Origin, str] = {}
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
                outcome, results = self._forward()
                expected = self._backward(results)
            recorder.sort_constants()
            records, renamed = functionalise(recorder) if mutates(recorder.records) else (recorder.records, {})
        torch.clear_autocast_cache()
        renames = {old: new.node.expr for old, new in renamed.items() if hasattr(new, "node")}
        symbols = []
        for name, (size, tensor, dim) in self.symbols.items():
            if (expression := size.node.expr).is_Symbol and expression not in renames:
                renames[expression] = sympy.Symbol(name, integer=True, positive=True)
                symbols.append(Symbol(renames[expression], tensor, dim, call.tensors[tensor].shape[dim]))
        graph = build_graph(records, self.names, lambda each: self.shape_env.replace(each).xreplace(renames))
        program = Program(simplify(graph), self.parameters, tuple(symbols), expected)
        code = self.shape_env.produce_guards_expression(
            [each[0] for each in self.symbols.values()], ignore_static=False
        )
        guard = partial(ShapeEnv().evaluate_guards_expression, code or "True")
        guards = (guard, self.branches.guards())
        return Trace(program, call.key, recorder.constants, outcome, tuple(self.sizes), *guards, call.state.objects)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # With cuDNN, a recurrent layer whose weights were swapped compares their addresses.
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in self.model.modules())
        self.shape_env.ask = self.branches.answer
        try:
            with (
                self.call.state.substituted(lambda tensor: self.fakes[id(tensor)]),
                without_cudnn() if is_recurrent else nullcontext(),
                self.recorder.revealing() if self.approach.reveals else nullcontext(),
                self.branches.watching(),
                self.recorder,
            ):
                yield
        finally:
            self.shape_env.ask = None

    def _make_fakes(self) -> None:
        labels = {id(tensor): name for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers())}
        _, kwargs = unflatten(self.call.arguments, self.call.tensors)
        labels |= {id(value): name for name, value in kwargs.items()}
        for index, parameter in enumerate(self.call.parameters):
            self._make_fake(parameter, parameter.shape, Origin("parameter", index), labels[id(parameter)], "replicated")
        for index, tensor in enumerate(self.call.tensors):
            self.sizes.append(tuple(self._size(index, dim, size) for dim, size in enumerate(tensor.shape)))
            shape = [self.symbols[each][0] if isinstance(each, str) else each for each in self.sizes[-1]]
            name, layout = ("input", "split") if index < self.call.argument_count else ("attribute", "replicated")
            self._make_fake(tensor, shape, Origin("tensor", index), labels.get(id(tensor), name), layout)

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

    def _make_fake(self, real: torch.Tensor, shape: Sequence[Any], origin: Origin, name: str, layout: Any) -> None:
        is_attribute = origin.kind == "tensor" and origin.index >= self.call.argument_count
        stays = is_attribute and not real.is_meta and id(real) not in self.buffers
        order = self.parameters[origin.index].memory_format if origin.kind == "parameter" else memory_format_of(real)
        fake = torch.empty(shape, dtype=real.dtype, device=real.device if stays else self.device, memory_format=order)
        fake.requires_grad_(real.requires_grad)
        if isinstance(real, nn.Parameter):
            fake = nn.Parameter(fake, real.requires_grad)
        module = name.rpartition(".")[0]
        record = self.recorder.placeholder(fake, Facts(module=module, layouts={"dp": layout}, origin=origin))
        if origin.kind == "tensor" and type(real) is torch.Tensor and not real.is_meta:
            self.recorder.known.add_input(record)
        self.names[origin] = name.replace(".", "_")
        self.leaves[origin] = fake
        if real.requires_grad and not real.is_leaf:
            with self.recorder:
                fake = fake.clone()  # The model may work in place on it, which autograd forbids on a leaf.
        self.fakes[id(real)] = fake

    def _forward(self) -> tuple[Container, list[Any]]:
        state = self.call.state
        args, kwargs = unflatten(self.call.arguments, [self.fakes[id(tensor)] for tensor in self.call.tensors])
        before, seed = state.read(), torch.initial_seed()
        output = self.model(*args, **kwargs)
        if torch.initial_seed() != seed:
            raise CaptureError("The model seeds torch in its forward. Call torch.manual_seed before the model instead.")
        changes = [
            (position, list(now), {name: now[name] for name in now if now[name] is not before[position].get(name, now)})
            for position, now in state.changes_since(before).items()
        ]
        results = Leaves()
        outcome = flatten((output, changes, self._new_data()), results, self._special_result)
        for index, value in enumerate(results.values):
            self.recorder.sink(ops.result, value, index)
        assert isinstance(outcome, Container)
        return outcome, results.values

    def _new_data(self) -> list[tuple[int, torch.Tensor]]:
        """What forward assigned to the `.data` of the state's tensors, by their positions."""
        inputs = {origin: self.recorder.follow(fake) for origin, fake in self.leaves.items()}
        for origin, fake in inputs.items():
            is_state = origin.kind == "tensor" and origin.index >= self.call.argument_count
            if id(fake) in self.recorder.reassigned and not is_state:
                raise CaptureError(
                    f"The model assigns to the .data of {self.names[origin]} in its forward, which a graph can do for "
                    "buffers only. Compute with a new tensor, or make the change in the training loop."
                )
        fakes = (self.fakes[id(tensor)] for tensor in self.call.state.tensors.values)
        return [
            (position, fake.detach()) for position, fake in enumerate(fakes) if id(fake) in self.recorder.reassigned
        ]

    def _special_result(self, value: Any) -> Nesting | None:
        if is_attention_cache(value):
            return DROPPED
        shared = id(value) in self.call.state.objects and not isinstance(value, list | dict)
        return Constant(type(value), value) if shared and not is_users(type(value)) else None

    def _backward(self, results: list[Any]) -> frozenset[int]:
        """Trace the gradients, and return the results that the loss presumably uses: the scalars, or else the first."""
        recorder, state = self.recorder, self.call.state
        roots = {i: each for i, each in enumerate(results) if isinstance(each, torch.Tensor) and each.requires_grad}
        leaves = {origin: fake for origin, fake in self.leaves.items() if fake.requires_grad}
        if not roots or not leaves or not torch.is_grad_enabled():
            return frozenset()
        recorder.start_backward()
        tangents = []
        for index, root in roots.items():
            tangents.append(torch.empty(root.shape, dtype=root.dtype, device=root.device))
            origin = Origin("tangent", index)
            self.names[origin] = f"tangent_{index}"
            recorder.placeholder(
                tangents[-1], Facts(phase="backward", layouts={"dp": "split"}, origin=origin, feeds=frozenset({index}))
            )
        custom = [
            node
            for node in autograd_nodes(roots.values())
            if isinstance(node, torch.autograd.function.BackwardCFunction)
        ]
        for node in custom:
            # A hand-written backward need not be linear, so whether it runs cannot be read from its data flow.
            node.register_prehook(lambda outputs: recorder.depend(outputs, on=outputs))
            node.register_hook(lambda inputs, outputs: recorder.depend(inputs, on=outputs))
        before, reassigned = state.read(), recorder.reassigned.copy()
        with torch.autocast(self.device.type, enabled=False):
            if any(type(node).__name__ == "CheckpointFunctionBackward" for node in custom):
                torch.autograd.backward(list(roots.values()), tangents)  # Reentrant checkpoints allow nothing else.
                gradients: Sequence[Any] = [leaf.grad for leaf in leaves.values()]
            else:
                gradients = torch.autograd.grad(
                    list(roots.values()), list(leaves.values()), tangents, allow_unused=True
                )
        if changed := state.changes_since(before):
            raise CaptureError(
                f"A hook or a custom backward stores something in Python during backward ({_name(changed)}), which a "
                "static graph would do only once. Return the tensor from the model and call retain_grad() on it."
            )
        for origin, fake in self.leaves.items():
            if recorder.reassigned[id(recorder.follow(fake))] != reassigned[id(fake)]:
                raise CaptureError(
                    f"A hook or a checkpointed block assigns to the .data of {self.names[origin]} during backward. "
                    "Update it in place, with copy_."
                )
        for origin, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None and gradient.layout is not torch.strided:
                raise CaptureError(f"{self.names[origin]} has a sparse gradient. Build it with sparse=False.")
            if gradient is not None:
                recorder.sink(
                    ops.gradient if origin.kind == "parameter" else ops.input_gradient, gradient, origin.index
                )
        return frozenset([index for index, root in roots.items() if not root.ndim] or list(roots)[:1])


def _name(changes: dict[int, dict[Any, Any]]) -> str:
    keys = [repr(key) for entries in changes.values() for key in entries if isinstance(key, str)]
    return f"near {', '.join(keys[-3:])}" if keys else "in a list"


def autograd_nodes(roots: Collection[torch.Tensor]) -> set[Any]:
    seen: set[Any] = set()
    pending: list[Any] = [root.grad_fn for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return seen
