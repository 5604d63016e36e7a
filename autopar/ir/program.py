"""One training step as one functional FX graph, and the way to rewrite it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Protocol

import sympy
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Phase, facts
from autopar.ir.mesh import Axis, Mesh
from autopar.ir.pipeline import Cut
from autopar.ir.sharding import Bucket, Partition, Schedule, pack
from autopar.ir.split import Split, WeightSplit
from autopar.torch_private import append_call


@dataclass(frozen=True)
class Parameter:
    """A distinct parameter of the model, under the first of its names."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    working_dtype: torch.dtype | None = None
    """That of the low-precision copy which the graph reads in place of the master."""
    is_read_wide: bool = False
    """Whether the model reads it in fp32 even under autocast, as it does a table whose rows it looks up."""
    memory_format: torch.memory_format = torch.contiguous_format
    """As the model was built. It is stored contiguous, and given this format where it is read."""

    @property
    def needs_master(self) -> bool:
        """Whether the graph reads the master although there is a working copy."""
        return self.is_read_wide and self.working_dtype is not None

    def local(self, split: Split | None, rank: int, ranks: int) -> "Parameter":
        """The part that one tensor-parallel rank has."""
        return replace(self, shape=split.local_shape(self.shape, rank, ranks)) if split else self

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class Symbol:
    """A symbolic size: a dimension of one of the program's tensors, and its value in the traced call."""

    symbol: sympy.Symbol
    tensor: int
    dim: int
    hint: int


@dataclass(frozen=True)
class Repeat:
    """A block of the graph, and how many of the model's it stands for."""

    module: str
    count: int


class Example(Protocol):
    """The values of the traced call, on which the time of some ops depends. None stands for unknown."""

    def visible_keys(
        self, formula: str, operands: Sequence[fx.Node], sizes: Sequence[Any]
    ) -> tuple[float, float] | None: ...

    def labelled_share(self, targets: fx.Node, ignored: int) -> float | None: ...

    def counted_shares(self, program: "Program") -> dict[sympy.Symbol, float]: ...


@dataclass(frozen=True)
class Program:
    """Forward, backward and the weight exchange, in the order in which they run.

    Sizes in node arguments are sympy expressions, so no node computes one. The graph has no output node: whatever
    leaves it does so through an op with an effect (`ops.result`, `ops.gradient`), which a pass can move or drop.
    """

    graph: fx.Graph
    parameters: tuple[Parameter, ...]
    """In construction order, with this rank's shapes once they are split."""
    symbols: tuple[Symbol, ...] = ()
    expected_results: frozenset[int] = frozenset()
    """The results that the loss is presumed to use. Predictions rest on it; correctness does not."""
    inner_results: Mapping[int, int] = field(default_factory=dict)
    """The results that others are computed from, each with the number of terms that backward adds to its tangent."""
    mesh: Mesh = field(default_factory=Mesh)
    rank: int = 0
    splits: Mapping[int, WeightSplit] = field(default_factory=dict)
    experts: frozenset[int] = frozenset()
    """The parameters whose first dimension is split along `ep`."""
    cut: Cut | None = None
    virtual_stage: int = 0
    """Which of the rank's pipeline stages the graph is, or is to become."""
    blocks: Mapping[str, int] = field(default_factory=dict)
    """By node name, the repeated block that it belongs to. A stage may have too few of them to find them again."""
    repeats: tuple[Repeat, ...] = ()
    """Where the graph has fewer blocks than the model. Such a program is priced, and never run."""
    absent: frozenset[int] = frozenset()
    """The parameters of the blocks that it leaves out."""
    partition: Partition | None = None
    schedule: Schedule | None = None
    recomputed: frozenset[str] = frozenset()
    """The names of the nodes of forward that backward computes again."""
    extremes: "tuple[Program, Program] | None" = None
    """The step before anything was recomputed or reordered, and with all recomputed that any call of it may be."""
    order: tuple[str, ...] = ()
    """The names of the nodes, once they have been reordered for overlap."""
    fuses: bool = False
    """Whether a kernel compiler gets the regions between products and collectives."""
    fingerprint: int = 0
    """Where ranks split the graph, equal on those that traced the same computation."""
    is_traced: bool = True
    """False for the stand-in that is used before the model is first called."""
    example: Example | None = field(default=None, compare=False, repr=False)
    """Predicted times rest on it. No pass reads it, and memory is predicted for the worst values."""

    @property
    def nodes(self) -> Iterator[fx.Node]:
        return iter(self.graph.nodes)

    @property
    def hints(self) -> dict[sympy.Symbol, int]:
        return {symbol.symbol: symbol.hint for symbol in self.symbols}

    @property
    def trains(self) -> bool:
        return bool(self.placeholders("tangent"))

    @property
    def stage(self) -> int:
        return self.virtual_stage * self.mesh.size("pp") + self.mesh.index("pp", self.rank)

    def holders(self, parameter: int) -> tuple[int, ...]:
        """The places along the pipeline whose ranks have a parameter."""
        return (
            tuple(sorted({stage % self.mesh.size("pp") for stage in self.cut.homes[parameter]})) if self.cut else (0,)
        )

    def holds(self, parameter: int) -> bool:
        return not self.cut or self.mesh.index("pp", self.rank) in self.holders(parameter)

    def serves(self, parameter: int) -> bool:
        """Whether this graph moves the parameter's buckets. The stand-in speaks for all of the rank's stages."""
        return self.stage in self.cut.homes[parameter] if self.cut and self.is_traced else self.holds(parameter)

    def refit(self, bucket: Bucket) -> Bucket:
        """A bucket that rank 0 laid out, for this rank's sizes. They differ where a split is uneven."""
        if not self.mesh.index("tp", self.rank):
            return bucket
        numels = {index: self.parameters[index].numel for index in bucket.parameters}
        return pack(numels, bucket.dtype, bucket.owner, self.mesh.size("shard"), bucket.ep)

    def phase(self, phase: Phase) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.meta["facts"].phase == phase]

    def placeholders(self, kind: str) -> dict[int, fx.Node]:
        origins = ((facts(node).origin, node) for node in self.graph.find_nodes(op="placeholder"))
        return {origin.index: node for origin, node in origins if origin and origin.kind == kind}

    def bucketed_weights(self) -> dict[fx.Node, int]:
        """The parameters whose values come from their segments, by placeholder."""
        weights = self.placeholders("parameter").items()
        return {node: index for index, node in weights if not self.parameters[index].needs_master}

    def module_of(self, parameters: Sequence[int]) -> str:
        """The innermost module of the graph that has all these parameters."""
        if not self.absent.isdisjoint(parameters) or not all(each in self._modules for each in parameters):
            return ""
        levels = zip(*(self._modules[each] for each in parameters), strict=False)
        return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    @cached_property
    def _modules(self) -> dict[int, list[str]]:
        return {index: facts(node).module.split(".") for index, node in self.placeholders("parameter").items()}

    def calls(self, target: Callable[..., Any]) -> list[fx.Node]:
        return self.graph.find_nodes(op="call_function", target=target)


class Builder:
    """Writes a graph from top to bottom, usually by copying another one with changes."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}

    def placeholder(self, name: str, known: Facts) -> fx.Node:
        node = self.graph.create_node("placeholder", "_", name=name)
        node.target = node.name
        node.meta["facts"] = known
        return node

    def call(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        known: Facts,
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> fx.Node:
        name = name or target.__name__.partition(".")[0]
        node = append_call(self.graph, name, target, args, dict(kwargs or {}))
        node.meta["facts"] = known
        return node

    def start(
        self, target: Callable[..., Any], args: tuple[Any, ...], axis: Axis, known: Facts, name: str | None = None
    ) -> fx.Node:
        """Append the start of a collective among the ranks along `axis`."""
        return self.call(target, args, known, {"axis": axis}, name)

    def clone(
        self, node: fx.Node, lookup: Callable[[fx.Node], Any] | None = None, name: str | None = None, **changes: Any
    ) -> fx.Node:
        """Append a node like `node`, with its arguments mapped by `lookup` and its facts changed by `changes`."""
        known = replace(facts(node), **changes) if changes else facts(node)
        if node.op == "placeholder":
            return self.placeholder(node.name, known)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lookup or self.copies.__getitem__)
        return self.call(node.target, args, known, kwargs, name or node.name)  # type: ignore[arg-type]

    def copy(self, node: fx.Node, lookup: Callable[[fx.Node], Any] | None = None, **changes: Any) -> fx.Node:
        """Clone `node` and let later copies read the clone."""
        self.copies[node] = self.clone(node, lookup, **changes)
        return self.copies[node]

    def finish(self) -> fx.Graph:
        """The graph without the nodes that nothing needs."""
        for node in reversed(self.graph.nodes):
            if not node.users and node.op != "placeholder" and not ops.has_effect(node):
                self.graph.erase_node(node)
        return self.graph
