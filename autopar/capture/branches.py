"""Answer the model's tests of tensors' values while it is traced.

A test of what follows from the inputs alone gets the call's real answer, and becomes a guard. A test whose other side
only raises becomes a check inside the graph, whatever it depends on. To learn that, the other side is run first, for a
few ops, and the trace starts again.

A micro-batch is given the answers of its whole batch, so that cutting a batch never changes a branch.
"""

import dis
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, TypeAlias

import sympy
import torch

from autopar.capture.recorder import Recorder
from autopar.capture.user_code import is_model_code
from autopar.capture.value_guards import Choices, ValueGuards, evaluate, run_together
from autopar.torch_private import outside_tracing

_OPS_BEFORE_A_RAISE = 16
"""Enough to put an error's message together."""
Findings: TypeAlias = dict[tuple[Hashable, bool], bool]
"""Per place in the code and answer, whether the model then raises."""


class Explored(BaseException):
    """Ends a run that gave an answer only to see what follows. The model's own `except Exception` lets it pass."""


class Branches:
    def __init__(
        self,
        recorder: Recorder,
        tensors: Sequence[torch.Tensor],
        findings: Findings,
        fixes_integers: bool,
        given: Choices | None,
    ) -> None:
        """With `fixes_integers`, `int(tensor)` is answered too, at the price of a trace for each value."""
        self._recorder, self._tensors, self._findings = recorder, tensors, findings
        self._fixes_integers = fixes_integers
        self._given = given
        self._unused: dict[Hashable, deque[Any]] = defaultdict(deque)
        for place, answer in given or ():
            self._unused[place].append(answer)
        self._chosen: dict[sympy.Basic, tuple[Hashable, Any]] = {}
        """By their conditions, the choices that a micro-batch takes from its batch."""
        self.wanted_integer = False
        self._answers: dict[sympy.Basic, Any] = {}
        self._conditions: list[tuple[int, sympy.Basic]] = []
        self._checked: set[sympy.Basic] = set()
        self._exploring: tuple[Hashable, bool] | None = None

    def is_exploring(self) -> bool:
        return self._exploring is not None

    def guards(self) -> ValueGuards:
        known = self._recorder.known
        branches = [each for each in self._conditions if each[1] not in self._checked]
        own = tuple(choice for condition, choice in self._chosen.items() if condition not in self._checked)
        of_pieces = known.guard([each for each in branches if each[1] not in self._chosen])
        choices = own if self._given is None else self._given
        return ValueGuards(known.guard(self._conditions), known.guard(branches), choices, of_pieces)

    def answer(self, expression: sympy.Basic, kind: type) -> Any:
        """The value of an expression that depends on data, or None if no graph can stand for the answer."""
        if expression not in self._answers:
            self._answers[expression] = self._decide(expression) if kind is bool else self._fix(expression, kind)
        return self._answers[expression]

    def _fix(self, expression: sympy.Basic, kind: type) -> int | None:
        if kind is not int or not self._recorder.known.knows(expression):
            return None
        self.wanted_integer = True
        if not self._fixes_integers:
            return None
        return self._take(expression, int)

    def _take(self, expression: sympy.Basic, kind: type) -> Any:
        """The answer about a known value, which becomes a condition of the trace."""
        known, place = self._recorder.known, _place()
        # A question about the size of a selection is for each piece to answer, since its shapes must be right.
        is_choice = all(
            each.target is torch.ops.aten._local_scalar_dense.default for each in known.definers_of(expression)
        )
        is_given = is_choice and bool(self._unused[place])
        answer = self._unused[place].popleft() if is_given else kind(self._real(expression))
        condition = _condition(expression, answer)
        self._conditions.append((len(known), condition))
        if is_given or (is_choice and self._given is None):
            self._chosen[condition] = (place, answer)
        return answer

    def _decide(self, expression: sympy.Basic) -> bool | None:
        known = self._recorder.known
        real = self._take(expression, bool) if known.knows(expression) else None
        if self._exploring or (read := self._flag_read(expression)) is None:
            return real
        place = _place()
        for answer in (True, False) if real is None else (real,):
            if (place, not answer) not in self._findings:
                self._exploring = (place, not answer)
                self._recorder.stop_after(_OPS_BEFORE_A_RAISE, Explored)
                return not answer
            if self._findings[place, not answer]:
                self._recorder.check(read, answer)
                self._checked.add(_condition(expression, answer))
                return answer
        return real

    def _flag_read(self, expression: sympy.Basic) -> Any:
        """The `item()` of a boolean tensor, if the expression is just that."""
        read = self._recorder.known.definers_of(expression)[0]
        value = read.facts.value if read else None
        return read if isinstance(value, torch.SymBool) and value.node.expr == expression else None

    def _real(self, expression: sympy.Basic) -> Any:
        known = self._recorder.known
        guard = known.guard((), known.definers_of(expression))
        with outside_tracing():
            (numbers,) = run_together([guard.run([*self._tensors, *self._recorder.constants])])
        assert numbers is not None
        return evaluate(expression, numbers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a run of the model. Raises `Explored` if the run was an exploration, with its finding noted."""
        raises = False
        try:
            yield
        except (Exception, Explored) as error:
            if not self._exploring:
                raise
            raises = _is_models_own(error)
        if self._exploring:
            self._findings[self._exploring] = raises
            raise Explored


def _condition(expression: sympy.Basic, answer: bool | int) -> sympy.Basic:
    if isinstance(answer, bool):
        return expression if answer else sympy.Not(expression)
    return sympy.Eq(expression, answer)


def _place() -> Hashable:
    """The same for each of a model's repeated blocks, and wherever the model is called from."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = takewhile(lambda each: each.f_globals.get("__name__") != "autopar.capture.attempt", stack)
    return tuple((each.f_code, each.f_lasti) for each in frames if is_model_code(each.f_code.co_filename))


def _is_models_own(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` of the model made the error, and not a failure to trace."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_model_code(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
