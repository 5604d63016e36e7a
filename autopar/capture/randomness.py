"""Notice Python-side randomness, which a trace would freeze at one draw."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from autopar.capture.user_code import is_model_code


class Generators:
    """The global generators of `random` and numpy, and those that the model holds."""

    def __init__(self, held: list[Any]) -> None:
        self._accessors: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = []
        for each in (random, np.random, *held):
            if isinstance(each, np.random.Generator):
                bits = each.bit_generator
                self._accessors.append((bits.__getstate__, bits.__setstate__))
            elif hasattr(each, "get_state"):
                self._accessors.append((each.get_state, each.set_state))
            elif not isinstance(each, random.SystemRandom):
                self._accessors.append((each.getstate, each.setstate))
        self._states = self._read()
        self._pickled = pickle.dumps(self._states)

    def _read(self) -> list[Any]:
        return [get() for get, _ in self._accessors]

    def rewind(self) -> bool:
        """Undo any draws, and say whether there were some."""
        if pickle.dumps(self._read()) == self._pickled:
            return False
        for (_, restore), state in zip(self._accessors, self._states, strict=True):
            restore(state)
        return True

    @contextmanager
    def locate_draws(self) -> Iterator[list[str]]:
        """Collect the lines of model code that draw. Slow, so it is only used once a draw is known to happen."""
        found: list[str] = []
        previous = ""

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal previous
            if found or not is_model_code(frame.f_code.co_filename) or "sympy" in frame.f_code.co_filename:
                return None
            if self.rewind():
                found.append(previous)
            previous = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            return on_event

        outer = sys.gettrace()
        sys.settrace(on_event)
        try:
            yield found
        finally:
            sys.settrace(outer)
