"""Where an optimizer's state lies: divided like the gradient, or whole on one owner."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.ir.whole_owners import Owner, assign_owners, needs_owner, state_load
from autopar.runtime.comm.world import World
from autopar.runtime.optimizer.probe import Traits, is_elementwise, knows_by_identity, traits_of
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.sharded_tensor import ShardedTensor, local_part
from autopar.runtime.state.weights import Weights
from autopar.torch_private import pytree


class Layout:
    """One optimizer's. A parameter keeps its place once it has one, so its state never has to move."""

    def __init__(self) -> None:
        self.traits = Traits()
        self._placements: dict[int, tuple[torch.Tensor, Placement]] = {}
        """By the parameter's id, since hashing a tensor is a call of Python."""
        self._loads: dict[tuple[World, bool], Counter[Owner]] = {}
        """Per model, for trainable and for frozen parameters, what each owner carries."""

    def get(self, parameter: torch.Tensor) -> Placement | None:
        """None for a parameter from outside the compiled models."""
        return found[1] if (found := self._placements.get(id(parameter))) else None

    def extend(self, optimizer: Optimizer, members: Sequence[tuple[Weights, int]]) -> None:
        """Place the parameters that are new. Refuses an optimizer that would not be exact on them."""
        new = [(weights, index) for weights, index in members if id(weights.parameters[index]) not in self._placements]
        if not new:
            return
        axes = {axis for weights, index in members for axis in weights.ownership[index].axes}
        if axes:
            named = {*axes, *("ep" for weights, _ in members if weights.program.experts)}
            way_out = " and ".join(["Use zero=0", *(f"{axis}=1" for axis in ("tp", "pp", "ep") if axis in named)]) + "."
            self.traits = traits_of(optimizer, way_out)
            if not self.traits.reads_groups and any(isinstance(w.parameters[i], ShardedTensor) for w, i in members):
                raise AutoparError(
                    f"{type(optimizer).__name__} updates the tensors that it was made with, but a rank's own part is "
                    f"shown in param_groups. Take the parameters from there in step(). {way_out}"
                )
            replaced = [w.parameters[i] for w, i in members if isinstance(w.parameters[i], ShardedTensor)]
            if knows_by_identity(optimizer, replaced):
                raise AutoparError(
                    f"{type(optimizer).__name__} tells parameters apart by identity, but its step is shown other "
                    f"tensors in their place. Mark them with parameter groups or in optimizer.state. {way_out}"
                )
        gets_wholes = bool(axes) and not is_elementwise(optimizer)
        for weights in dict.fromkeys(weights for weights, _ in new):
            indices = [index for each, index in new if each is weights]
            owners = self._owners(weights, indices) if gets_wholes else {}
            for index in indices:
                parameter, placement = weights.parameters[index], weights.ownership[index]
                placement = placement.whole_on(owners[index]) if index in owners else placement
                self._placements[id(parameter)] = (parameter, placement)

    def _owners(self, weights: Weights, indices: list[int]) -> dict[int, Owner]:
        """Each pipeline stage balances its own parameters. Frozen ones count apart: they may never get state."""
        partition, mesh = weights.partition, weights.world.mesh
        indices = [index for index in indices if needs_owner(partition.places[index][0], mesh)]
        elsewhere = [index for index in indices if not weights.ownership[index].is_here]
        owners = assign_owners(dict.fromkeys(elsewhere, 0), partition, mesh, {})
        for trainable in (True, False):
            loads = {
                index: state_load(parameter.shape, self.traits.factored) * parameter.dtype.itemsize
                for index in indices
                if index not in owners and (parameter := weights.parameters[index]).requires_grad == trainable
            }
            taken = self._loads.setdefault((weights.world, trainable), Counter())
            for index, owner in assign_owners(loads, partition, mesh, taken).items():
                owners[index] = owner
                taken[owner] += loads[index]
        return owners


def outside_placement(world: World, name: str, shape: Sequence[int]) -> Placement:
    """Only a pipeline's last stage runs the loss, and so trains what lies outside the model."""
    last = world.mesh.size("pp") - 1
    return Placement(world, name, tuple(shape), None, holders=(last, *range(last)))


def holds_state(placement: Placement) -> bool:
    return placement.is_here and (math.prod(placement.local_shape) > 0 or not math.prod(placement.shape))


def _is_local(state: dict[Any, Any], placement: Placement) -> bool:
    """A quick test for the usual case, where an earlier step has made the state."""
    shapes = ((), placement.local_shape) if placement.shape else (placement.local_shape,)
    return all(type(each) is torch.Tensor and each.shape in shapes for each in state.values())


def localise(state: dict[Any, Any], placement: Placement) -> None:
    """Keep this rank's part of state that a constructor made, as Adagrad's does, or that was loaded whole."""
    if _is_local(state, placement):
        return

    def is_whole(value: Any) -> bool:
        is_plain = isinstance(value, torch.Tensor) and value.shape == placement.shape != placement.local_shape
        return is_plain or isinstance(value, ShardedTensor)

    def localised(value: Any) -> Any:
        return local_part(value, placement).detach().clone() if is_whole(value) else value

    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            state[key] = value if key == "step" else localised(value)
        elif any(map(is_whole, pytree.tree_leaves(value))):
            state[key] = pytree.tree_map(localised, value)
    if not holds_state(placement):
        empty_tensors(state)


def empty_tensors(state: dict[Any, Any]) -> None:
    """On a rank that does not update the parameter. Counters and marks stay, since a step may read them."""

    def is_large(value: Any) -> bool:
        return isinstance(value, ShardedTensor) or (isinstance(value, torch.Tensor) and value.numel() > 1)

    def emptied(value: Any) -> Any:
        return torch.empty(0, dtype=value.dtype, device=value.device) if is_large(value) else value

    for key, value in state.items():
        if any(map(is_large, pytree.tree_leaves(value))):
            state[key] = pytree.tree_map(emptied, value)
