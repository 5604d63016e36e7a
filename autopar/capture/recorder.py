"""Record the ATen ops that run on fake tensors, each with the module and the line that caused it."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from autopar.capture.fake_ops import DEVICE, FakeOps
from autopar.capture.known_values import KnownValues
from autopar.capture.readable import as_fakes, conceal, reveal
from autopar.capture.state.frames import unwatched
from autopar.capture.tape import Record, Tape, leaves_of, map_arguments
from autopar.capture.user_code import is_model_code
from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import Facts, Origin
from autopar.torch_private import (
    CAUSAL_MASK_CHECK,
    FakeTensor,
    is_mutating,
    latest_autograd_node_number,
    outside_tracing,
    running_autograd_node_number,
    unset_fake_temporarily,
    written_arguments,
)

aten = torch.ops.aten
_LARGEST_LITERAL = 1024
_MODULE_CALL = nn.Module._call_impl.__code__


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that show the same elements. Comparing two adds no guard."""
    if tensor.layout is not torch.strided:
        return (id(tensor),)
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return (tensor.untyped_storage(), *(each.node.hint if isinstance(each, torch.SymInt) else each for each in sizes))


def _is_causal_mask_check(func: Any, frame: FrameType) -> bool:
    """`nn.Transformer` tests whether its mask is the causal one only to pick a kernel. "No" is always right."""
    return func is aten.all.default and any(each.f_code is CAUSAL_MASK_CHECK for each, _ in traceback.walk_stack(frame))


class Recorder(Tape):
    """A tape for running the model itself: it works out the facts, and adopts real tensors that turn up."""

    def __init__(
        self,
        model: nn.Module,
        first_constant: int,
        fake_ops: FakeOps,
        stand_in: Callable[[torch.Tensor, bool], torch.Tensor | None],
    ) -> None:
        super().__init__(fake_ops)
        self.constants: list[torch.Tensor] = []
        """The real tensors that the program reads after the arguments."""
        self._held: dict[int, str] = {}
        """By id, the names of those that the model's state holds."""
        self._stand_in = stand_in
        self._inputs: list[Record] = []
        self.fakes: dict[Record, torch.Tensor] = {}
        self._first_constant = first_constant
        self._adopted: dict[int, torch.Tensor] = {}
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._places: dict[int, tuple[str, str]] = {}
        self._memories: dict[int, tuple[Any, ...]] = {}
        self.reassigned: Counter[int] = Counter()
        """By id, how often the model has assigned to a tensor's `.data`."""
        self.known = KnownValues()
        self._of_arrays: set[Any] = set()
        self.edits_an_array = ""
        """The line that changes a tensor which shares its memory with a numpy array, if there is one."""
        self._reveals = False
        self._stop: tuple[int, type[BaseException]] | None = None

    @contextmanager
    def revealing(self) -> Iterator[None]:
        """Meanwhile, integer and boolean tensors whose values are known do not look fake."""
        self._reveals = True
        for record, fake in self.fakes.items():
            if record in self.known:
                reveal(fake)
        try:
            yield
        finally:
            self._reveals = False
            conceal(tensor for tensor, _ in self._producers.values())

    def stop_after(self, count: int, error: type[BaseException]) -> None:
        self._stop = (len(self.records) + count, error)

    def check(self, read: Record, expected: bool) -> None:
        """Have the graph raise unless the boolean tensor behind an `item()` has the expected value."""
        (flag,), position = read.args, self.records.index(read)
        if not expected:
            flag = Record(aten.logical_not.default, replace(read.facts, value=flag.facts.value), (flag,))
            self.records.insert(position, flag)
            position += 1
        message = f"The model's own check at {read.facts.source} fails for this call"
        self.records.insert(position, Record(aten._assert_async.msg, replace(read.facts, value=None), (flag, message)))

    def bind(self, tensor: torch.Tensor, record: Record) -> None:
        super().bind(tensor, record)
        self._memories[id(tensor)] = _memory_of(tensor)

    def follow(self, value: Any) -> Any:
        """Catch up with `value.data = other`, which is no op: it only shows in the memory that `value` has now."""
        if id(value) not in self._memories or (memory := _memory_of(value)) == self._memories[id(value)]:
            return value
        source = next((key for key, each in reversed(self._memories.items()) if each == memory), None)
        if source is None:
            raise CaptureError(f"The model replaces a tensor's memory before {self.current.source}.")
        if (old := self.producer(value)).target is None:
            for record in self.records:
                # An alias taken earlier keeps the old memory, so it must stay a tensor of its own in the graph.
                if record.target in (aten.detach.default, aten.alias.default) and record.args[0] is old:
                    record.target, record.args = aten.view.default, (old, list(old.facts.value.shape))
        self.bind(value, self._producers[source][1])
        self.reassigned[id(value)] += 1
        return value

    def start_backward(self) -> None:
        """From here on, an in-place op on an input, as in a checkpointed batch norm, updates the input itself."""
        self.current = Facts(phase="backward")
        for record, fake in self.fakes.items():
            if id(fake) not in self.reassigned:
                self.bind(fake, record)

    def sink(self, target: Any, value: Any, index: int) -> None:
        super().sink(target, self.follow(value), index)

    def placeholder(self, fake: torch.Tensor, known: Facts) -> Record:
        record = super().placeholder(fake, known)
        self.fakes[record] = fake
        return record

    def depend(self, gradients: Any, on: Any) -> tuple[torch.Tensor | None, ...]:
        """Aliases of `gradients` that are present exactly when one of `on` is."""
        feeds = frozenset().union(*(self.producer(each).facts.feeds for each in on if each is not None))
        aliases = tuple(None if each is None else aten.alias(each) for each in gradients)
        for alias in aliases:
            if alias is not None:
                self.producer(alias).facts = replace(self.producer(alias).facts, feeds=feeds)
        return aliases

    def add_known(self, record: Record) -> None:
        self.known.add_input(record)
        if self._reveals:
            reveal(self.fakes[record])

    def hold(self, real: torch.Tensor, fake: torch.Tensor, name: str) -> Record:
        self._held[id(real)] = name
        return self._add_input(real, fake)

    def _add_input(self, real: torch.Tensor, fake: torch.Tensor) -> Record:
        record = self.placeholder(fake, Facts(origin=Origin("tensor", self._first_constant + len(self.constants))))
        self.constants.append(real)
        self._inputs.append(record)
        return record

    def adopt(self, value: Any) -> Any:
        """The stand-in for a real tensor that reaches an op without having been read from the model's state."""
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        if value.requires_grad:
            raise CaptureError(
                f"A tensor that requires grad reaches the model through compiled code ({self.current.source})."
            )
        if (fake := self._stand_in(value, False)) is not None:
            conceal([fake])
            return fake
        if id(value) not in self._adopted:
            fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
            record = self._add_input(value, fake)
            if not value.is_meta:
                self.known.add_input(record)
            self._adopted[id(value)] = fake
        return self._adopted[id(value)]

    def sort_inputs(self) -> list[torch.Tensor]:
        """Number them so that ranks that met them in different orders agree. Returns the state's, which come first."""

        def order(pair: tuple[torch.Tensor, Record]) -> tuple[bool, str]:
            tensor, is_held = pair[0], id(pair[0]) in self._held
            is_literal = not is_held and tensor.is_cpu and tensor.numel() <= _LARGEST_LITERAL
            content = tensor.tolist() if is_literal else self._held.get(id(tensor))
            return not is_held, repr((content, tensor.dtype, tensor.shape))

        with outside_tracing():
            pairs = sorted(zip(self.constants, self._inputs, strict=True), key=order)
        self.constants[:] = [tensor for tensor, _ in pairs]
        renumbered = {}
        for index, (_, record) in enumerate(pairs, self._first_constant):
            assert record.facts.origin
            renumbered[record.facts.origin.index] = index
            record.facts = replace(record.facts, origin=Origin("tensor", index))
        for sink in (each for each in self.records if each.target is ops.input_gradient):
            sink.args = (sink.args[0], renumbered.get(sink.args[1], sink.args[1]))
        return [tensor for tensor in self.constants if id(tensor) in self._held]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # Two of three calls are this one.
        return unwatched(self._run, func, types, args, kwargs, sys._getframe(1))

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        with as_fakes(leaves_of(args, kwargs)):
            if func.namespace == "prim":
                return self.fake_ops.run(func, args, kwargs or {})
            out = self._dispatch(func, types, args, kwargs, frame)
        for each in out if isinstance(out, list | tuple) else (out,):
            if self._reveals and id(each) in self._producers and self.producer(each) in self.known:
                reveal(each)
        return out

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        # Torch calls `detach` itself, in places where an exception ends the process.
        if self._stop and len(self.records) > self._stop[0] and func is not aten.detach.default:
            raise self._stop[1]
        self._locate(frame)
        if "c10d" in func.namespace:
            raise CaptureError(f"The model calls torch.distributed itself ({self.current.source}).")
        if func is aten.lift_fresh.default:
            # The fake that torch returns knows its value, so the model may branch on a tensor made from literals.
            out = func(*args)
            self._record(aten.clone.default, (self.adopt(args[0]),), {}, out)
            if not isinstance(args[0], FakeTensor) and not args[0].untyped_storage().resizable():
                self._of_arrays.add(self._storage(out))
            return out
        args, kwargs = map_arguments(lambda each: self.follow(self.adopt(each)), (args, kwargs or {}))
        if self._is_layer_drop_of_zero(func, args) or _is_causal_mask_check(func, frame):
            with self:
                return torch.tensor(False)
        if func is aten._is_all_true.default:
            # Torch raises unless this holds, as in `torch.distributions`. The graph checks it on every call.
            with self:
                aten._assert_async.msg(args[0].all(), f"A value is outside its valid range at {self.current.source}")
                return torch.tensor(True)
        if torch.Tag.nondeterministic_seeded in func.tags:
            with unset_fake_temporarily():
                self.draw = int(torch.randint(2**62, (), device="cpu"))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        tensors, first = [each for each in leaves_of(args, kwargs) if isinstance(each, torch.Tensor)], len(self.records)
        if self.current.phase == "backward":
            feeds = (self.producer(each).facts.feeds for each in tensors)
            self.current = replace(self.current, feeds=frozenset().union(*feeds))
        super()._record(func, args, kwargs, out)
        written = written_arguments(func, args, kwargs) if is_mutating(func) else []
        if not self._of_arrays.isdisjoint(map(self._storage, written)):
            self.edits_an_array = self.current.source
        self.known.add(self.records[first:], map(self._storage, tensors), map(self._storage, written))

    def _storage(self, tensor: torch.Tensor) -> Any:
        return self._memories[id(tensor)][0]

    def _is_layer_drop_of_zero(self, func: Any, args: Any) -> bool:
        """`torch.rand([]) < 0.0`, which many models branch on, has one outcome."""
        compares = func is aten.lt.Scalar and isinstance(args[1], int | float) and args[1] <= 0 and not args[0].ndim
        return compares and self.producer(args[0]).target is aten.rand.default

    def _locate(self, frame: FrameType | None) -> None:
        if (running := running_autograd_node_number()) is not None:
            module, source = self._places.get(running, (self.current.module, self.current.source))
        else:
            module, source = self._innermost(frame)
            self._places.setdefault(latest_autograd_node_number(), (module, source))
        self.current = Facts(None, self.current.phase, module, source)

    def _innermost(self, frame: FrameType | None) -> tuple[str, str]:
        module, source, fallback = None, "", ""
        while frame and (module is None or not source):
            code = frame.f_code
            if code is _MODULE_CALL:
                path = self._paths.get(id(frame.f_locals["self"]))
                module = path if module is None else module
                if path == "":
                    break
            elif not source and is_model_code(code.co_filename):
                source = f"{code.co_filename}:{frame.f_lineno}"
            elif not fallback and code.co_name == "forward":
                fallback = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return module or "", source or fallback
