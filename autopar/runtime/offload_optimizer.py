"""Run the user's optimizer over one chunk at a time, with its weights, gradients and state paged in around each."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.runtime.offload_store import Store
from autopar.runtime.optimizer_probe import is_stock
from autopar.runtime.optimizer_turns import Turns
from autopar.runtime.sharded_tensor import ShardedTensor
from autopar.torch_private import edit_count


class _Paged:
    """One tensor that the optimizer updates, from the start of its fetches to its eviction."""

    def __init__(self, optimizer: Optimizer, piece: torch.Tensor, store: Store) -> None:
        self._optimizer, self._piece, self._store = optimizer, piece, store
        self._weight, self._given = piece.data, piece.grad
        self._gradient = self._given.shard.settled() if isinstance(self._given, ShardedTensor) else self._given
        self._homes = {key: value for key, value in optimizer.state.get(piece, {}).items() if _is_paged(value)}
        self._fetch_weight = store.fetch(self._weight, to_edit=True)
        self._fetch_gradient = None if self._gradient is None else store.fetch(self._gradient)
        self._fetch_state = {key: store.fetch(home, to_edit=True) for key, home in self._homes.items()}

    def enter(self) -> None:
        piece = self._piece
        piece.grad = None
        piece.data = self._fetch_weight()
        piece.grad = self._shown = self._fetch_gradient() if self._fetch_gradient else None
        self._version = edit_count(self._shown)
        self._fetched = {key: fetch() for key, fetch in self._fetch_state.items()}
        state = self._optimizer.state.get(piece, {})
        state.update(self._fetched)
        if isinstance(step := state.get("step"), torch.Tensor) and _counts_on_device(self._optimizer, piece):
            state["step"] = step.to(piece.device)  # `load_state_dict` puts it where the parameter's home is.

    def leave(self) -> None:
        piece, store = self._piece, self._store
        updated, is_cleared = piece.data, piece.grad is None
        piece.grad = None
        piece.data = self._weight
        piece.grad = None if is_cleared else self._given
        store.write(self._weight, updated)
        if self._gradient is not None and self._shown is not None:
            if edit_count(self._shown) != self._version:
                store.write(self._gradient, self._shown)
            store.release(self._gradient)
        state = self._optimizer.state.get(piece, {})
        for key, value in state.items():
            home = self._homes.get(key)
            if home is not None and value is self._fetched[key] and value.shape == home.shape and store.holds(home):
                store.write(home, value)
                state[key] = home
            elif _is_paged(value):
                state[key] = store.put(value)


def _is_paged(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and value.numel() > 0 and value.ndim > 0


def _counts_on_device(optimizer: Optimizer, piece: torch.Tensor) -> bool:
    groups = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
    return any(each is piece for group in groups for each in group["params"])


class PagedStep:
    """One optimizer step. Its last turn is the call of `step` that the user made, so the result is that call's."""

    def __init__(self, optimizer: Optimizer, chunks: Sequence[tuple[Store, list[torch.Tensor]]]) -> None:
        self._optimizer, self._chunks = optimizer, chunks
        self._turns = self._each_turn()

    def _each_turn(self) -> Generator[bool, None, None]:
        """Pauses while a turn is set up, and says whether it is the last."""
        optimizer, chunks = self._optimizer, self._chunks
        resident = {id(each) for group in optimizer.param_groups for each in group["params"]}
        resident -= {id(each) for _, pieces in chunks for each in pieces}

        def fetch(position: int) -> list[_Paged]:
            return [
                _Paged(optimizer, each, store) for store, pieces in chunks[position : position + 1] for each in pieces
            ]

        turns = Turns(optimizer, not is_stock(optimizer))
        entered: list[_Paged] = []
        try:
            coming = fetch(0)
            if resident or not chunks:
                turns.begin(resident)
                yield not chunks
            for position, (_, pieces) in enumerate(chunks):
                turns.begin(set(map(id, pieces)))
                while coming:
                    coming[-1].enter()
                    entered.append(coming.pop())
                coming = fetch(position + 1)
                yield position + 1 == len(chunks)
                _leave(entered)
        finally:
            turns.finish()
            _leave(entered)
            for store in {store for store, _ in chunks}:
                store.flush()

    def run_all_but_last(self, step: Callable[[], Any]) -> None:
        try:
            while not next(self._turns):
                step()
        except BaseException:
            self.finish()
            raise

    def finish(self) -> None:
        """End the turn in progress, and put the optimizer back as the user knows it."""
        self._turns.close()


def _leave(entered: list[_Paged]) -> None:
    """Every tensor gets its home back, even if there is no room for another one's state."""
    failure = None
    while entered:
        try:
            entered.pop().leave()
        except AutoparError as error:
            failure = error
    if failure:
        raise failure
