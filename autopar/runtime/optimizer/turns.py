"""Make one optimizer step out of several calls of `step`, each on some of the parameters."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

_PER_PARAMETER = ("params", "param_names")


class Turns:
    """Counters that an optimizer keeps outside its parameters' state are rewound for each turn, to advance once."""

    def __init__(self, optimizer: Optimizer, has_counters: bool = True) -> None:
        self._optimizer, self._has_counters = optimizer, has_counters
        self._lists = [{key: each[key] for key in _PER_PARAMETER if key in each} for each in optimizer.param_groups]
        self._before = {(id(holder), key): _copy(value) for holder, key, value in self._counters()}
        self._advanced: dict[tuple[int, Any], tuple[dict[Any, Any], Any]] = {}

    def _counters(self) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
        optimizer = self._optimizer
        shared = (value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor))
        holders = (vars(optimizer), optimizer.state, *optimizer.param_groups, *shared) if self._has_counters else ()
        for holder in [each for each in holders if isinstance(each, dict)]:
            for key, value in list(holder.items()):
                if isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() == 1):
                    yield holder, key, value

    def begin(self, members: Collection[int]) -> None:
        """Show the optimizer only the parameters with these ids, and its counters as they were before the step."""
        self._rewind()
        for group, lists in zip(self._optimizer.param_groups, self._lists, strict=True):
            shown = [position for position, each in enumerate(lists["params"]) if id(each) in members]
            group.update({key: [entries[position] for position in shown] for key, entries in lists.items()})

    def _rewind(self) -> None:
        for holder, key, value in self._counters():
            place = (id(holder), key)
            if place not in self._before:
                self._advanced[place] = (holder, holder.pop(key))
            elif value != self._before[place]:
                self._advanced[place] = (holder, value)
                holder[key] = _copy(self._before[place])

    def finish(self) -> None:
        self._rewind()
        for (_, key), (holder, value) in self._advanced.items():
            holder[key] = value
        for group, lists in zip(self._optimizer.param_groups, self._lists, strict=True):
            group.update(lists)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
