"""Run the user's own optimizer on the parts that this rank owns.

Torch calls two hooks around every optimizer's `step`. The first swaps plain local tensors in for our parameters and
gradients; the second swaps back and sends the new weights to the ranks that store them. The user's own hooks
run outside that pair, where gradients are global and weights are up to date.
"""

import sys
import traceback
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopar.errors import AutoparError
from autopar.runtime.executable import Session
from autopar.runtime.offload_optimizer import PagedStep
from autopar.runtime.offload_store import Store
from autopar.runtime.optimizer_probe import check_in_turns, check_optimizer, is_stock, moves_without_gradient
from autopar.runtime.placement import Placement
from autopar.runtime.sharded_tensor import ShardedTensor, local_part
from autopar.runtime.weights import RETIRED
from autopar.torch_private import pytree, set_innermost_step_hooks, step_without_hooks

STAMP = "autopar_shard"
"""The key that says whose part a saved optimizer state is. In a parameter group, it survives `load_state_dict`."""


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
    moves_without_gradient: bool = False
    pieces: dict[int, torch.Tensor] = field(default_factory=dict)
    swaps: list[_Swap] = field(default_factory=list)
    checked_in_turns: int = 0
    paged: PagedStep | None = None
    frame: Any = None
    """That of the outermost `step` in progress. A subclass's step may call its parent's, which has hooks too."""

    def stamp(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
            if (code := _ownership_code(group)) is not None:
                saved.setdefault(STAMP, code)


_SESSIONS: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
_TRACKED: weakref.WeakKeyDictionary[Optimizer, weakref.ref[_Tracked]] = weakref.WeakKeyDictionary()
"""The optimizer owns its record, through a hook. After a step that raised, the record refers back to the optimizer."""


def _tracked(optimizer: Optimizer) -> _Tracked | None:
    return reference() if (reference := _TRACKED.get(optimizer)) else None


def watch_optimizers(session: Session) -> None:
    _install()
    for parameter in session.gradients.weights.parameters:
        _SESSIONS[id(parameter)] = session


def is_compiled(parameter: torch.Tensor) -> bool:
    return id(parameter) in _SESSIONS


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_attach)


def _attach(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if any(is_compiled(parameter) or id(parameter) in RETIRED for parameter in parameters):
        set_innermost_step_hooks(optimizer, _before_step, _after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    frame = sys._getframe(1)
    paging = [each.frame for each in map(_tracked, list(_TRACKED)) if each and each.paged]
    if paging and any(each in paging for each, _ in traceback.walk_stack(frame)):
        return None  # An optimizer that wraps this one has paged its parameters in.
    if (tracked := _tracked(optimizer)) and tracked.frame is not None:
        if any(each is tracked.frame for each, _ in traceback.walk_stack(frame)):
            return None
        _swap_back(optimizer, tracked)  # The previous step raised.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) in RETIRED for parameter in parameters):
        raise AutoparError("This optimizer holds parameters that compile has replaced. Make it after autopar.compile.")
    sessions = list({id(each): each for p in parameters if (each := _SESSIONS.get(id(p)))}.values())
    if not sessions:
        return None
    tracked = stamp_state_dicts(optimizer)
    if any(STAMP in group for group in optimizer.param_groups):
        sessions[0].gradients.world.together("checking a loaded optimizer state", lambda: check_stamps(optimizer))
        for group in optimizer.param_groups:
            group.pop(STAMP, None)
    owned = [(each, each.gradients.weights.index_of(p)) for p in parameters if (each := _SESSIONS.get(id(p)))]
    placements = [session.gradients.weights.ownership[index] for session, index in owned]
    sharded = any(each.axes for each in placements)
    if sharded and tracked.checked != len(parameters):
        cut = any(session.gradients.weights.is_cut(index) for session, index in owned)
        also = "".join(f" and {axis}=1" for axis in ("tp", "pp") if any(axis in each.axes for each in placements))
        check_optimizer(optimizer, f"Use zero=0{also}.", f"Use partition='construction'{also}." if cut else "")
        tracked.moves_without_gradient = moves_without_gradient(optimizer, f"Use zero=0{also}.")
        tracked.checked = len(parameters)
    offloaded = any(session.gradients.weights.partition.places[index][0].offload for session, index in owned)
    if offloaded and tracked.checked_in_turns != len(parameters):
        check_in_turns(optimizer)
        tracked.checked_in_turns = len(parameters)
    if tracked.moves_without_gradient and not all(parameter.requires_grad for parameter in parameters):
        raise AutoparError(
            f"{type(optimizer).__name__} changes frozen parameters, which the ranks do not exchange. Leave them out "
            "of the optimizer, or use zero=0."
        )
    if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is not None:
        closure = closure if is_stock(optimizer) else _averaged(closure, sessions[0])
        closure = _evaluated(closure) if sharded or offloaded else closure
        args, kwargs = (args[:1], kwargs | {"closure": closure})
    for session in sessions:
        session.gradients.settle(before_step=True)
    tracked.frame = frame
    _swap_in(optimizer, tracked)
    if not offloaded:
        return args, kwargs
    loss = None if closure is None else closure()

    def keywords() -> dict[str, Any]:
        return kwargs if closure is None else kwargs | {"closure": _evaluated(lambda: loss)}

    skips_idle = is_stock(optimizer) or (sharded and not tracked.moves_without_gradient)
    paged = tracked.paged = PagedStep(optimizer, _chunks(tracked.swaps, skips_idle))
    try:
        sessions[0].gradients.world.together(
            "in an optimizer step under offload",
            lambda: paged.run_all_but_last(lambda: step_without_hooks(optimizer, frame, args, keywords())),
        )
    except BaseException:
        _swap_back(optimizer, tracked)
        raise
    return args, keywords()


def _chunks(swaps: list[_Swap], skips_idle: bool) -> list[tuple[Store, list[torch.Tensor]]]:
    """The offloaded tensors that this rank may update, chunk by chunk."""
    chunks: dict[tuple[int, int], tuple[Store, list[torch.Tensor]]] = {}
    for swap in swaps:
        weights = swap.session.gradients.weights
        number = weights.partition.segment_numbers[swap.index]
        store = weights.store_of(weights.partition.segments[number].bucket)
        if store and swap.piece.numel() and (swap.piece.grad is not None or not skips_idle):
            chunks.setdefault((weights.world.salt, number), (store, []))[1].append(swap.piece)
    return [chunks[key] for key in sorted(chunks)]


def _ownership_code(group: dict[str, Any]) -> int | None:
    """Stands for the elements of a group that this rank updates. None if nothing is sharded."""
    homes = [(each.gradients.weights, p) for p in group["params"] if (each := _SESSIONS.get(id(p)))]
    placements = [weights.ownership[weights.index_of(parameter)] for weights, parameter in homes]
    parts = [(each.is_here and each.owned, each.split and each.world.index("tp")) for each in placements]
    return zlib.crc32(repr(parts).encode()) if any(each.axes for each in placements) else None


def stamp_state_dicts(optimizer: Optimizer) -> _Tracked:
    """From now on the optimizer holds this rank's part only, and its `state_dict()` says so."""
    if (tracked := _tracked(optimizer)) is None:
        tracked = _Tracked()
        _TRACKED[optimizer] = weakref.ref(tracked)
        optimizer.register_state_dict_post_hook(tracked.stamp)
    return tracked


def check_stamps(optimizer: Optimizer) -> None:
    if any(group[STAMP] != _ownership_code(group) for group in optimizer.param_groups if STAMP in group):
        raise AutoparError(
            "The optimizer state that was loaded is the part of another rank, strategy or number of ranks. Each "
            "rank's optimizer.state_dict() holds its own part only: save one per rank, and load it on that rank. "
            "autopar.save and autopar.full_optimizer_state_dict give state that loads anywhere."
        )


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
    """State made outside a step, as Adagrad's is, or loaded from a single process has the parameter's whole shape."""

    def is_whole(value: Any) -> bool:
        is_plain = isinstance(value, torch.Tensor) and value.shape == ownership.shape != ownership.local_shape
        return is_plain or isinstance(value, ShardedTensor)

    def localised(value: Any) -> Any:
        return local_part(value, ownership).clone() if is_whole(value) else value

    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            state[key] = value if key == "step" else localised(value)
        elif any(map(is_whole, pytree.tree_leaves(value))):
            state[key] = pytree.tree_map(localised, value)


def _swap_back(optimizer: Optimizer, tracked: _Tracked) -> list[_Swap]:
    paged, tracked.paged = tracked.paged, None
    if paged:
        paged.finish()
        for session in {id(swap.session): swap.session for swap in tracked.swaps}.values():
            session.gradients.watch_autograd()
    swaps, tracked.swaps, tracked.frame = tracked.swaps, [], None
    for swap in swaps:
        weights = swap.session.gradients.weights
        parameter = swap.tensors[swap.position] = weights.parameters[swap.index]
        if not weights.ownership[swap.index].axes:
            if isinstance(swap.gradient, ShardedTensor):
                swap.gradient.shard.touch()
            continue
        if swap.piece is not parameter:
            if swap.piece.data_ptr() != (owned := weights.owned(swap.index)).data_ptr():
                owned.copy_(swap.piece.detach())  # The optimizer assigned to `.data`.
            swap.piece.grad = None
            if swap.piece in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(swap.piece)
        parameter.grad = swap.gradient
        if isinstance(swap.gradient, ShardedTensor):
            swap.gradient.shard.touch()
    return swaps


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    tracked = _tracked(optimizer)
    if tracked is None or tracked.frame is not sys._getframe(1):
        return
    try:
        if tracked.paged:
            tracked.swaps[0].session.gradients.world.together("ending an optimizer step", tracked.paged.finish)
    finally:
        swaps = _swap_back(optimizer, tracked)
    moved = [swap for swap in swaps if swap.gradient is not None or tracked.moves_without_gradient]
    for session in {id(swap.session): swap.session for swap in swaps}.values():
        session.finish_step(frozenset(swap.index for swap in moved if swap.session is session))
