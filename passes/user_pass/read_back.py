"""Turn the graph that a user's pass left into a program's graph, working out the facts of what it added or changed."""

import operator
from collections import Counter
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, facts
from autopar.ir.program import Builder, Program
from autopar.passes.user_pass.fake_run import FakeRun, same_type
from autopar.torch_private import OpOverload, is_mutating, pytree


class IllFormed(Exception):
    """The message names a node, the rule that it breaks and the way out."""


class ReadBack:
    """Nodes are recognised by name, so a pass may copy the graph and need not look after `meta`."""

    def __init__(self, program: Program, edited: fx.GraphModule) -> None:
        self.program, self.edited = program, edited
        self.builder = Builder()
        self.changed: set[str] = set()
        """The names of the given nodes that now have another target or other arguments."""
        self._given = {node.name: node for node in program.nodes}
        self._replaced = self._find_replaced()
        self._values: dict[fx.Node, Any] = {}
        """Per edited node, a node of the new graph, a size, or a tuple of those."""
        self._latest = Facts()
        self._draws = count(max((facts(node).draw or 0 for node in program.nodes), default=0) + 1)

    def build(self) -> fx.Graph:
        for node in self.edited.graph.nodes:
            if node.op == "output":
                continue
            if early := [each for each in node.all_input_nodes if each not in self._values]:
                raise IllFormed(f"{node} reads {early[0]} before it is defined. Insert nodes after their inputs.")
            value = self._values[node] = self._read(node)
            if isinstance(value, fx.Node) and node.name in self._given and value.name == node.name:
                self._latest = facts(value)
        if lost := _effects(self.program.graph) - _effects(self.builder.graph):
            raise IllFormed(f"a {next(iter(lost))[0]} node is gone. Change what such a node reads, and keep the node.")
        return self.builder.finish()

    def _find_replaced(self) -> dict[fx.Node, fx.Node]:
        """Per added node, the given one that its reader used to read in that place."""
        replaced: dict[fx.Node, fx.Node] = {}
        for node in self.edited.graph.nodes:
            if old := self._given.get(node.name):
                for now, before in zip(_arguments(node), _arguments(old), strict=False):
                    if isinstance(now, fx.Node) and isinstance(before, fx.Node) and now.name not in self._given:
                        replaced.setdefault(now, before)
        return replaced

    def _read(self, node: fx.Node) -> Any:
        old = self._given.get(node.name)
        if node.op == "placeholder" and old and old.op == "placeholder":
            return self.builder.clone(old)
        if node.op == "get_attr" and isinstance(held := getattr(self.edited, str(node.target), None), torch.Generator):
            return held
        if node.op not in ("call_function", "call_method"):
            raise IllFormed(
                f"{node} is a new {node.op} node, but a graph has no inputs, modules or attributes of its own. "
                "Call functions, and make constants with ops such as torch.full."
            )
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if old and node.target == old.target:
            if _outline((args, kwargs), _name_and_type) == _outline((old.args, old.kwargs), _name_and_type):
                return self.builder.call(old.target, args, facts(old), kwargs, node.name)  # type: ignore[arg-type]
            if _is_abstract(node):
                return self._rewired(node, old, args)
        if _is_abstract(node):
            raise IllFormed(f"{node} is a new {ops.name_of(node)}, which only autopar's own passes may add.")
        self.changed |= {node.name} if old else set()
        return self._inferred(node, args, kwargs)

    def _rewired(self, node: fx.Node, old: fx.Node, args: Any) -> fx.Node:
        now, before = (_outline(each, lambda source: facts(source).value) for each in (args, old.args))
        if not same_type(now, before):
            raise IllFormed(
                f"{node} takes ({', '.join(map(str, before))}) but is given ({', '.join(map(str, now))}). "
                "Keep the shape and dtype of what leaves the graph or travels between ranks."
            )
        self.changed.add(node.name)
        return self.builder.call(old.target, args, facts(old), name=node.name)  # type: ignore[arg-type]

    def _inferred(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        function = _method(target) if node.op == "call_method" else target
        try:
            run = FakeRun(self.program.hints, function, args, kwargs)
        except Exception as error:
            raise IllFormed(
                f"{node} does not run on fake tensors of its inputs' types: {type(error).__name__}: "
                f"{str(error).strip().partition(chr(10))[0]}\nCheck its arguments. Wrap a function that reads a "
                "tensor's values in torch.library.custom_op, with a fake implementation."
            ) from error
        is_item = (
            target is operator.getitem and isinstance(args[0], fx.Node) and isinstance(facts(args[0]).value, tuple)
        )
        if not is_item and not isinstance(target, OpOverload) and (node.op == "call_method" or _is_torchs(target)):
            return self._lowered(node, run)
        if any(is_mutating(op) and id(inputs[0]) in run.nodes for op, inputs, _, _ in run.calls):
            raise IllFormed(f"{node} works in place, but a program is functional. Use the out-of-place op.")
        added = self._add(node, target, args, kwargs, run.type_of(run.returned), node.name)
        if run.returned is None and not ops.has_effect(added):
            raise IllFormed(f"{node} returns nothing, so it would never run. Return its input, and read that instead.")
        return added

    def _lowered(self, node: fx.Node, run: FakeRun) -> Any:
        """Torch's functions, methods and operators become the ATen ops that the later passes know."""

        def lookup(value: Any) -> Any:
            return run.nodes[id(value)] if isinstance(value, torch.Tensor) else run.type_of(value)

        for op, args, kwargs, out in run.calls:
            name = node.name if out is run.returned else f"{node.name}_{op.__name__.partition('.')[0]}"
            args, kwargs = pytree.tree_map(lookup, (args, kwargs))
            made = run.nodes[id(out)] = self._add(node, op, args, kwargs, run.type_of(out), name)
            for index, each in enumerate(out if isinstance(out, tuple | list) else ()):
                item = self._add(node, operator.getitem, (made, index), {}, run.type_of(each), f"{name}_item")
                run.nodes[id(each)] = item
        return tuple(map(lookup, run.returned)) if isinstance(run.returned, tuple | list) else lookup(run.returned)

    def _add(self, node: fx.Node, target: Any, args: Any, kwargs: Any, value: Any, name: str) -> fx.Node:
        added = self.builder.call(target, tuple(args), Facts(), kwargs, name)
        inputs = [facts(each) for each in added.all_input_nodes]
        old = self._given.get(node.name)
        place = self._place(node) or next((each for each in inputs if each.source), self._latest)
        known = Facts(
            value,
            facts(old).phase if old else self._latest.phase,
            place.module,
            place.source,
            {
                axis: each.layout(axis)
                for each in reversed(inputs)
                for axis in each.layouts
                if each.layout(axis) != "replicated"
            },
            feeds=frozenset().union(*(each.feeds for each in inputs), facts(old).feeds if old else ()),
        )
        if (twin := old or self._replaced.get(node)) and name == node.name and same_type(value, facts(twin).value):
            known = replace(known, value=facts(twin).value, layouts=facts(twin).layouts)
        if ops.is_random(added):
            known = known.laid_out("dp", "split", draw=(old and facts(old).draw) or next(self._draws))
        added.meta["facts"] = known
        return added

    def _place(self, node: fx.Node) -> Facts | None:
        """The facts of the given node that `node` is, replaces or helps to replace."""
        while not (twin := self._given.get(node.name) or self._replaced.get(node)):
            if not (readers := [each for each in node.users if each.name not in self._given]):
                return None
            node = readers[0]
        return facts(twin)


def _arguments(node: fx.Node) -> list[Any]:
    return pytree.tree_leaves((node.args, dict(node.kwargs)))


def _outline(arguments: Any, describe: Any) -> tuple[Any, ...]:
    return tuple(fx.map_arg(arguments, describe))


def _name_and_type(node: fx.Node) -> tuple[str, Any]:
    return node.name, facts(node).value


def _is_abstract(node: fx.Node) -> bool:
    return ops.is_abstract(node)


def _is_torchs(function: Any) -> bool:
    module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    return function is getattr or module.split(".")[0] in ("torch", "_operator")


def _method(name: str) -> Any:
    return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)


def _effects(graph: fx.Graph) -> Counter[tuple[str, Any]]:
    nodes = (node for node in graph.nodes if node.target in ops.EFFECTS)
    return Counter((ops.name_of(node), None if node.target is ops.write_back else ops.literal(node)) for node in nodes)
