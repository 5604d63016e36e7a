"""Which recorded values follow from a call's tensors alone, with no parameter and no random draw, and how."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sympy
import torch

from autopar.capture.tape import Record, leaves_of, map_arguments
from autopar.capture.value_guards import Condition, Input, Instruction, Op, Read, Value, ValueGuard
from autopar.ir import ops
from autopar.ir.facts import TensorType
from autopar.torch_private import argument_names, is_mutating, raw_expression

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_INDEX_ARGUMENTS = {"index", "indices", "target", "repeats"}


class KnownValues:
    def __init__(self) -> None:
        self.sizes: list[tuple[sympy.Symbol, int, int]] = []
        """Each symbolic size, with its tensor and dimension."""
        self.definers: dict[sympy.Symbol, Record] = {}
        """Per data-dependent symbol, the op that revealed it, known or not."""
        self._sources: dict[Record, list[Record]] = {}
        """Per known record, in running order, those that must have run before it."""
        self._writers: dict[Any, Record] = {}
        """Per storage, the latest op that changed it."""

    def __contains__(self, record: Record) -> bool:
        return record in self._sources

    def __len__(self) -> int:
        return len(self._sources)

    def add_input(self, placeholder: Record) -> None:
        self._sources[placeholder] = []

    def add(self, records: Sequence[Record], read: Iterable[Any], written: Iterable[Any]) -> None:
        """Note an op and the unpacking of its results. `read` and `written` are its arguments' storages."""
        record, *items = records
        sources = [self._writers[each] for each in read if each in self._writers]
        for argument in leaves_of(record.args, record.kwargs):
            if isinstance(argument, Record):
                sources.append(argument)
            elif isinstance(argument, SYMBOLIC) and not argument.node.has_hint():
                sources += self.definers_of(raw_expression(argument.node))
        self._writers.update(dict.fromkeys(written, record))
        for symbol, _ in _revealed(record):
            self.definers.setdefault(symbol, record)
        is_repeatable = record.target.namespace == "aten" and record.draw is None
        if is_repeatable and all(each in self._sources for each in sources):
            self._sources[record] = sources
            self._sources.update({item: [record] for item in items})

    def definers_of(self, expression: sympy.Basic) -> list[Any]:
        return [self.definers.get(each) for each in expression.free_symbols if ops.depends_on_data(each)]

    def knows(self, expression: sympy.Basic) -> bool:
        return all(each in self._sources for each in self.definers_of(expression))

    def guard(self, conditions: Sequence[tuple[int, sympy.Basic]], wanted: Collection[Record] = ()) -> ValueGuard:
        """What tests the conditions and runs `wanted`. Each condition comes with `len(self)` when the model met it."""
        needed: set[Record] = set()
        pending = [*wanted, *(each for _, expression in conditions for each in self.definers_of(expression))]
        while pending:
            if (record := pending.pop()) not in needed:
                needed.add(record)
                pending += self._sources[record]
        edits = any(is_mutating(each.target) for each in needed)
        events: list[tuple[int, Any]] = [*conditions]
        events += [(time, record) for time, record in enumerate(self._sources) if record in needed]
        steps: list[Instruction] = []
        values: dict[Record, Value] = {}
        earlier: dict[str, Value] = {}
        for _, event in sorted(events, key=operator.itemgetter(0)):
            if not isinstance(event, Record):
                steps.append(Condition(event))
                continue
            step = _step(event, values)
            # Every layer may make the same test.
            if edits or (key := repr(step)) not in earlier:
                earlier[repr(step)] = values[event] = Value(len(steps))
                steps.append(step)
            else:
                values[event] = earlier[key]
        return ValueGuard(tuple(steps), tuple(self.sizes), edits)


def _revealed(record: Record) -> list[tuple[sympy.Symbol, tuple[int, ...]]]:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorType):
            return TensorType(map_arguments(plain, value.shape), value.dtype)
        return raw_expression(value.node) if isinstance(value, SYMBOLIC) else value

    return ops.revealed_sizes(map_arguments(plain, record.facts.value)) if ops.reveals_sizes(record.target) else []


def _step(record: Record, values: dict[Record, Value]) -> Instruction:
    if record.facts.origin:
        return Input(record.facts.origin.index)
    revealed = _revealed(record)
    if record.target is aten._local_scalar_dense.default and revealed:
        return Read(revealed[0][0], values[record.args[0]])

    def convert(argument: Any) -> Any:
        if isinstance(argument, Record):
            return values[argument]
        return raw_expression(argument.node) if isinstance(argument, SYMBOLIC) else argument

    needs_number = any(
        isinstance(each, SYMBOLIC) and not each.node.has_hint() for each in leaves_of(record.args, record.kwargs)
    )
    names = () if record.target is operator.getitem else argument_names(record.target)
    indexes = any(
        name in _INDEX_ARGUMENTS and isinstance(each, Record | list)
        for name, each in zip(names, record.args, strict=False)
    )
    args, kwargs = map_arguments(convert, (record.args, record.kwargs))
    return Op(ops.for_any_strides(record.target), args, kwargs, tuple(revealed), needs_number or indexes)
