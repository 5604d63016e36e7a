"""Replay a recording without its in-place ops. Updates of buffers and inputs become `write_back`s."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autopar.capture.fake_ops import FakeOps
from autopar.capture.recorder import Recorder
from autopar.capture.tape import Record, Tape, map_arguments
from autopar.ir import ops
from autopar.ir.facts import Facts
from autopar.torch_private import is_mutating


def mutates(records: list[Record]) -> bool:
    return any(is_mutating(each.target) for each in records)


class _Replay(Tape):
    """Torch's functionalisation ends by copying into each input that changed; this tape takes those copies over."""

    def __init__(self, fake_ops: FakeOps) -> None:
        super().__init__(fake_ops)
        self.homes: dict[int, Record] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default:
            return super().__torch_dispatch__(func, types, args, kwargs)
        target, value = args[0], self.producer(args[1])
        if id(target) in self.homes:
            known = Facts(None, self.current.phase, value.facts.module, value.facts.source)
            self.append(Record(ops.write_back, known, (self.homes[id(target)], value)))
        self.bind(target, value)
        return target


def functionalise(recorder: Recorder) -> tuple[list[Record], dict[Any, Any]]:
    """The new records, and the symbol that each data-dependent size of the first recording has in them."""
    tape = _Replay(recorder.fake_ops)
    values: dict[Record, Any] = {}
    renamed: dict[Any, Any] = {}
    for record, fake in recorder.fakes.items():
        values[record] = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        tape.homes[id(values[record])] = tape.placeholder(values[record], record.facts)
    for phase in ("forward", "backward"):
        records = [each for each in recorder.records if each.facts.phase == phase and each.target is not None]
        inputs = {record: value for record, value in values.items() if isinstance(value, torch.Tensor)}
        with tape, torch.no_grad():
            run = partial(_run, tape, records, list(inputs), renamed)
            produced = torch.func.functionalize(run)(list(inputs.values()))
        values.update(zip(records, produced, strict=True))
        tape.current = Facts(phase=phase)
        for record in records:
            if record.target in ops.EFFECTS:
                tape.sink(record.target, values.get(record.args[0], record.args[0]), record.args[1])
    return tape.records, renamed


def _run(
    tape: Tape, records: list[Record], inputs: list[Record], renamed: dict[Any, Any], tensors: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    values: dict[Record, Any] = dict(zip(inputs, tensors, strict=True))

    def lookup(each: Any) -> Any:
        if isinstance(each, Record):
            return values[each]
        return renamed.get(each.node.expr, each) if isinstance(each, torch.SymInt | torch.SymFloat) else each

    for record in records:
        if record.target in ops.EFFECTS:
            continue
        # Only a marked alias keeps its feeds: ops that functionalisation adds here may serve other readers too.
        marked = record.target is torch.ops.aten.alias.default
        tape.current = record.facts if marked else replace(record.facts, feeds=frozenset())
        tape.draw = record.draw
        args, kwargs = map_arguments(lookup, (record.args, record.kwargs))
        values[record] = record.target(*args, **kwargs)
        if record.target is not operator.getitem:
            _pair_sizes(record.facts.value, values[record], renamed)
    return [each if isinstance(each := values.get(record), torch.Tensor) else None for record in records]


def _pair_sizes(old: Any, new: Any, renamed: dict[Any, Any]) -> None:
    if isinstance(old, torch.SymInt | torch.SymFloat):
        if old.node.expr.is_Symbol and not old.node.has_hint():
            renamed.setdefault(old.node.expr, new)
    elif isinstance(old, tuple) or hasattr(old, "shape"):
        for before, after in zip(getattr(old, "shape", old), getattr(new, "shape", new), strict=True):
            _pair_sizes(before, after, renamed)
