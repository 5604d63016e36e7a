"""Lower one phase of a program to a runnable `GraphModule`.

Each takes `(step, values)` and returns `(results, saved)`. `values` is a dict that the graph empties as it goes, so
that every tensor is freed at its last use.
"""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Counted, Phase, TensorType, as_counted, facts
from autopar.ir.mesh import SPLITTING_AXES
from autopar.ir.program import Program
from autopar.ir.regions import regions
from autopar.runtime.execute.bindings import with_bindings
from autopar.runtime.execute.fusion import fuse, size_carrier
from autopar.runtime.execute.step import Step
from autopar.runtime.execute.strides import DEMANDS
from autopar.runtime.heap import collector_paused
from autopar.torch_private import PythonReferenceAnalysis, append_call, sympy_interp

_RETURNED = (ops.result, ops.input_gradient)


def saved_values(program: Program) -> list[fx.Node]:
    """The values of forward that backward reads."""
    sources = (source for node in program.phase("backward") for source in node.all_input_nodes)
    return list(dict.fromkeys(each for each in sources if facts(each).phase == "forward"))


@collector_paused()
def emit(
    program: Program, phase: Phase, nodes: Iterable[fx.Node] | None = None, kept: Iterable[fx.Node] = ()
) -> fx.GraphModule:
    """`values` is keyed by `(kind, index)` for placeholders and by name for saved values, as is `saved`.

    `kept` are values to save besides those that backward reads of forward.
    """
    emitter, kept = _Emitter(program), list(kept)
    nodes = list(program.phase(phase) if nodes is None else nodes)
    fused = {node: region for region in regions(nodes) for node in region} if program.fuses else {}
    for node in nodes:
        if node in fused and node is fused[node][-1]:
            emitter.lower_region(fused[node])
        elif node.op != "placeholder" and node not in fused and not emitter.skips(node):
            emitter.lower(node)
    saved = {
        _key(each, "backward"): emitter.value(each) for each in (saved_values(program) if phase == "forward" else kept)
    }
    emitter.graph.output((emitter.results, saved))  # type: ignore[arg-type]
    emitter.graph.on_generate_code(lambda _: with_bindings)
    return fx.GraphModule(emitter.constants, emitter.graph, class_name=phase.capitalize())


def emit_backward(program: Program) -> list[fx.GraphModule]:
    """One, or two where it pauses. What the first leaves in `values`, and what it saves, are the second's."""
    nodes = program.phase("backward")
    if not (pauses := program.calls(ops.pause)):
        return [emit(program, "backward")]
    first, second = nodes[: nodes.index(pauses[0])], nodes[nodes.index(pauses[0]) + 1 :]
    read = {source for node in first for source in node.all_input_nodes}.union(
        each for each in first if each.op != "placeholder"
    )
    kept = dict.fromkeys(source for node in second for source in node.all_input_nodes if source in read)
    return [emit(program, "backward", first, kept), emit(program, "backward", second)]


def emit_update(program: Program, buckets: Collection[int]) -> fx.GraphModule:
    """The weight exchange, for some of its buckets."""
    nodes = program.phase("update")
    wanted = [each for each in nodes if ops.literal(ops.operand(each) if each.target is ops.wait else each) in buckets]
    return emit(program, "update", wanted)


def _key(node: fx.Node, phase: Phase) -> Any:
    origin = facts(node).origin if facts(node).phase == phase else None
    return (origin.kind, origin.index) if origin else node.name


class _Emitter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.graph = fx.Graph()
        self.results: dict[int, Any] = {}
        self.constants: dict[str, Any] = {}
        self._lowered: dict[fx.Node, fx.Node] = {}
        self._misshapen: set[fx.Node] = set()
        self._sizes: dict[sympy.Basic, Any] = {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._phase: Phase = "forward"
        self._add_placeholders()

    def _add_placeholders(self) -> None:
        self.step, self.values = self.graph.placeholder("step"), self.graph.placeholder("values")

    def _call(self, target: Any, args: tuple[Any, ...], name: str, kwargs: Any = None) -> fx.Node:
        return append_call(self.graph, name, target, args, kwargs or {})

    def value(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            if argument not in self._lowered:
                self._lowered[argument] = self._fetch(argument)
            return self._lowered[argument]
        if isinstance(argument, torch.Generator):
            return self._constant(argument)
        return self._size(argument) if isinstance(argument, sympy.Basic) else argument

    def _constant(self, value: Any) -> fx.Node:
        self.constants[name := f"constant_{len(self.constants)}"] = value
        return self.graph.get_attr(name)

    def _fetch(self, node: fx.Node) -> fx.Node:
        origin = facts(node).origin if facts(node).phase == self._phase else None
        index = origin.index if origin and origin.kind == "parameter" else None
        if index is not None and not self.program.parameters[index].needs_master:
            fetched = self._call(Step.parameter, (self.step, index), node.name)
        else:
            key = _key(node, self._phase)
            fetched = self.graph.create_node("call_method", "pop", (self.values, key), name=node.name)
        return fetched if index is None else self._as_built(node, fetched, index)

    def _as_built(self, node: fx.Node, weight: fx.Node, index: int) -> fx.Node:
        """A weight in its memory format, by which a convolution picks its kernel and the format of its result."""
        order = self.program.parameters[index].memory_format
        if order is torch.contiguous_format or any(each.target is ops.write_back for each in node.users):
            return weight
        return self.graph.call_method("to", (weight,), {"memory_format": order})

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        return self._call(Step.size, (self.step, symbol.name), symbol.name)

    def _size(self, expression: Any) -> Any:
        if expression not in self._sizes and expression.has(Counted):
            self._sizes[expression] = self._size(as_counted(expression))
        if expression not in self._sizes:
            for symbol in sorted(expression.free_symbols - self._sizes.keys(), key=str):
                self._sizes[symbol] = self._symbol(symbol)
            symbols: Any = {each: fx.Proxy(self._sizes[each], self._tracer) for each in expression.free_symbols}
            computed = sympy_interp(PythonReferenceAnalysis, symbols, expression)
            self._sizes[expression] = getattr(computed, "node", computed)
        return self._sizes[expression]

    def skips(self, node: fx.Node) -> bool:
        """Leave out a reshape that changes nothing, or whose one reader reshapes again. Each costs a dispatch."""
        if node.target not in ops.STRICT_VIEWS:
            return False
        source, readers = ops.operand(node), list(node.users)
        if source.op == "placeholder":
            return False  # Its view keeps the memory that it has now, even if the model assigns to its `.data`.
        is_reshaped = len(readers) == 1 and readers[0].target in ops.STRICT_VIEWS
        is_undone = is_reshaped and facts(readers[0]).phase == facts(node).phase
        is_idle = facts(source).value == facts(node).value and source not in self._misshapen
        is_idle = is_idle and not any(each.target in ops.EFFECTS for each in readers)
        if is_idle or (is_undone and not self.program.fuses):
            self._phase = facts(node).phase
            self._lowered[node] = self.value(source)
            self._misshapen.update(() if is_idle else (node,))
            return True
        return False

    def lower_region(self, members: list[fx.Node]) -> None:
        """Views that leave the region are taken outside it, where they cost less and keep their meaning."""
        self._phase, inside = facts(members[0]).phase, set(members)
        leaving: set[fx.Node] = set()
        for node in reversed(members):
            if any(each not in inside or (each in leaving and ops.is_alias(each)) for each in node.users):
                leaving.add(node)
        outputs = [node for node in members if node in leaving and not ops.is_alias(node)]
        sources = list(dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in inside))
        region = _Region(self.program, sources)
        graph = region.build(members, outputs)
        inputs, types = list(map(self.value, sources)), [facts(each).value for each in sources]
        if region.symbols:
            inputs.append(self._call(size_carrier, tuple(map(self.value, region.symbols)), "sizes"))
            types.append(TensorType((0, *region.symbols), torch.float32))
        call = self._call(operator.call, (self._constant(fuse(graph, tuple(types))), *inputs), "region")
        for position, node in enumerate(outputs):
            self._lowered[node] = self._call(operator.getitem, (call, position), node.name)
        for node in (each for each in members if each in leaving and ops.is_alias(each)):
            self.lower(node)

    def _demands(self, node: fx.Node) -> dict[int, Any]:
        return DEMANDS.get(ops.name_of(node), {})

    def lower(self, node: fx.Node) -> None:
        self._phase = facts(node).phase
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self.value)  # type: ignore[misc]
        target: Any = node.target
        if target in _RETURNED:
            self.results[ops.literal(node)] = args[0]
            return
        if target is ops.wait and self._phase == "update":
            # Whoever keeps the weights waits for them, and may put that off.
            self._lowered[node] = self.value(ops.operand(node))
            return
        if target is ops.weight:
            assert self.program.schedule
            bucket = self.program.schedule.weights[ops.literal(node, 1)]
            args = (args[0], bucket.slot_of[ops.literal(node)].start, facts(node).value.shape)
        elif demands := self._demands(node):
            args = tuple(
                self._call(demands[i], (each,), "dense") if i in demands else each for i, each in enumerate(args)
            )
        if ops.is_abstract(node):
            target, args = getattr(Step, target.__name__), (self.step, *args)
        elif (draw := facts(node).draw) is not None and ops.argument(node, "generator") is None:
            axes = tuple(axis for axis in SPLITTING_AXES if facts(node).layout(axis) != "replicated")
            target, args = Step.draw, (self.step, draw, axes, self._constant(target), *args)
        elif target is not operator.getitem:
            target = ops.for_any_strides(target)
        lowered = self._lowered[node] = self._call(target, args, node.name, kwargs)
        lowered.meta["facts"] = facts(node)
        if node.target in (ops.weight, ops.chunk_weight):
            self._lowered[node] = self._as_built(node, lowered, ops.literal(node))
        if node.target in ops.RESULTS:
            self.results[ops.literal(node)] = lowered
        for symbol, path in ops.defined_sizes(node):
            self._sizes[symbol] = self._call(Step.define_size, (self.step, symbol.name, lowered, path), symbol.name)


class _Region(_Emitter):
    """A function of plain tensors. Its names say nothing of the block, so equal regions have equal code."""

    def __init__(self, program: Program, sources: list[fx.Node]) -> None:
        self._sources = sources
        self.symbols: list[sympy.Symbol] = []
        super().__init__(program)

    def _add_placeholders(self) -> None:
        self._lowered = {each: self.graph.placeholder(f"input_{i}") for i, each in enumerate(self._sources)}
        self._carrier = self.graph.placeholder("sizes")

    def _call(self, target: Any, args: tuple[Any, ...], name: str, kwargs: Any = None) -> fx.Node:
        return super()._call(target, args, "value", kwargs)

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        self.symbols.append(symbol)
        return self.graph.call_method("size", (self._carrier, len(self.symbols)))

    def _demands(self, node: fx.Node) -> dict[int, Any]:
        return {}  # The compiler lays out its own values.

    def build(self, members: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
        for node in members:
            self.lower(node)
        self.graph.output(tuple(map(self.value, outputs)))
        if not self.symbols:
            self.graph.erase_node(self._carrier)
        return self.graph
