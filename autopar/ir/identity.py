"""What a graph computes, apart from the device that it runs on and the order in which it was traced."""

import hashlib
import io
import pickle
from functools import reduce
from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Builder, Program
from autopar.torch_private import OpOverload


def digests(program: Program) -> tuple[str, str]:
    """One that is equal for graphs that differ only in the order of their nodes and of their sums, and an exact one."""
    graph = program.graph
    meaning: dict[fx.Node, str] = {}
    terms: dict[fx.Node, list[str]] = {}
    position = {node: index for index, node in enumerate(graph.nodes)}

    def terms_of(value: Any) -> list[str]:
        if not isinstance(value, fx.Node):
            return [repr(value)]
        return terms[value] if value in terms and len(value.users) == 1 else [meaning[value]]

    exact = []
    for node in graph.nodes:
        exact.append(_describe(node, position))
        if ops.is_plain_sum(node):
            terms[node] = terms_of(node.args[0]) + terms_of(node.args[1])
            meaning[node] = _digest(sorted(terms[node]))
        else:
            meaning[node] = _digest(_describe(node, meaning))
    ends = (meaning[node] for node in graph.nodes if not node.users and node.op != "placeholder")
    return _digest((sorted(ends), program.parameters)), _digest(exact)


def _describe(node: fx.Node, names: dict[fx.Node, Any]) -> str:
    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return ("node", names[argument])
        if isinstance(argument, torch.device):
            return argument.type
        return "generator" if isinstance(argument, torch.Generator) else argument

    known = facts(node)
    # A check's message has a path, which may differ between machines.
    args = node.args[:1] if node.target is torch.ops.aten._assert_async.msg else node.args
    target: object = known.origin or getattr(node.target, "__name__", "")
    return repr((target, fx.node.map_aggregate((args, node.kwargs), plain), known.phase, known.value))


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return "node", value.name
        if isinstance(value, torch.device):
            return "device", value.type
        return ("op", str(value)) if isinstance(value, OpOverload) else None


class _Reader(pickle.Unpickler):
    device: torch.device
    nodes: dict[str, fx.Node]

    def persistent_load(self, key: Any) -> Any:
        kind, name = key
        if kind == "node":
            return self.nodes[name]
        if kind == "device":
            return self.device if name == self.device.type else torch.device(name)
        return reduce(getattr, name.split("."), torch.ops)


def pack_graph(graph: fx.Graph) -> bytes:
    """For another rank of this job."""
    writer = _Writer(buffer := io.BytesIO())
    writer.dump(len(graph.nodes))
    for node in graph.nodes:
        writer.dump((node.name, node.target, node.args, dict(node.kwargs), facts(node)))
    return buffer.getvalue()


def unpack_graph(data: bytes, device: torch.device) -> fx.Graph:
    reader, builder = _Reader(io.BytesIO(data)), Builder()
    reader.device, reader.nodes = device, {}
    for _ in range(reader.load()):
        name, target, args, kwargs, known = reader.load()
        if known.origin:
            reader.nodes[name] = builder.placeholder(name, known)
        else:
            reader.nodes[name] = builder.call(target, args, known, kwargs, name)
    return builder.graph
