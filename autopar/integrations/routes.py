"""A library's code calls the original modules. For the length of a step, those calls lead somewhere else."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from autopar.torch_private import REDIRECTION

_ABSENT = object()


@dataclass
class Route:
    module: nn.Module
    target: Any
    """While the route is in place, this holds what it has displaced."""
    attribute: str = REDIRECTION

    def swap(self) -> None:
        state = vars(self.module)
        displaced = state.pop(self.attribute, _ABSENT)
        if self.target is not _ABSENT:
            state[self.attribute] = self.target
        self.target = displaced


class Routes:
    def __init__(self) -> None:
        self._in_place: list[Route] = []

    @contextmanager
    def added(self, routes: Iterable[Route]) -> Iterator[None]:
        earlier, new = self._in_place, list(routes)
        self._in_place = earlier + new
        _swap(new)
        try:
            yield
        finally:
            _swap(reversed(new))
            self._in_place = earlier

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """The modules as they were, which is how a trace and its guards must find them."""
        routes, self._in_place = self._in_place, []
        _swap(reversed(routes))
        try:
            yield
        finally:
            _swap(routes)
            self._in_place = routes


def _swap(routes: Iterable[Route]) -> None:
    for route in routes:
        route.swap()
