"""Random ops that give the right numbers on every rank, and the same ones when they are run again."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.ir.mesh import Axis
from autopar.runtime.comm.world import World


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The host's, and the device's if it has its own."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


class Draws:
    """The random numbers of one forward and its backward.

    A world of one uses torch's stream as eager does. Otherwise each op is seeded from one number per call, which the
    ranks that take one batch share, so their own seeds do not matter.
    """

    def __init__(self, world: World, seed: int) -> None:
        self._world, self._seed = world, seed
        self._states: dict[int, list[torch.Tensor]] = {}

    def run(self, draw: int, axes: Sequence[Axis], op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        world = self._world
        generators = default_generators(world.device)
        outer = [each.get_state() for each in generators]
        if world.size > 1:
            identity = (
                self._seed,
                draw,
                world.index("batch"),
                *(world.index(axis) if axis in axes else -1 for axis in ("tp", "cp")),
            )
            seed = int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest())
            for each in generators:
                each.manual_seed(seed)
        elif self._states.setdefault(draw, outer) is outer:
            return op(*args, **kwargs)
        else:
            _restore(generators, self._states[draw])
        try:
            return op(*args, **kwargs)
        finally:
            _restore(generators, outer)


def _restore(generators: list[torch.Generator], states: list[torch.Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
