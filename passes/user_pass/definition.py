"""What a user's pass is, and what it may know about a node."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import fx

from autopar.errors import AutoparError
from autopar.ir.facts import Phase, Size, TensorType, facts
from autopar.ir.mesh import SPLITTING_AXES
from autopar.ir.split import Split
from autopar.strategy import suggestion


@dataclass(frozen=True)
class NodeFacts:
    module: str
    """Path of the innermost module that ran the op, or whose op it differentiates."""
    source: str
    """`file:line` in the model's code."""
    phase: Phase
    shape: tuple[Size, ...] | None
    """Of this rank's tensor, with sympy expressions for sizes that vary. None unless the value is one tensor."""
    dtype: torch.dtype | None
    layout: Mapping[str, str]
    """For `"dp"`, `"tp"`, `"cp"` and `"ep"`: `"replicated"`, `"split"` or `"partial"`."""


class FactsView(Mapping[fx.Node, NodeFacts]):
    """The facts of the nodes that a pass was given. It goes by name, so it also serves copies of the graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self._known = {node.name: (node, facts(node)) for node in graph.nodes if "facts" in node.meta}

    def __getitem__(self, node: fx.Node) -> NodeFacts:
        if getattr(node, "name", None) not in self._known:
            raise KeyError(f"{node} has no facts: only the ops and inputs that the pass was given have them")
        known = self._known[node.name][1]
        shape, dtype = (known.value.shape, known.value.dtype) if isinstance(known.value, TensorType) else (None, None)
        layouts = {axis: known.layout(axis) for axis in ("dp", *SPLITTING_AXES)}  # type: ignore[arg-type]
        layout: dict[str, str] = {axis: "split" if isinstance(each, Split) else each for axis, each in layouts.items()}
        return NodeFacts(known.module, known.source, known.phase, shape, dtype, MappingProxyType(layout))

    def __iter__(self) -> Iterator[fx.Node]:
        return (node for node, _ in self._known.values())

    def __len__(self) -> int:
        return len(self._known)


@dataclass(frozen=True)
class Pass:
    """A graph transformation of your own, for `compile(..., passes=[...])`.

    `run(graph_module, facts)` edits the graph in place or returns a new `GraphModule`. `facts[node]` has the node's
    `module`, `source`, `phase`, `shape`, `dtype` and `layout`. It runs on every rank, more than once per trace.
    """

    name: str
    after: str
    """The pass that it follows: a built-in one such as `"capture"`, or one of yours that is listed before it."""
    run: Callable[[fx.GraphModule, Mapping[fx.Node, NodeFacts]], fx.GraphModule | None]


def check_passes(passes: Any, built_in: Collection[str]) -> None:
    if not isinstance(passes, Sequence) or not all(isinstance(each, Pass) for each in passes):
        raise AutoparError(f"passes={passes!r} is not valid. Give a list of autopar.Pass(name, after, run).")
    names = list(built_in)
    for each in passes:
        if not isinstance(each.name, str) or not each.name:
            raise AutoparError(f"{each.name!r} is not a name for a pass. Give a string, as in Pass(name, after, run).")
        if each.name in names:
            raise AutoparError(f"Two passes are named {each.name!r}. Give yours a name of its own.")
        if each.after not in names:
            raise AutoparError(
                f"The pass {each.name} is to follow {each.after!r}, which is neither built in nor listed before it. "
                f"{suggestion(str(each.after), names)}"
            )
        if not callable(each.run):
            raise AutoparError(f"The pass {each.name} has run={each.run!r}. Give a function of (graph_module, facts).")
        names.append(each.name)


def describe_pass(user: Pass) -> str:
    """Equal on ranks that were given the same code. The values that it closes over may rightly differ."""
    function = getattr(user.run, "func", user.run)
    described = f"{user.name} after {user.after}, running {getattr(function, '__name__', type(function).__name__)}"
    if (code := getattr(function, "__code__", None)) is None:
        return described
    numbers = [each for each in code.co_consts if isinstance(each, int | float)]
    return f"{described} (code {zlib.crc32(repr((code.co_code, code.co_names, numbers)).encode()):08x})"
