"""Give the ranks that split one graph the same graph.

Python may run independent branches in another order in each process, as a loop over a set of strings does. The ranks
would then pair one branch's collective with another's. The first rank to trace a computation therefore leaves its graph
in the job's store, and any whose own order differs takes that one. No rank waits for another to trace.
"""

import zlib
from dataclasses import replace

import torch
from torch import fx

from autopar.ir.identity import digests, pack_graph, unpack_graph
from autopar.ir.program import Program
from autopar.runtime.comm.world import World
from autopar.torch_private import default_store


def with_common_graph(program: Program, world: World) -> Program:
    """The program with the first rank's graph, and with its fingerprint."""
    meaning, exact = digests(program)
    program = replace(program, fingerprint=zlib.crc32(meaning.encode()))
    if world.is_rehearsal or world.size == 1 or _has_generator(program.graph):
        return program
    store, key = default_store(), f"autopar/graph/{meaning}"
    mine = f"{exact} {world.members[world.rank]}"
    with world.guard("comparing traces"):
        first = store.compare_set(key, "", mine).decode()
        if first == mine:
            store.set(f"{key}/nodes", zlib.compress(pack_graph(program.graph), 1))
        if first.startswith(exact):
            return program
        return replace(program, graph=unpack_graph(zlib.decompress(store.get(f"{key}/nodes")), world.device))


def _has_generator(graph: fx.Graph) -> bool:
    """The model's own generator is an object of this process."""
    return any(isinstance(node.kwargs.get("generator"), torch.Generator) for node in graph.nodes)
