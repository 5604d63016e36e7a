"""Give a model's tensors their values one at a time, from a checkpoint or from its initialisers.

Rank 0 alone reads or computes them. The ranks thus need no shared disk, and no value depends on the strategy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autopar.heap import make_room, transient
from autopar.loading.files import catalogue, locate
from autopar.loading.initialisers import Value, initial_values
from autopar.loading.libraries import trained_copies, without_adapters
from autopar.loading.matching import match
from autopar.loading.slots import slots_of
from autopar.runtime.draws import draw_seed
from autopar.runtime.world import World


class Source:
    def __init__(self, model: nn.Module, weights: Any, world: World) -> None:
        """Settle where each value comes from, or refuse on all ranks. The model is not changed."""
        self._world, self._slots = world, slots_of(model)
        self._values: dict[int, Value] = {}
        self._pending: dict[int, tuple[str, torch.dtype]] = {}
        has_meta = any(slot.tensor.is_meta for slot in self._slots)
        if has_meta or weights is not None:
            # Every rank draws, so that generators which were in step stay so.
            seed = draw_seed() if has_meta else 0
            names = world.together("finding the weights", lambda: self._find(model, weights, seed))[0]
            self._pending = {id(s.tensor): (s.name, s.tensor.dtype) for s in self._slots if s.name in names}

    def _find(self, model: nn.Module, weights: Any, seed: int) -> set[str]:
        if self._world.rank:
            return set()
        values, copies = self._values, trained_copies(model)
        if weights is not None:
            stored = catalogue(locate(weights))
            with without_adapters(model) as base:
                values |= match(base, stored, str(weights))
        meta = {id(slot.tensor): slot.name for slot in self._slots if slot.tensor.is_meta}
        if wanted := {key: name for key, name in meta.items() if key not in values and key not in copies}:
            values |= initial_values(model, wanted, seed)
        values |= {copy: values[original] for copy, original in copies.items() if original in values}
        return {slot.name for slot in self._slots if id(slot.tensor) in values}

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's value for one of the model's tensors, on every rank's device."""
        world, made = self._world, []
        make_room(tensor.nbytes)
        if id(tensor) in self._pending:
            name, dtype = self._pending[id(tensor)]

            def make() -> None:
                if world.rank:
                    made.append(transient(tensor.shape, tensor.dtype, world.device))
                else:
                    # By way of the dtype that the model was built in, which `precision` may have widened since.
                    made.append(self._values[id(tensor)]().to(dtype).to(world.device, tensor.dtype))

            world.together(f"loading {name}", make)
        whole = (made.pop() if made else tensor.detach().to(world.device)).contiguous()
        world.broadcast(whole)
        return whole

    @contextmanager
    def buffers_in_place(self) -> Iterator[None]:
        """All but the parameters get their values before the trace, which an error undoes."""
        slots = [s for s in self._slots if id(s.tensor) in self._pending and not isinstance(s.tensor, nn.Parameter)]
        wholes = {key: self.whole(each) for key, each in {id(slot.tensor): slot.tensor for slot in slots}.items()}
        try:
            for slot in slots:
                slot.holder[slot.key] = wholes[id(slot.tensor)]
            yield
        except BaseException:
            for slot in slots:
                slot.holder[slot.key] = slot.tensor
            raise
