"""Run the user's own optimizer on what this rank owns.

Torch calls two hooks around every optimizer's `step`. The first swaps plain local tensors in for our parameters and
gradients; the second swaps back and sends the new weights to the ranks that store them. The user's own hooks
run outside that pair, where gradients are global and weights are up to date.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import starmap
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopar.errors import AutoparError
from autopar.runtime.comm.meeting import meet, wants_whole_state
from autopar.runtime.comm.world import World
from autopar.runtime.execute.session import Session
from autopar.runtime.offload.store import Store
from autopar.runtime.optimizer.layout import Layout, localise
from autopar.runtime.optimizer.probe import check_closure, check_in_turns, held_by, is_stock, stand_in
from autopar.runtime.optimizer.rounds import Member, Round, in_rounds
from autopar.runtime.optimizer.state_dict import ACTIVITY, STAMP, WAY_OUT, adopt_per_rank_state, gather_state_dict
from autopar.runtime.optimizer.step import StepInTurns
from autopar.runtime.optimizer.twins import is_twin, twin_of
from autopar.runtime.state.placement import Placement
from autopar.runtime.state.sharded_tensor import ShardedTensor, local_part
from autopar.runtime.state.weights import RETIRED, Weights
from autopar.torch_private import set_innermost_step_hooks, step_without_hooks


@dataclass(slots=True)
class _Swap:
    session: Session
    index: int
    parameter: torch.Tensor
    placement: Placement
    """That of its optimizer state."""
    tensors: list[torch.Tensor]
    position: int
    piece: torch.Tensor
    gradient: torch.Tensor | None

    @property
    def weights(self) -> Weights:
        return self.session.gradients.weights


@dataclass
class _Tracked:
    """What is remembered about one optimizer."""

    layout: Layout = field(default_factory=Layout)
    pieces: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    swaps: list[_Swap] = field(default_factory=list)
    checked_in_turns: int = 0
    """How many parameters it had when it was last tried for offload."""
    checked_closure: bool = False
    in_turns: StepInTurns | None = None
    entered: list[Round] = field(default_factory=list)
    """For an optimizer that cannot take turns: the rounds around the user's own call."""

    def _worlds_to_gather(self, optimizer: Optimizer) -> list[World]:
        placements = filter(None, map(self.layout.get, _parameters(optimizer)))
        worlds = dict.fromkeys(placement.world for placement in placements if placement.axes)
        return [] if is_twin(optimizer) else list(filter(wants_whole_state, worlds))

    def before_state_dict(self, optimizer: Optimizer) -> None:
        if self.swaps and not is_twin(optimizer):
            _swap_back(optimizer, self)  # The previous step raised.
        if worlds := self._worlds_to_gather(optimizer):
            for world in worlds:
                meet(world, ACTIVITY, WAY_OUT)
            settle_state(optimizer)

    def after_state_dict(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if worlds := self._worlds_to_gather(optimizer):
            gather_state_dict(optimizer, self.layout, worlds, state_dict)


_SESSIONS: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
_TRACKED: weakref.WeakKeyDictionary[Optimizer, weakref.ref[_Tracked]] = weakref.WeakKeyDictionary()
"""The optimizer owns its record, through a hook. After a step that raised, the record refers back to the optimizer."""


def _tracked(optimizer: Optimizer) -> _Tracked | None:
    return reference() if (reference := _TRACKED.get(optimizer)) else None


def _track(optimizer: Optimizer) -> _Tracked:
    if (tracked := _tracked(optimizer)) is None:
        tracked = _Tracked()
        _TRACKED[optimizer] = weakref.ref(tracked)
        optimizer.register_state_dict_pre_hook(tracked.before_state_dict)
        optimizer.register_state_dict_post_hook(tracked.after_state_dict, prepend=True)
    return tracked


def watch_optimizers(session: Session) -> None:
    _install()
    for parameter in session.gradients.weights.parameters:
        _SESSIONS[id(parameter)] = session


def is_compiled(parameter: torch.Tensor) -> bool:
    return id(parameter) in _SESSIONS


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _homes(optimizer: Optimizer) -> list[tuple[Weights, int]]:
    """The optimizer's compiled parameters, each as the weights of its model and its index there."""
    sessions = ((parameter, _SESSIONS.get(id(parameter))) for parameter in _parameters(optimizer))
    return [(weights := each.gradients.weights, weights.index_of(parameter)) for parameter, each in sessions if each]


def layout_of(optimizer: Optimizer) -> Layout:
    """Where the optimizer's state belongs. This talks to no other rank and moves nothing."""
    layout, parameters = _track(optimizer).layout, _parameters(optimizer)
    if not all(map(layout.get, parameters)):
        layout.extend(optimizer, _homes(optimizer))
    if any(placement.axes for placement in filter(None, map(layout.get, parameters))):
        vars(optimizer)["__reduce_ex__"] = _refuse_pickling
    return layout


def _refuse_pickling(protocol: int) -> NoReturn:
    raise AutoparError(
        "This optimizer has one rank's part of the state, so it cannot be pickled or copied. Call its state_dict() on "
        f"all ranks and save that. {WAY_OUT}"
    )


def settle_state(optimizer: Optimizer) -> None:
    """Put state that the constructor made, or that was loaded, where it belongs. All ranks call it."""
    layout = layout_of(optimizer)
    if any(STAMP in group for group in optimizer.param_groups) and (homes := _homes(optimizer)):
        adopt_per_rank_state(optimizer, layout, {weights.parameters[index]: weights for weights, index in homes})
    for parameter, state in optimizer.state.items():
        if state and (placement := layout.get(parameter)) and placement.axes:
            localise(state, placement)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_attach)


def _attach(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if any(is_compiled(parameter) or id(parameter) in RETIRED for parameter in _parameters(optimizer)):
        set_innermost_step_hooks(optimizer, _before_step, _after_step)


def _is_within_a_step(optimizer: Optimizer) -> bool:
    """Whether a subclass, or an optimizer that wraps this one, has swapped its parameters in already."""
    if is_twin(optimizer):
        return True
    for other in list(_TRACKED):
        if (tracked := _tracked(other)) and tracked.swaps:
            own = {id(parameter) for parameter in _parameters(optimizer) if is_compiled(parameter)}
            swapped = {id(tensor) for swap in tracked.swaps for tensor in (swap.piece, swap.parameter)}
            if other is not optimizer and any(each is optimizer for each in held_by(other)):
                if own <= swapped:
                    return True
            elif other is optimizer or not own.isdisjoint(swapped):
                _swap_back(other, tracked)  # Its previous step raised.
    return False


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if _is_within_a_step(optimizer):
        return None
    tracked, parameters = _track(optimizer), _parameters(optimizer)
    if RETIRED and not set(RETIRED).isdisjoint(map(id, parameters)):
        raise AutoparError(
            "This optimizer holds parameters that compile has replaced. Make it after autopar.compile, or with an "
            "Accelerator pass it to prepare."
        )
    sessions = list({id(each): each for p in parameters if (each := _SESSIONS.get(id(p)))}.values())
    if not sessions:
        return None
    settle_state(optimizer)
    placements = list(filter(None, map(tracked.layout.get, parameters)))
    sharded, has_owners = any(each.axes for each in placements), any(each.owner for each in placements)
    offloaded = any(each.gradients.weights.stores for each in sessions) and any(starmap(_store, _homes(optimizer)))
    _check(optimizer, tracked, offloaded, has_owners)
    if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is not None:
        closure = closure if is_stock(optimizer) else _averaged(closure, sessions[0])
        if sharded or offloaded:
            if not tracked.checked_closure:
                check_closure(optimizer)
                tracked.checked_closure = True
            closure = _evaluated(closure)
        args, kwargs = (args[:1], kwargs | {"closure": closure})
    for session in sessions:
        session.clear_failed_backward()
        session.gradients.settle(before_step=True)
    args, tracked.swaps = (twin_of(optimizer), *args[1:]), []
    weakref.finalize(args[0], _after_raising, optimizer, tracked, tracked.swaps).atexit = False
    try:
        _swap_in(optimizer, tracked)
        if not tracked.layout.traits.takes_turns and not offloaded:
            tracked.entered = _rounds(optimizer, tracked, sessions)
            for turn in tracked.entered:
                turn.enter()
        elif offloaded or has_owners:
            kwargs = _take_turns(optimizer, tracked, sessions, sharded, args, kwargs)
    except BaseException:
        _swap_back(optimizer, tracked)
        raise
    return args, kwargs


def _after_raising(optimizer: Optimizer, tracked: _Tracked, swaps: list[_Swap]) -> None:
    """Torch runs no hook when a step raises, but the step's twin goes once the error has been handled."""
    if tracked.swaps is swaps:
        _swap_back(optimizer, tracked)


def _store(weights: Weights, index: int) -> Store | None:
    return weights.store_of(weights.partition.places[index][0].bucket)


def _check(optimizer: Optimizer, tracked: _Tracked, offloaded: bool, has_owners: bool) -> None:
    name, parameters, traits = type(optimizer).__name__, _parameters(optimizer), tracked.layout.traits
    if offloaded and tracked.checked_in_turns != len(parameters):
        check_in_turns(optimizer)
        tracked.checked_in_turns = len(parameters)
    if offloaded and has_owners and not traits.takes_turns:
        raise AutoparError(
            f"{name} fails on a step without parameters, which offload makes on some ranks. Use offload=None, at least "
            "for its parameters."
        )
    if traits.moves_without_gradient and not all(parameter.requires_grad for parameter in parameters):
        raise AutoparError(
            f"{name} changes frozen parameters, which the ranks do not exchange. Leave them out of the optimizer, or "
            "use zero=0."
        )


def _take_turns(
    optimizer: Optimizer, tracked: _Tracked, sessions: list[Session], sharded: bool, args: Any, kwargs: Any
) -> dict[str, Any]:
    """Make all calls of `step` but the last, and return the keywords for that one."""
    closure = kwargs.get("closure")
    loss = None if closure is None else closure()

    def keywords() -> dict[str, Any]:
        return kwargs if closure is None else kwargs | {"closure": _evaluated(lambda: loss)}

    skips_idle = is_stock(optimizer) or (sharded and not tracked.layout.traits.moves_without_gradient)
    chunks = _chunks([swap for swap in tracked.swaps if not swap.placement.owner], skips_idle)
    elsewhere = {id(swap.piece) for swap in tracked.swaps if swap.placement.owner}
    elsewhere |= {id(piece) for _, pieces in chunks for piece in pieces}
    resident = [tensor for tensor in _parameters(optimizer) if id(tensor) not in elsewhere]
    in_turns = tracked.in_turns = StepInTurns(optimizer, _rounds(optimizer, tracked, sessions), resident, chunks)
    sessions[0].gradients.world.together(
        "in the turns of an optimizer step",
        lambda: in_turns.run_all_but_last(lambda: step_without_hooks(optimizer, args, keywords())),
    )
    return keywords()


def _rounds(optimizer: Optimizer, tracked: _Tracked, sessions: list[Session]) -> list[Round]:
    traits, rounds = tracked.layout.traits, []
    for session in sessions:
        weights, members = session.gradients.weights, []
        for swap in tracked.swaps:
            moves = swap.gradient is not None or traits.moves_without_gradient
            if swap.session is session and swap.placement.owner and moves and weights.ownership[swap.index].is_here:
                gradient = None if swap.gradient is None else local_part(swap.gradient, weights.ownership[swap.index])
                members.append(Member(swap.index, swap.placement, swap.piece, gradient))
        if members:
            weights.flush()
            teams = in_rounds(weights, members) if traits.takes_turns else [members]
            rounds += [Round(optimizer, weights, team) for team in teams]
    return rounds


def _chunks(swaps: list[_Swap], skips_idle: bool) -> list[tuple[Store, list[torch.Tensor]]]:
    """The offloaded tensors that this rank may update, chunk by chunk."""
    chunks: dict[tuple[int, int], tuple[Store, list[torch.Tensor]]] = {}
    for swap in swaps:
        store = _store(swap.weights, swap.index)
        if store and swap.piece.numel() and (swap.piece.grad is not None or not skips_idle):
            key = (swap.weights.world.salt, swap.weights.partition.segment_numbers[swap.index])
            chunks.setdefault(key, (store, []))[1].append(swap.piece)
    return [chunks[key] for key in sorted(chunks)]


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
            weights, placement = session.gradients.weights, tracked.layout.get(parameter)
            assert placement
            index, gradient, piece = weights.index_of(parameter), parameter.grad, parameter
            if placement.owner:
                # Its round gives it the whole weight and gradient, on the owner.
                if isinstance(parameter, ShardedTensor):
                    piece = _piece(tracked, parameter, parameter.new_empty(0))
                piece.grad = None
            elif placement.axes:
                if isinstance(parameter, ShardedTensor) or weights.is_cut(index):
                    piece = _piece(tracked, parameter, weights.owned(index))
                local = None if gradient is None else local_part(gradient, placement)
                piece.grad = local if local is not None and local.numel() else None
            if piece is not parameter:
                group["params"][position] = piece
                if parameter in optimizer.state:
                    optimizer.state[piece] = optimizer.state.pop(parameter)
            tracked.swaps.append(
                _Swap(session, index, parameter, placement, group["params"], position, piece, gradient)
            )


def _piece(tracked: _Tracked, parameter: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if parameter not in tracked.pieces:
        tracked.pieces[parameter] = stand_in(parameter, data)
    piece = tracked.pieces[parameter].requires_grad_(parameter.requires_grad)
    piece.data = data
    return piece


def _swap_back(optimizer: Optimizer, tracked: _Tracked) -> list[_Swap]:
    in_turns, entered, swaps = tracked.in_turns, tracked.entered, tracked.swaps
    tracked.in_turns, tracked.entered, tracked.swaps = None, [], []
    try:
        for each in entered:
            each.abandon()
        if in_turns:
            in_turns.finish()
    finally:
        for swap in swaps:
            _restore(optimizer, swap)
    if in_turns:
        for session in _sessions(swaps):
            session.gradients.watch_autograd()
    return swaps


def _sessions(swaps: list[_Swap]) -> list[Session]:
    return list({id(swap.session): swap.session for swap in swaps}.values())


def _restore(optimizer: Optimizer, swap: _Swap) -> None:
    parameter = swap.tensors[swap.position] = swap.parameter
    if swap.piece is not parameter:
        if not swap.placement.owner and swap.piece.data_ptr() != (owned := swap.weights.owned(swap.index)).data_ptr():
            owned.copy_(swap.piece.detach())  # The optimizer assigned to `.data`.
        swap.piece.grad = None
        if swap.piece in optimizer.state:
            optimizer.state[parameter] = optimizer.state.pop(swap.piece)
    if swap.placement.axes:
        parameter.grad = swap.gradient
    if isinstance(swap.gradient, ShardedTensor):
        swap.gradient.shard.touch()


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    tracked = _tracked(optimizer)
    if tracked is None or not tracked.swaps:
        return
    try:
        for each in tracked.entered:
            each.leave()
        if tracked.in_turns and any(swap.weights.stores for swap in tracked.swaps):
            tracked.swaps[0].weights.world.together("ending an optimizer step", lambda: _finish_paging(tracked))
    finally:
        swaps = _swap_back(optimizer, tracked)
    traits = tracked.layout.traits
    moved = [swap for swap in swaps if swap.gradient is not None or traits.moves_without_gradient]
    for swap in moved:
        if swap.placement.axes:
            parameter = swap.parameter
            optimizer.state.setdefault(parameter, {})  # So that every rank can delete it.
            if traits.clears_gradients:
                parameter.grad = None
    for session in _sessions(swaps):
        session.finish_step(frozenset(swap.index for swap in moved if swap.session is session))


def _finish_paging(tracked: _Tracked) -> None:
    assert tracked.in_turns
    tracked.in_turns.finish()
    for session in _sessions(tracked.swaps):
        for store in session.gradients.weights.stores.values():
            store.flush()
