"""Page an offloaded tensor's weight, gradient and optimizer state in and out around its update."""

from typing import Any

import torch
from torch.optim import Optimizer

from autopar.runtime.offload.store import Store
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.torch_private import edit_count


class PagedState:
    """The optimizer state of one tensor, from the start of its fetches to its eviction."""

    def __init__(self, optimizer: Optimizer, piece: torch.Tensor, store: Store) -> None:
        self._optimizer, self._piece, self._store = optimizer, piece, store
        self._homes = {key: value for key, value in optimizer.state.get(piece, {}).items() if _is_paged(value)}
        self._fetches = {key: store.fetch(home, to_edit=True) for key, home in self._homes.items()}
        self._fetched: dict[Any, torch.Tensor] = {}

    def enter(self) -> None:
        self._fetched = {key: fetch() for key, fetch in self._fetches.items()}
        state = self._optimizer.state.get(self._piece, {})
        state.update(self._fetched)
        if isinstance(step := state.get("step"), torch.Tensor) and counts_on_device(self._optimizer, self._piece):
            state["step"] = step.to(self._piece.device)  # `load_state_dict` puts it where the parameter's home is.

    def leave(self) -> None:
        state: dict[str, Any] = self._optimizer.state.get(self._piece, {})
        store = self._store
        for key, value in state.items():
            home = self._homes.get(key)
            is_same = isinstance(value, torch.Tensor) and value is self._fetched.get(key)
            if home is not None and is_same and value.shape == home.shape and store.holds(home):
                store.write(home, value)
                state[key] = home
            elif _is_paged(value):
                state[key] = store.put(value)


class PagedTensor:
    """One tensor that the optimizer updates, from the start of its fetches to its eviction."""

    def __init__(self, optimizer: Optimizer, piece: torch.Tensor, store: Store) -> None:
        self._piece, self._store = piece, store
        self._weight, self._given = piece.data, piece.grad
        self._gradient = self._given.shard.settled() if isinstance(self._given, ShardedTensor) else self._given
        self._fetch_weight = store.fetch(self._weight, to_edit=True)
        self._fetch_gradient = None if self._gradient is None else store.fetch(self._gradient)
        self._state = PagedState(optimizer, piece, store)

    def enter(self) -> None:
        piece = self._piece
        piece.grad = None
        piece.data = self._fetch_weight()
        piece.grad = self._shown = self._fetch_gradient() if self._fetch_gradient else None
        self._version = edit_count(self._shown)
        self._state.enter()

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
        self._state.leave()


def _is_paged(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and value.numel() > 0 and value.ndim > 0


def counts_on_device(optimizer: Optimizer, piece: torch.Tensor) -> bool:
    groups = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
    return any(each is piece for group in groups for each in group["params"])
