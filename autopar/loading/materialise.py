"""Give a model's tensors their values one at a time, from a checkpoint, from recipes or from rank 0's memory.

Rank 0 settles where each value comes from, so no value depends on the strategy or on another rank's seed. Each rank
then reads its own slices of the files, if all see the files that rank 0 sees; otherwise rank 0 reads and broadcasts.
Recipes are computed once each, by the ranks in turn, and broadcast: two CPUs may not round alike.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, listed
from autopar.loading.deferred import DeferredTensor, has_no_memory
from autopar.loading.files import Stored, catalogue, fingerprint
from autopar.loading.history import history_of, recipe_of
from autopar.loading.initialisers import initial_recipes
from autopar.loading.libraries import trained_copies, without_adapters
from autopar.loading.locating import locate
from autopar.loading.matching import Entry, entries_by_tensor, match
from autopar.loading.recipe import Recipe
from autopar.loading.slices import needed_elements
from autopar.loading.slots import slots_of
from autopar.runtime.comm.world import World
from autopar.runtime.execute.draws import draw_seed
from autopar.runtime.heap import make_room, transient
from autopar.runtime.state.placement import Placement

Request = tuple[torch.Tensor, Placement | None]
"""One of the model's tensors, and the part of it that this rank stores. None is all of it."""
_WORTH_SENDING_BYTES = 2**16
"""A recipe with more constants than this stays with rank 0."""


@dataclass(frozen=True)
class _Origins:
    """What rank 0 tells the others. Tensors go by name."""

    stored: dict[str, Stored] = field(default_factory=dict)
    fingerprints: dict[Path, Any] = field(default_factory=dict)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    """All the tensors that do not keep the values they have on rank 0."""


class Source:
    def __init__(self, model: nn.Module, weights: Any, world: World) -> None:
        """Settle where each value comes from, or refuse on all ranks. The model is not changed.

        All of this class runs inside `world.all_or_none`, which tells the other ranks of an error.
        """
        self._world, self._slots = world, slots_of(model)
        self._names = {id(slot.tensor): slot.name for slot in reversed(self._slots)}
        self._dtypes = {id(slot.tensor): slot.tensor.dtype for slot in self._slots}
        self._histories = [history_of(s.tensor) for s in self._slots if isinstance(s.tensor, DeferredTensor)]
        self._entries: dict[int, Entry] = {}
        self._recipes: dict[int, Recipe] = {}
        # Every rank draws, so that generators which were in step stay so.
        seed = draw_seed() if any(slot.tensor.is_meta for slot in self._slots) else 0
        path = None if weights is None else locate(weights, world)
        origins = world.from_first("finding the weights", partial(self._find, model, path, str(weights), seed))
        self._pending = {key for key, name in self._names.items() if name in origins.names}
        self._shared = {key: origins.recipes[name] for key, name in self._names.items() if name in origins.recipes}
        sees_files = all(fingerprint(file) == expected for file, expected in origins.fingerprints.items())
        self._reads_alone = bool(origins.stored) and not world.maximum("looking for the files", lambda: not sees_files)
        if self._reads_alone and not world.leads:
            with without_adapters(model) as base:
                self._entries = entries_by_tensor(base, origins.stored)
            self._entries |= _of_copies(model, self._entries)

    def _find(self, model: nn.Module, path: Path | None, source: str, seed: int) -> _Origins:
        stored = {} if path is None else catalogue(path)
        if path is not None:
            with without_adapters(model) as base:
                self._entries = match(base, stored, source)
            self._entries |= _of_copies(model, self._entries)
        tensors = {id(slot.tensor): slot.tensor for slot in self._slots}
        recorded = {key: recipe_of(each) for key, each in tensors.items() if isinstance(each, DeferredTensor)}
        self._recipes = {key: recipe for key, recipe in recorded.items() if key not in self._entries}
        self._refuse_stale([recorded[key] for key in recorded.keys() & self._entries.keys()], source)
        copies = {copy for copy, original in trained_copies(model).items() if has_no_memory(tensors[original])}
        settled = self._entries.keys() | copies
        if wanted := {key: self._names[key] for key, each in tensors.items() if each.is_meta and key not in settled}:
            self._recipes |= initial_recipes(model, wanted, seed)
        self._recipes |= {key: each for key, each in _of_copies(model, self._recipes).items() if tensors[key].is_meta}
        return _Origins(
            stored,
            {file: fingerprint(file) for file in {each.file for each in stored.values()}},
            {self._names[key]: r for key, r in self._recipes.items() if r.constant_bytes <= _WORTH_SENDING_BYTES},
            frozenset(self._names[key] for key in (*self._entries, *self._recipes)),
        )

    def _refuse_stale(self, replaced: list[Recipe], source: str) -> None:
        """An adapter such as DoRA or PiSSA starts from the base weights, which were still random when it was made."""
        draws = {step for recipe in replaced for step in recipe.steps if step.generator_state}
        if stale := [self._names[key] for key, recipe in self._recipes.items() if not draws.isdisjoint(recipe.steps)]:
            raise AutoparError(
                f"{listed(stale)} would be computed from the random values of weights that {source} replaces. "
                "Load those weights before you derive others from them."
            )

    def parts(self, requests: Sequence[Request]) -> Iterator[torch.Tensor]:
        """This rank's part of each tensor, on its device. All ranks ask for the same tensors in the same order."""
        is_read = [self._reads_alone and id(tensor) in self._entries for tensor, _ in requests]
        sent = self._sent([each for each, skip in zip(requests, is_read, strict=True) if not skip])
        if any(is_read):
            # A broadcast among the reads would make the ranks read one after the other.
            sent = _drained(deque(map(_compact, sent)))
        for (tensor, placement), reads in zip(requests, is_read, strict=True):
            yield self._read(tensor, placement) if reads else next(sent)

    def _read(self, tensor: torch.Tensor, placement: Placement | None) -> torch.Tensor:
        make_room(tensor.nbytes)
        entry = self._entries[id(tensor)]
        runs = needed_elements(placement, tensor.is_contiguous()) if placement else None
        if runs == []:
            assert placement
            return torch.empty(placement.local_shape, dtype=tensor.dtype, device=self._world.device)
        whole = entry.read_only(runs) if runs and entry.read_only else entry.read()
        return self._cast(_part(_laid_out_as(tensor, whole), placement), tensor)

    def _cast(self, value: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        # By way of the dtype that the model was built in, which `precision` may have widened since.
        return value.to(self._dtypes[id(tensor)]).to(self._world.device, tensor.dtype)

    def _sent(self, requests: list[Request]) -> Iterator[torch.Tensor]:
        """Each rank computes the next recipe that is its turn before it takes part in the broadcasts up to that one."""
        world = self._world
        shared = [tensor for tensor, _ in requests if id(tensor) in self._shared]
        turns = {id(tensor): turn for turn, tensor in enumerate(shared)}
        ready: list[torch.Tensor] = []
        for tensor, placement in requests:
            make_room(tensor.nbytes)
            turn = turns.get(id(tensor), 0)
            if id(tensor) in turns and turn % world.size == 0 and turn + world.rank < len(shared):
                ready.append(self._value(shared[turn + world.rank]))
            yield _part(self._broadcast(tensor, turn % world.size, ready if id(tensor) in turns else None), placement)

    def _broadcast(self, tensor: torch.Tensor, sender: int, ready: list[torch.Tensor] | None) -> torch.Tensor:
        world = self._world
        if id(tensor) not in self._pending and not has_no_memory(tensor):
            whole = tensor.detach().to(world.device).contiguous()
        elif world.rank == sender:
            whole = self._value(tensor) if ready is None else ready.pop()
        else:
            whole = transient(tensor.shape, tensor.dtype, world.device)
            if world.is_rehearsal:  # Nothing will arrive.
                whole.zero_()
        world.broadcast(whole, sender=sender)
        return _laid_out_as(tensor, whole)

    def _value(self, tensor: torch.Tensor) -> torch.Tensor:
        key = id(tensor)
        recipe = self._shared.get(key) or self._recipes.get(key)
        return _compact(self._cast(recipe.value() if recipe else self._entries[key].read(), tensor).contiguous())

    @contextmanager
    def buffers_in_place(self) -> Iterator[None]:
        """All but the parameters get their values before the trace, which an error undoes."""
        slots = [s for s in self._slots if id(s.tensor) in self._pending and not isinstance(s.tensor, nn.Parameter)]
        tensors = {id(slot.tensor): slot.tensor for slot in slots}
        wholes = dict(zip(tensors, self.parts([(each, None) for each in tensors.values()]), strict=True))
        try:
            for slot in slots:
                slot.holder[slot.key] = wholes[id(slot.tensor)]
            yield
        except BaseException:
            for slot in slots:
                slot.holder[slot.key] = slot.tensor
            raise

    def close(self) -> None:
        """The compiled model has its values, so a later edit of a deferred tensor would be lost."""
        for history in self._histories:
            history.is_compiled = True


def _of_copies(model: nn.Module, origins: dict[int, Any]) -> dict[int, Any]:
    return {copy: origins[original] for copy, original in trained_copies(model).items() if original in origins}


def _drained(tensors: deque[torch.Tensor]) -> Iterator[torch.Tensor]:
    while tensors:
        yield tensors.popleft()


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A slice would keep all of its storage alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _part(whole: torch.Tensor, placement: Placement | None) -> torch.Tensor:
    return placement.take(whole) if placement and placement.axes else whole


def _laid_out_as(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """With the order of dimensions in memory that the model has, such as `channels_last`."""
    strides = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
    if strides == whole.stride():
        return whole
    return whole.new_empty_strided(whole.shape, strides).copy_(whole)
