"""An optimizer's state by parameter name, whoever owns it.

A state tensor with its parameter's shape is divided as the optimizer's layout says. Any other value, such as a step
count or Adafactor's factors, is whole on each rank that owns a part.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from autopar.checkpoint.arguments import difference
from autopar.checkpoint.pieces import Part, is_writer, placed_part, whole_part
from autopar.checkpoint.transfer import Reads
from autopar.checkpoint.values import decode, encode
from autopar.errors import CheckpointError
from autopar.runtime.comm.meeting import local_state_dicts
from autopar.runtime.offload.store import Store
from autopar.runtime.optimizer.hooks import layout_of, settle_state
from autopar.runtime.optimizer.layout import empty_tensors, holds_state, outside_placement
from autopar.runtime.optimizer.state_dict import STAMP
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.weights import Weights


@dataclass(frozen=True)
class _Member:
    """A parameter of the optimizer. One from outside the model counts as replicated."""

    name: str
    parameter: torch.Tensor
    placement: Placement
    store: Store | None = None

    @property
    def is_owned(self) -> bool:
        return holds_state(self.placement)

    @property
    def is_cut(self) -> bool:
        return self.placement.local_shape != self.placement.shape


def _members(optimizer: Optimizer, weights: Weights) -> list[list[_Member]]:
    layout, groups, outside = layout_of(_unwrapped(optimizer)), [], 0
    for group in optimizer.param_groups:
        members = []
        for parameter in group["params"]:
            if (placement := layout.get(parameter)) is None:
                name, outside = f"<outside the model {outside}, shape {list(parameter.shape)}>", outside + 1
                members.append(_Member(name, parameter, outside_placement(weights.world, name, parameter.shape)))
            else:
                store = weights.store_of(weights.partition.places[weights.index_of(parameter)][0].bucket)
                members.append(_Member(placement.name, parameter, placement, store))
        groups.append(members)
    return groups


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate, for one, wraps the optimizer that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def _class_name(optimizer: Optimizer) -> str:
    kind = type(_unwrapped(optimizer))
    return f"torch.optim.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__


def describe_optimizer(optimizer: Optimizer, weights: Weights, key: str, parts: dict[str, Part]) -> dict[str, Any]:
    """This rank's share of the manifest's entry. What it writes of the tensors is added to `parts`."""
    settle_state(_unwrapped(optimizer))
    with local_state_dicts():
        groups, packed = _members(optimizer, weights), dict(optimizer.state_dict())
    states, settings = dict(packed.pop("state")), packed.pop("param_groups")
    entry = {"class": _class_name(optimizer), "groups": [[each.name for each in group] for group in groups]}
    trees: dict[str, Any] = {}
    for group, saved in zip(groups, settings, strict=True):
        for member, number in zip(group, saved["params"], strict=True):
            if (state := states.pop(number, None)) and member.is_owned and is_writer(member.placement):
                trees |= _describe_state(member, state, f"{key}/state/{member.name}", parts)
    settings = [{name: value for name, value in each.items() if name != "params"} for each in settings]
    tensors: dict[str, torch.Tensor] = {}
    shared = encode(packed | {"state": states, "param_groups": settings}, f"{key}/shared", tensors)
    if weights.world.rank == 0:
        parts.update({name: whole_part(tensor) for name, tensor in tensors.items()})
    return entry | {"shared": shared, "state": trees}


def _describe_state(member: _Member, state: Any, key: str, parts: dict[str, Part]) -> dict[str, Any]:
    placement, tensors = member.placement, dict[str, torch.Tensor]()
    tree = encode(state, key, tensors)
    pieces = placed_part(torch.empty(placement.local_shape, device="meta"), placement).pieces
    leads = not pieces or not any(pieces[0].offsets)
    for name, tensor in tensors.items():
        if member.is_cut and tensor.shape == placement.local_shape:
            parts[name] = placed_part(tensor, placement)
        elif member.is_cut and tensor.numel() > 1:
            raise _needs_whole(name, member)
        elif leads:
            parts[name] = whole_part(tensor)
    return {member.name: tree} if leads else {}


def _needs_whole(key: str, member: _Member) -> CheckpointError:
    return CheckpointError(
        f"The optimizer state {key} does not have one value per element of {member.name}, and this strategy cuts that "
        "parameter for an elementwise optimizer. Keep that value outside optimizer.state, and save it in extra."
    )


def merge_entries(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """One optimizer's entry, from each rank's share."""
    first = entries[0]
    if any((each["class"], each["groups"]) != (first["class"], first["groups"]) for each in entries):
        raise CheckpointError("The ranks' optimizers differ in class or parameters. Make the same one on every rank.")
    return first | {"state": {name: tree for each in entries for name, tree in each["state"].items()}}


def pack(groups: list[list[str]], shared: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    """In the format of `Optimizer.state_dict`."""
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group)}
    settings = [
        each | {"params": [numbers[name] for name in group]}
        for each, group in zip(shared["param_groups"], groups, strict=True)
    ]
    state = {number: states[name] for name, number in numbers.items() if name in states}
    return shared | {"state": state | shared["state"], "param_groups": settings}


class OptimizerLoad:
    """Checks a saved entry against an optimizer, and can then restore it."""

    def __init__(self, optimizer: Optimizer, weights: Weights, entry: dict[str, Any], reads: Reads) -> None:
        self._optimizer, self._entry, self._reads = optimizer, entry, reads
        self._groups = _members(optimizer, weights)
        self._owned = [each for group in self._groups for each in group if each.is_owned]
        self._check()
        self._shared = decode(entry["shared"], reads.whole)
        self._states(is_rehearsal=True)

    def _check(self) -> None:
        saved, name, where = self._entry, _class_name(self._optimizer), f"The checkpoint {self._reads.reader.folder}"
        way_out = "Make the optimizer as it was made then, or leave it out to load only the weights."
        if saved["class"] != name:
            raise CheckpointError(f"{where} has the state of {saved['class']}, not of {name}. {way_out}")
        if len(saved["groups"]) != len(self._groups):
            raise CheckpointError(
                f"{where} has {len(saved['groups'])} parameter groups, and {name} has {len(self._groups)}. {way_out}"
            )
        for number, (names, group) in enumerate(zip(saved["groups"], self._groups, strict=True)):
            if differs := difference(names, (each.name for each in group)):
                raise CheckpointError(f"{where} {differs} in parameter group {number} of {name}. {way_out}")

    def _states(self, is_rehearsal: bool) -> dict[str, Any]:
        trees = self._entry["state"]
        return {
            each.name: decode(trees[each.name], partial(self._allocate, each, is_rehearsal))
            for each in self._owned
            if each.name in trees
        }

    def _allocate(self, member: _Member, is_rehearsal: bool, key: str) -> torch.Tensor:
        (shape, dtype), placement = self._reads.reader.describe(key), None
        if shape == member.placement.shape:
            shape, placement = member.placement.local_shape, member.placement
        elif member.is_cut and math.prod(shape) > 1:
            raise _needs_whole(key, member)
        if not shape or (placement is None and dtype is torch.uint8):  # Counters, and the bytes of numpy arrays.
            local = torch.empty(shape, dtype=dtype, device="cpu")
        elif member.store and math.prod(shape) and not is_rehearsal:
            local = member.store.allocate(math.prod(shape), dtype).view(shape)
        else:
            local = torch.empty(shape, dtype=dtype, device="meta" if is_rehearsal else member.parameter.device)
        return self._reads.into(key, local, placement)

    def restore(self) -> None:
        optimizer = self._optimizer
        for member in self._owned:  # First, so that the old and the new state are never held together.
            optimizer.state.pop(member.parameter, None)
        unowned = {key: value for key, value in optimizer.state.items() if isinstance(key, torch.Tensor)}
        for state in unowned.values():
            empty_tensors(state)
        states = self._states(is_rehearsal=False)
        self._reads.run()
        packed = pack([[each.name for each in group] for group in self._groups], self._shared, states)
        for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True):
            saved.pop("param_names", None)  # They follow this optimizer's order.
            saved.update({name: value for name, value in group.items() if name not in (*saved, STAMP)})
        optimizer.load_state_dict(packed)
        optimizer.state.update(unowned)
        for member in self._owned:
            _undo_casts(optimizer.state.get(member.parameter, {}), states.get(member.name, {}))
        for member in (each for group in self._groups for each in group if each.name in self._entry["state"]):
            optimizer.state.setdefault(member.parameter, {})  # So that every rank can delete it.


def _undo_casts(loaded: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which rounds the fp32 state of a bf16 weight."""
    for name, value in saved.items():
        current = loaded.get(name)
        if isinstance(value, torch.Tensor) and isinstance(current, torch.Tensor):
            if name != "step" and current.dtype != value.dtype:
                loaded[name] = value.to(current.device)
        elif isinstance(value, str):
            loaded[name] = value
