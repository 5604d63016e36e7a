"""Run the user's own optimizer on the parts that this rank owns.

Torch calls two hooks around every optimizer's `step`. The first swaps plain local tensors in for our parameters and
gradients; the second swaps back and sends the new weights to the ranks that store them.
"""

import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar.errors import AutoparError
from autopar.runtime.executable import Session
from autopar.runtime.optimizer_probe import check_optimizer, is_stock
from autopar.runtime.placement import Placement
from autopar.runtime.sharded_tensor import ShardedTensor, local_part
from autopar.runtime.weights import RETIRED


@dataclass
class _Swap:
    session: Session
    index: int
    tensors: list[torch.Tensor]
    position: int
    piece: torch.Tensor
    gradient: torch.Tensor | None


@dataclass
class _Tracked:
    """What is remembered about one optimizer."""

    checked: int = 0
    """How many parameters it had when it was last checked."""
    pieces: dict[int, torch.Tensor] = field(default_factory=dict)
    swaps: list[_Swap] = field(default_factory=list)
    frame: Any = None
    """That of the outermost `step` in progress. A subclass's step may call its parent's, which has hooks too."""


_SESSIONS: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
_TRACKED: weakref.WeakKeyDictionary[Optimizer, _Tracked] = weakref.WeakKeyDictionary()


def watch_optimizers(session: Session) -> None:
    _install()
    for parameter in session.gradients.weights.parameters:
        _SESSIONS[id(parameter)] = session


def is_compiled(parameter: torch.Tensor) -> bool:
    return id(parameter) in _SESSIONS


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    frame = sys._getframe(1)
    if (tracked := _TRACKED.get(optimizer)) and tracked.frame is not None:
        if any(each is tracked.frame for each, _ in traceback.walk_stack(frame)):
            return None
        _swap_back(optimizer, tracked)  # The previous step raised.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) in RETIRED for parameter in parameters):
        raise AutoparError("This optimizer holds parameters that sharding has replaced. Make it after autopar.compile.")
    sessions = list({id(each): each for p in parameters if (each := _SESSIONS.get(id(p)))}.values())
    if not sessions:
        return None
    tracked = _TRACKED.setdefault(optimizer, _Tracked())
    owned = [(each, each.gradients.weights.index_of(p)) for p in parameters if (each := _SESSIONS.get(id(p)))]
    placements = [session.gradients.weights.ownership[index] for session, index in owned]
    sharded = any(each.axes for each in placements)
    if sharded and tracked.checked != len(parameters):
        cut = any(session.gradients.weights.is_cut(index) for session, index in owned)
        check_optimizer(optimizer, "Use zero=0.", "Use partition='construction'." if cut else "")
        tracked.checked = len(parameters)
    if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is not None:
        closure = closure if is_stock(optimizer) else _averaged(closure, sessions[0])
        closure = _evaluated(closure) if sharded else closure
        args, kwargs = (args[:1], kwargs | {"closure": closure})
    for session in sessions:
        session.gradients.settle(before_step=True)
    tracked.frame = frame
    _swap_in(optimizer, tracked)
    return args, kwargs


def _averaged(closure: Callable[[], Any], session: Session) -> Callable[[], Any]:
    """An optimizer that steers by the loss, as a line search does, must see the same one on every rank."""
    world = session.gradients.world

    def averaged() -> Any:
        loss = closure()
        if loss is None or world.mesh.size("dp") == 1:
            return loss
        total = torch.as_tensor(loss).detach().to(world.device, copy=True)
        world.roll_call("averaging the loss of an optimizer's closure", "dp")
        world.all_reduce(total, "dp")
        return total / world.mesh.size("dp")

    return averaged


def _evaluated(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run the closure now: inside the step each rank has updated only its own part."""
    with torch.enable_grad():
        losses = [closure()]

    def once() -> Any:
        if not losses:
            raise AutoparError("This optimizer calls its closure more than once per step. Use zero=0.")
        return losses.pop()

    return once


def _swap_in(optimizer: Optimizer, tracked: _Tracked) -> None:
    for group in optimizer.param_groups:
        for position, parameter in enumerate(group["params"]):
            if (session := _SESSIONS.get(id(parameter))) is None:
                continue
            weights = session.gradients.weights
            index, gradient, piece = weights.index_of(parameter), parameter.grad, parameter
            ownership = weights.ownership[index]
            if ownership.axes:
                if isinstance(parameter, ShardedTensor) or weights.is_cut(index):
                    owned = weights.owned(index)
                    if id(parameter) not in tracked.pieces:
                        tracked.pieces[id(parameter)] = torch.nn.Parameter(owned, parameter.requires_grad)
                    piece = group["params"][position] = tracked.pieces[id(parameter)]
                    piece.data = owned
                local = None if gradient is None else local_part(gradient, ownership)
                piece.grad = local if local is not None and local.numel() else None
                if state := optimizer.state.pop(parameter, None):
                    optimizer.state[piece] = state
                    _localise(state, ownership)
            tracked.swaps.append(_Swap(session, index, group["params"], position, piece, gradient))


def _localise(state: dict[str, Any], ownership: Placement) -> None:
    """State made outside a step, as Adagrad's is, has the parameter's whole shape."""
    for key, value in state.items():
        is_whole = isinstance(value, torch.Tensor) and value.shape == ownership.shape != ownership.local_shape
        if isinstance(value, ShardedTensor) or (is_whole and key != "step"):
            state[key] = local_part(value, ownership).clone()


def _swap_back(optimizer: Optimizer, tracked: _Tracked) -> list[_Swap]:
    swaps, tracked.swaps, tracked.frame = tracked.swaps, [], None
    for swap in swaps:
        weights = swap.session.gradients.weights
        parameter = swap.tensors[swap.position] = weights.parameters[swap.index]
        if not weights.ownership[swap.index].axes:
            continue
        if swap.piece is not parameter:
            if swap.piece.data_ptr() != (owned := weights.owned(swap.index)).data_ptr():
                owned.copy_(swap.piece.detach())  # The optimizer assigned to `.data`.
            swap.piece.grad = None
            if swap.piece in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(swap.piece)
        parameter.grad = swap.gradient
        if isinstance(swap.gradient, ShardedTensor):
            swap.gradient.shard.norms.clear()
    return swaps


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    tracked = _TRACKED.get(optimizer)
    if tracked is None or tracked.frame is not sys._getframe(1):
        return
    swaps = _swap_back(optimizer, tracked)
    for session in {id(swap.session): swap.session for swap in swaps}.values():
        session.finish_step(
            frozenset(swap.index for swap in swaps if swap.session is session and swap.gradient is not None)
        )
