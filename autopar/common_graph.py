"""Give the ranks that split one graph the same graph.

Python may run independent branches in another order in each process, as a loop over a set of strings does. The ranks
would then pair one branch's collective with another's. The first rank to trace a computation therefore leaves its graph
in the job's store, and any whose own order differs takes that one. No rank waits for another to trace.
"""

import zlib
from weakref import WeakKeyDictionary

import torch
from torch import fx

from autopar.ir.identity import digests, pack_graph, unpack_graph
from autopar.runtime.world import World
from autopar.torch_private import default_store


class CommonGraphs:
    def __init__(self, world: World) -> None:
        self._world = world
        self._known: WeakKeyDictionary[fx.Graph, tuple[fx.Graph | None, int]] = WeakKeyDictionary()

    def __call__(self, graph: fx.Graph) -> tuple[fx.Graph, int]:
        """The graph to compile, and a fingerprint that is equal on the ranks that traced the same computation."""
        if graph not in self._known:
            meaning, exact = digests(graph)
            self._known[graph] = (self._first(graph, meaning, exact), zlib.crc32(meaning.encode()))
        first, fingerprint = self._known[graph]
        return first or graph, fingerprint

    def _first(self, graph: fx.Graph, meaning: str, exact: str) -> fx.Graph | None:
        """None if it is this one."""
        if self._world.is_rehearsal or _has_generator(graph):
            return None
        store, key = default_store(), f"autopar/{self._world.salt}/graph/{meaning}"
        mine = f"{exact} {self._world.members[self._world.rank]}"
        with self._world.guard("comparing traces"):
            first = store.compare_set(key, "", mine).decode()
            if first == mine:
                store.set(f"{key}/nodes", zlib.compress(pack_graph(graph), 1))
            if first.startswith(exact):
                return None
            return unpack_graph(zlib.decompress(store.get(f"{key}/nodes")), self._world.device)


def _has_generator(graph: fx.Graph) -> bool:
    """The model's own generator is an object of this process."""
    return any(isinstance(node.kwargs.get("generator"), torch.Generator) for node in graph.nodes)
