"""A model and its inputs as the planner sees them: traces, made without weights, ranks or a GPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from autopar.capture.call import Call, describe_call, split_example
from autopar.capture.trace import describe_parameters, trace
from autopar.capture.traced import Trace
from autopar.errors import AutoparError, CaptureError
from autopar.ir.facts import facts
from autopar.ir.program import Parameter, Program
from autopar.planner.cutting import obstacle_to_cutting
from autopar.planner.gpu_ops import GpuOps
from autopar.planner.model_flops import flops_by_module
from autopar.planner.stacks import Stack, find_stacks, shortened
from autopar.samples.example import Example
from autopar.torch_private import pytree

_CPU = torch.device("cpu")
_LARGER = 67
"""A number of samples at which to look for a branch on the size of the batch."""


@dataclass(frozen=True)
class Traced:
    program: Program
    """Of the model with each of `stacks` shortened."""
    stacks: list[Stack]
    parameters: tuple[Parameter, ...]
    """Of the whole model."""
    source: tuple[Trace, Call] | None = None

    @property
    def flops(self) -> float:
        """Of one call of the whole model and its backward, as MFU counts them."""
        counts = {each: Counter(map(each.stand_in, range(each.depth))) for each in self.stacks}

        def count(module: str) -> int:
            return next((own[i] for stack, own in counts.items() if (i := stack.index_of(module)) is not None), 1)

        return sum(flops * count(module) for module, flops in flops_by_module(self.program).items())


@dataclass(frozen=True)
class GivenTrace:
    """A workload of which there is one trace already, at the only batch size that will be asked for."""

    program: Program
    shorter: Callable[[], Traced | None] = lambda: None
    """Traces the model with its stacks shortened."""
    tokens_per_sample: int = 1

    def at(self, samples: int, dtype: torch.dtype | None, whole: bool = False) -> Traced:
        return (not whole and self.shorter()) or Traced(self.program, [], self.program.parameters)

    def obstacle_to_cutting(self, dtype: torch.dtype | None) -> str | None:
        return "the batch is given"

    def is_traced_per_size(self, dtype: torch.dtype | None) -> bool:
        return False


class WholeSamples(dict[str, Any]):
    """Inputs that are known to be independent samples, and can be made for any number of them."""

    def __init__(self, make: Callable[[int], dict[str, Any]], samples: int) -> None:
        super().__init__(make(samples))
        self.make = make


class Workload:
    def __init__(self, model: nn.Module, example_inputs: Any, on_gpu: bool) -> None:
        if not isinstance(model, nn.Module) or hasattr(model, "_engine"):
            raise AutoparError(f"Planning takes an nn.Module that is not compiled yet, not a {type(model).__name__}.")
        self.has_whole_samples = isinstance(example_inputs, WholeSamples)
        plain = dict(example_inputs) if self.has_whole_samples else example_inputs
        self.model, self._arguments, self._on_gpu = model, split_example(plain), on_gpu
        self._example_inputs = example_inputs
        tensors = (each for each in pytree.tree_leaves(self._arguments) if isinstance(each, torch.Tensor) and each.ndim)
        if (first := next(tensors, None)) is None or not len(first):
            raise AutoparError("example_inputs holds no batch. Give tensors whose first dimension counts the samples.")
        self.samples = len(first)
        self.has_images = any(each.is_floating_point() for each in (first, *tensors))
        self.tokens_per_sample = first.shape[1] if first.ndim == 2 and not first.is_floating_point() else 1
        self._traces: dict[Any, Traced] = {}
        self._obstacles: dict[Any, str | None] = {}

    def at(self, samples: int, dtype: torch.dtype | None, whole: bool = False) -> Traced:
        """A trace that is right for `samples` at a time, under autocast to `dtype`. `whole` shortens nothing."""
        if self.has_whole_samples:
            return self._trace(samples, dtype, whole)
        if not _has_any_batch((traced := self._first_trace(dtype, whole)).program):
            return self._trace(samples, dtype, whole)
        symbols = (
            replace(each, hint=samples) if each.symbol.name == "batch" else each for each in traced.program.symbols
        )
        return replace(traced, program=replace(traced.program, symbols=tuple(symbols)))

    def _first_trace(self, dtype: torch.dtype | None, whole: bool = False) -> Traced:
        try:
            return self._trace(2, dtype, whole)
        except CaptureError:
            return self._trace(self.samples, dtype, whole)  # The model may need as many as the example has.

    def is_traced_per_size(self, dtype: torch.dtype | None) -> bool:
        """Whether each size of micro-batch takes a trace of its own."""
        return self.has_whole_samples or not _has_any_batch(self._first_trace(dtype).program)

    def obstacle_to_cutting(self, dtype: torch.dtype | None) -> str | None:
        """Why micro-batches might train otherwise than the whole batch. None if they cannot."""
        if self.has_whole_samples:
            return None
        if dtype not in self._obstacles:
            self._obstacles[dtype] = self._obstacle(dtype) or self._obstacle_in_training(dtype)
        return self._obstacles[dtype]

    def _obstacle(self, dtype: torch.dtype | None) -> str | None:
        try:
            two = self._source(2, dtype)
        except CaptureError:
            return "the model fails on a batch of two samples"
        trace, call = two
        other = self._at_size(two, 3, dtype) if _has_any_batch(trace.program) else self._source(1, dtype)
        if obstacle := obstacle_to_cutting(two, other):
            return obstacle
        larger = [(_LARGER, *each[1:]) if each[:1] == (2,) else each for each in call.shapes]
        is_alike = trace.accepts(tuple(map(torch.Size, larger)))
        return None if is_alike else obstacle_to_cutting(two, self._source(_LARGER, dtype))

    def _at_size(self, two: tuple[Trace, Call], samples: int, dtype: torch.dtype | None) -> tuple[Trace, Call]:
        call = replace(two[1], tensors=[self._resized(each, 2, samples) for each in two[1].tensors])
        return (two[0], call) if two[0].accepts(call.shapes) else self._source(samples, dtype)

    def _source(self, samples: int, dtype: torch.dtype | None) -> tuple[Trace, Call]:
        source = self._trace(samples, dtype, False).source
        assert source
        return source

    def _obstacle_in_training(self, dtype: torch.dtype | None) -> str | None:
        """A model that is planned in evaluation mode may yet be trained with batch statistics or a balance loss."""
        if self.model.training:
            return None
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            for module, _ in modes:
                module.training = True
            return Workload(self.model, self._example_inputs, self._on_gpu).obstacle_to_cutting(dtype)
        except CaptureError:
            return None  # It can be compiled in no other mode than the present one.
        finally:
            for module, mode in modes:
                module.training = mode

    @staticmethod
    def _resized(tensor: torch.Tensor, present: int, samples: int) -> torch.Tensor:
        """The example's own values, for a model that branches on them: its samples are repeated in turn."""
        if not tensor.ndim or len(tensor) != present:
            return tensor
        rows = torch.arange(samples, device=tensor.device) % present
        return tensor.detach()[rows].requires_grad_(tensor.requires_grad)

    def _trace(self, samples: int, dtype: torch.dtype | None, whole: bool) -> Traced:
        if (key := (samples, dtype, whole)) not in self._traces:
            run = partial(self._run, samples, dtype)
            with _as_if_fp32(self.model, dtype is not None):
                if whole:
                    source = run()
                    traced: Traced | None = Traced(source[0].program, [], source[0].program.parameters, source)
                else:
                    traced = trace_shortened(self.model, run)
            self._traces[key] = traced or self._trace(samples, dtype, True)
        return self._traces[key]

    def _call(self, samples: int) -> Call:
        if self.has_whole_samples:
            return describe_call(self.model, (), self._example_inputs.make(samples))
        resized = partial(self._resized, present=self.samples, samples=samples)
        return describe_call(self.model, *pytree.tree_map_only(torch.Tensor, resized, self._arguments))

    def _run(self, samples: int, dtype: torch.dtype | None) -> tuple[Trace, Call]:
        with torch.enable_grad():
            call = self._call(samples)
            with GpuOps() if self._on_gpu else nullcontext():
                traced = trace(call, _CPU, autocast=dtype)
        if not traced.program.trains:
            raise AutoparError("No output of this model has a gradient, so there is no training step to plan.")
        is_symbolic = _has_any_batch(traced.program) and not self.has_whole_samples
        example = Example(traced, self._call(self.samples) if is_symbolic else call, _CPU)
        return replace(traced, program=replace(traced.program, example=example)), call


def _has_any_batch(program: Program) -> bool:
    return any(each.symbol.name == "batch" for each in program.symbols)


def trace_shortened(model: nn.Module, run: Callable[[], tuple[Trace, Call]]) -> Traced | None:
    """What `run` traces while the model's stacks are shortened. None if that cannot stand for the whole model."""
    if not (stacks := find_stacks(model)):
        return None
    parameters = describe_parameters(model)
    for in_configs in (False, True) if hasattr(model, "config") else (False,):
        # The model may count on its depth, as a loop over `range(n)` does.
        with suppress(CaptureError), shortened(model, stacks, in_configs):
            program = (source := run())[0].program
            return (
                Traced(program, stacks, parameters, source) if all(_runs_in_turn(program, s) for s in stacks) else None
            )
    return None


def _runs_in_turn(program: Program, stack: Stack) -> bool:
    """Whether each kept block runs once, in order. A vision tower may leave out its last one, or all of them."""
    nodes = (node for node in program.phase("forward") if node.op != "placeholder" and facts(node).value is not None)
    indices = [index for node in nodes if (index := stack.index_of(facts(node).module)) is not None]
    return indices == sorted(indices) and set(indices) in (set(range(stack.kept)), set(range(stack.kept - 1)), set())


def _narrow_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Those that `precision` widens. A frozen matrix needs no master."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in tensors:
        if tensor.dtype is torch.float64 and isinstance(tensor, nn.Parameter):
            raise AutoparError(f"precision keeps fp32 master weights, but {name} is float64. Call model.float() first.")
    frozen = {id(each) for each in model.parameters() if each.ndim > 1 and not each.requires_grad}
    return [each for _, each in tensors if each.dtype in (torch.bfloat16, torch.float16) and id(each) not in frozen]


@contextmanager
def fp32_masters(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Under `precision`, widen a 16-bit model. That loses nothing, so it is undone on an error."""
    narrow = [(tensor, tensor.dtype) for tensor in _narrow_tensors(model)] if wanted else []
    try:
        for tensor, _ in narrow:
            tensor.data = tensor.data.float()
        yield
    except BaseException:
        for tensor, dtype in narrow:
            tensor.data = tensor.data.to(dtype)
        raise


@contextmanager
def _as_if_fp32(model: nn.Module, wanted: bool) -> Iterator[None]:
    """A trace reads no weights, so their stand-ins are never written, and the model gets its own storage back."""
    narrow = [(tensor, tensor.data) for tensor in _narrow_tensors(model)] if wanted else []
    try:
        for tensor, data in narrow:
            is_weight = isinstance(tensor, nn.Parameter)
            tensor.data = torch.empty_like(data, dtype=torch.float32) if is_weight else data.float()
        yield
    finally:
        for tensor, data in narrow:
            tensor.data = data
