"""Libraries give each process a batch of its own. Here a batch goes to a replica: all ranks with one `dp_rank`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from autopar.planner.degrees import mesh_of, with_degrees
from autopar.runtime.execute.draws import default_generators
from autopar.strategy import Strategy


class Replicas:
    """What the strategy makes of the job's ranks. It is known before any model is compiled."""

    def __init__(self, strategy: Strategy, rank: int, world_size: int) -> None:
        self._mesh, self._rank = mesh_of(with_degrees(strategy, world_size)), rank
        self.dp_rank, self.dp_size = self._mesh.place("batch", rank)
        self.ranks_each = world_size // self.dp_size
        self.first_ranks = list(self._mesh.group("batch", 0))
        """One for each replica, in their order."""
        self.is_first = rank in self.first_ranks

    def share_randomness(self, device: torch.device) -> None:
        """The ranks of a replica must shuffle and augment alike, whatever their seeds. All ranks call this."""
        if self.ranks_each > 1:
            states: list[Any] = [None] * self._mesh.world_size
            dist.all_gather_object(states, random_state(device) if self.is_first else None)
            set_random_state(states[self.first_ranks[self.dp_rank]], device)

    def new_group(self) -> Any:
        """The ranks that have this rank's place in their replicas. All ranks call this."""
        teams = dict.fromkeys(self._mesh.group("batch", rank) for rank in range(self._mesh.world_size))
        return dist.new_subgroups_by_enumeration([list(team) for team in teams])[0]


@contextmanager
def same_randomness_afterwards(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        torch.cuda.init()
        device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    return default_generators(device)


def random_state(device: torch.device) -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), [each.get_state() for each in _generators(device)]


def set_random_state(state: tuple[Any, ...], device: torch.device) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    for generator, saved in zip(_generators(device), state[2], strict=True):
        generator.set_state(saved)
