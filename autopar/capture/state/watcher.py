"""Follow a run of the model instruction by instruction, and enter in a journal what it does to Python's state."""

import contextvars
import functools
import os
import re
import sys
import traceback
import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autopar.capture.state.accesses import Accesses, Unguardable
from autopar.capture.state.callees import LOOKUPS, Role, full_name, is_pure, is_question, role_of, unwrapped
from autopar.capture.state.disguise import FAKES, SIZE, Unknown, is_symbolic, mark_for, of_real_type
from autopar.capture.state.frames import NULL, Entries, Instruction, Rearm, decode
from autopar.capture.state.journal import Journal, Touch
from autopar.capture.state.places import CELL, MISSING, Kind, Place, builtin_base, class_entry, is_slot_wrapper
from autopar.capture.user_code import is_model_code, model_line
from autopar.errors import CaptureError
from autopar.torch_private import DATA_DEPENDENT_ERRORS, outside_tracing, pytree

_DEFAULTS = vars(types.FunctionType)["__defaults__"]
_CACHE = type(functools.cache(len))
_MOVES = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE", "LOAD_COMMON", "COPY"),
    *("LOAD_ASSERTION", "LOAD_BUILD_CLASS", "LOAD_LOCALS", "LOAD_SPECIAL", "STORE_NAME", "SWAP", "PUSH_", "POP_TOP"),
    *("POP_EXCEPT", "POP_ITER", "RETURN_", "YIELD_", "RESUME", "NOP", "NOT_TAKEN", "KW_NAMES", "PRECALL", "END_"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "BUILD_", "LIST_APPEND", "MAP_ADD", "MAKE_", "SET_FUNCTION", "IMPORT_NAME"),
    *("RAISE_", "RERAISE", "CHECK_", "WITH_", "BEFORE_", "CLEANUP_", "SETUP_", "CALL_INTRINSIC", "LIST_TO_TUPLE"),
)
"""The instructions, by how their names start, that look inside no object."""
_KEYED = ("get", "pop", "setdefault", "__getitem__", "__contains__", "__delitem__")
_SURVEYS = ("vars", "dir", "__dir__", "__reduce__", "__reduce_ex__", "__getstate__")
_APPENDS = {(list, "append"), (deque, "append"), (set, "add")}
_TYPE_TESTS = (type, isinstance, issubclass, callable, super, id)
_FORMATTERS = (str, repr, format, ascii, str.format)
_MESSAGES = ("print", "warn", "join", "strip", "format")
_OF_FAKES = (RuntimeError, TypeError, ValueError, AssertionError)
"""What torch raises where it cannot do with a fake what it could with a real tensor."""


class _Stopped(BaseException):
    """Carries a refusal past the model's `except Exception`."""


@dataclass
class _Frame:
    frame: types.FrameType
    entries: Entries
    is_models: bool
    tally: Touch | None = None
    handles_fakes: bool = False
    """Whether the latest instruction was given a fake tensor or a symbolic number."""

    def operands(self, instruction: Instruction, count: int) -> list[Any]:
        return [self.entries[position] for position in range(instruction.top - count, instruction.top)]


class Watcher:
    def __init__(
        self,
        stand_in: Callable[[torch.Tensor], torch.Tensor | None] = lambda real: None,
        real_of: Callable[[Any], torch.Tensor | None] = lambda fake: None,
        refuses: bool = True,
    ) -> None:
        """A tensor that is read from the state is replaced there by its `stand_in`, until the journal is undone."""
        self.journal = Journal(stand_in, self._line)
        self.accesses, self._real_of, self._refuses = Accesses(self.journal, real_of), real_of, refuses
        self.failure: Exception | None = None
        """The first reason why the run stands for no later one, even if the model has caught it."""
        self.has_hidden_sizes = False
        self._new_cells: dict[int, Any] = {}
        self._handlers: dict[int, tuple[types.CodeType, dict[int, Any], list[int]]] = {}
        self._is_muted = False
        self._running: Any = None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, hook = sys.gettrace(), self._enter
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks at this when the trace function is set.
        sys.settrace(hook)
        try:
            result = function(*args, **kwargs)
        except (_Stopped, Exception):
            if self.failure is None:
                raise
        finally:
            was_replaced = sys.gettrace() is not hook
            sys.settrace(outer)
            self._running = None
        if self.failure:
            raise self.failure
        if was_replaced and self._refuses:
            raise CaptureError("A debugger took over while the model was being traced.")
        return result

    def _line(self) -> str:
        return model_line(self._running)

    def _enter(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._is_muted:
            return None
        code = frame.f_code
        if (role := role_of(code, frame.f_globals)) is Role.GO_BETWEEN:
            return None
        frame.f_trace_lines = False
        if role is Role.SERVANT:
            self._is_muted = True
            return self._unmute
        if id(code) not in self._handlers:
            listed = decode(code)
            handlers = {offset: (found, each) for offset, each in listed.items() if (found := self._handler(each))}
            self._handlers[id(code)] = code, handlers, [e.number for e in listed.values() if e.name == "MAKE_CELL"]
        _, handlers, cells = self._handlers[id(code)]
        state = _Frame(frame, Entries(frame), is_model_code(code.co_filename))
        self._begin(state, cells)

        def on_event(frame: types.FrameType, event: str, argument: Any) -> Any:
            if event == "opcode" and (found := handlers.get(frame.f_lasti)):
                self._running, state.handles_fakes, self.accesses.by_model = frame, False, state.is_models
                try:
                    found[0](state, found[1])
                except Exception as error:
                    self._stop(frame, error)
            elif event == "exception" and state.is_models:
                self._note(argument[1], state)
            elif event == "return":
                frame.f_trace = None  # It refers to the frame, and so would keep all callers' locals alive.
            return frame.f_trace

        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    def _unmute(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._is_muted = event != "return"
        return self._unmute

    def _begin(self, state: _Frame, cells: list[int]) -> None:
        self._running, journal, function = state.frame, self.journal, state.entries.function
        self._new_cells.update({id(cell): cell for cell in map(state.entries.__getitem__, cells)})
        journal.meet([state.frame.f_globals, state.frame.f_builtins])
        code = state.frame.f_code
        if type(function) is types.FunctionType and (journal.is_old(function) or "<locals>" not in code.co_qualname):
            if function.__defaults__:
                journal.read(Place(function, Kind.MEMBER, _DEFAULTS))
            journal.meet((function.__kwdefaults__ or {}).values())
        if code.co_name.startswith("__") and code.co_argcount and (first := state.entries[0]) is not NULL:
            self.accesses.read_class(first, code.co_name)  # Python has looked it up without an instruction.

    def _stop(self, frame: types.FrameType, error: Exception) -> None:
        if not self._refuses:
            return
        if isinstance(error, Unguardable):
            error = CaptureError(f"The model {error} at {model_line(frame)}, which a graph cannot repeat.")
        self.failure = self.failure or error
        frame.f_trace = Rearm(frame)  # type: ignore[assignment]
        raise _Stopped

    def _note(self, error: BaseException, state: _Frame) -> None:
        """An error that only a trace gets must end the trace, whoever catches it."""
        is_ours = isinstance(error, (CaptureError, *DATA_DEPENDENT_ERRORS))
        last = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:] or [state.frame]
        is_from_torch = state.handles_fakes and (
            last[0] is state.frame or not is_model_code(last[0].f_code.co_filename)
        )
        if isinstance(error, _OF_FAKES) and (is_ours or is_from_torch):
            self.failure = self.failure or error

    def _handler(self, instruction: Instruction) -> Callable[[_Frame, Instruction], None] | None:
        name = instruction.name
        if name.startswith(_MOVES) or name.endswith("_NONE"):
            return None
        handlers = {
            "GLOBAL": self._global,
            "GLOBALS": self._global,
            "LOAD_NAME": self._global,
            "DEREF": self._cell,
            "LOAD_SUPER_ATTR": self._super,
            "STORE_ATTR": self._store_attribute,
            "DELETE_ATTR": self._store_attribute,
            "LOAD_ATTR": self._attribute,
            "LOAD_METHOD": self._attribute,
            "IMPORT_FROM": self._attribute,
            "SUBSCR": self._subscript,
            "CONTAINS_OP": self._contains,
            "IS_OP": self._identity,
            "BINARY_OP": self._operator,
            "COMPARE_OP": self._operator,
        }
        if name.startswith(("CALL", "FORMAT_", "CONVERT_VALUE")):
            return self._call if name.startswith("CALL") else self._format
        return next((handler for ending, handler in handlers.items() if name.endswith(ending)), self._other)

    def _access(self, state: _Frame, instruction: Instruction, place: Place) -> None:
        if instruction.name.startswith("STORE"):
            self.journal.write(place, state.entries[instruction.top + instruction.effect])
        else:
            state.tally = self.accesses.load(place, instruction.is_tally) or state.tally

    def _global(self, state: _Frame, instruction: Instruction) -> None:
        frame, name = state.frame, instruction.argument
        self._access(state, instruction, Place(frame.f_globals, Kind.ITEM, name))
        if name not in frame.f_globals:
            self.journal.read(Place(frame.f_builtins, Kind.ITEM, name))

    def _cell(self, state: _Frame, instruction: Instruction) -> None:
        cell = state.entries[instruction.number]
        if instruction.argument not in state.frame.f_code.co_freevars:
            self._new_cells[id(cell)] = cell
        elif id(cell) not in self._new_cells:
            self.journal.meet([cell])
            self._access(state, instruction, Place(cell, Kind.MEMBER, CELL))

    def _attribute(self, state: _Frame, instruction: Instruction) -> None:
        owner, name = state.entries[instruction.top - 1], instruction.argument
        if name == "__class__" and state.is_models:
            state.entries[instruction.top - 1] = of_real_type(owner)
        state.tally = self.accesses.read_attribute(owner, name, instruction.is_tally) or state.tally

    def _super(self, state: _Frame, instruction: Instruction) -> None:
        owner = state.entries[instruction.top - 1]
        self.accesses.read_inherited(owner if isinstance(owner, type) else type(owner), instruction.argument)

    def _store_attribute(self, state: _Frame, instruction: Instruction) -> None:
        *value, owner = state.operands(instruction, -instruction.effect)
        self.accesses.assign(owner, instruction.argument, *value)

    def _subscript(self, state: _Frame, instruction: Instruction) -> None:
        owner, key = state.operands(instruction, 2)
        is_store = instruction.name == "STORE_SUBSCR"
        state.handles_fakes = type(owner) in FAKES or bool(mark_for(key))
        if is_store and not issubclass(type(owner), dict | list):
            self.accesses.consume([state.entries[instruction.top - 3]])
        place = self.accesses.item(owner, key)
        if place and not (is_store and not is_slot_wrapper(type(owner), "__setitem__")):
            self._access(state, instruction, place)

    def _contains(self, state: _Frame, instruction: Instruction) -> None:
        key, owner = state.operands(instruction, 2)
        if place := self.accesses.item(owner, key):
            self.journal.read(place)
        elif not issubclass(type(owner), dict):
            self.accesses.consume([owner])

    def _identity(self, state: _Frame, instruction: Instruction) -> None:
        pair = state.operands(instruction, 2)
        for offset, value in enumerate(pair):
            if type(value) is torch.SymBool and type(pair[1 - offset]) is bool and state.is_models:
                state.entries[instruction.top - 2 + offset] = bool(value)

    def _operator(self, state: _Frame, instruction: Instruction) -> None:
        left, right = state.operands(instruction, 2)
        if instruction.is_tally and state.tally:
            state.tally.steps.append((instruction.argument, right))
            state.tally.awaits_store, state.tally = True, None
        is_text = type(left) is str and instruction.argument in ("+", "+=", "%")
        self.accesses.consume([left, right], is_message=is_text)
        if is_text and (mark := mark_for(right)):
            state.entries[instruction.top - 2] = self._unknown(mark)

    def _format(self, state: _Frame, instruction: Instruction) -> None:
        value = state.entries[position := instruction.top - 1 + instruction.effect]
        self.accesses.consume([value], is_message=True)
        if mark := mark_for(value):
            state.entries[position] = self._unknown(mark)

    def _unknown(self, mark: str) -> Unknown:
        self.has_hidden_sizes |= mark == SIZE
        return Unknown(mark)

    def _other(self, state: _Frame, instruction: Instruction) -> None:
        """A truth test, an iteration, an unpacking and the like."""
        is_unary = instruction.name.startswith(("POP_JUMP", "JUMP_IF", "LIST_", "SET_", "DICT_", "UNPACK", "FOR_"))
        count = 1 if is_unary else 2 if instruction.name in ("SEND", "MATCH_KEYS") else max(1, 1 - instruction.effect)
        values = state.operands(instruction, count)
        if instruction.name == "MATCH_CLASS" and self.journal.is_old(values[0]):
            values.append(self.accesses.namespace(values[0]))
        self.accesses.consume(values, deep=False)

    def _call(self, state: _Frame, instruction: Instruction) -> None:
        positions = range(instruction.top - 1 + instruction.effect, instruction.top)
        first, *others = (position for position in positions if state.entries[position] is not NULL)
        given, *args = (state.entries[position] for position in (first, *others))
        if instruction.name == "CALL_FUNCTION_EX":
            self.accesses.consume(args, deep=False)
            args, kwargs = list(args[0]) if type(args[0]) in (tuple, list) else [], dict(*args[1:])
        else:
            names = args.pop() if instruction.name == "CALL_KW" else instruction.argument
            kwargs = dict(zip(names, args[len(args) - len(names) :], strict=True))
            del args[len(args) - len(names) :]
        if not isinstance(given, type):
            self.accesses.read_class(given, "__call__")
        if type(given) is functools.partial:
            self.accesses.consume([given.keywords], deep=False)
        callee, args, kwargs = unwrapped(given, args, kwargs)
        values = [*args, *kwargs.values()]
        state.handles_fakes = any(type(each) in FAKES or is_symbolic(each) for each in values)
        if is_question(callee, values):
            self.journal.read(Place(callee, Kind.CACHED, (tuple(args), tuple(kwargs.items()))))
        elif type(callee) is types.FunctionType:
            if role_of(callee.__code__, callee.__globals__) is Role.SERVANT:
                self.accesses.consume(values, is_message=True)
        elif type(callee) is _CACHE:
            if not self._ask_cache(callee, args, kwargs):
                inner = callee.__wrapped__
                state.entries[first] = inner if given is callee else lambda *_, **__: inner(*args, **kwargs)
        elif any(callee is each for each in _TYPE_TESTS) and args:
            if (shown := self._type_test(state, callee, args[0])) is not args[0] and instruction.name == "CALL":
                state.entries[others[0]] = shown
        elif any(callee is each for each in _FORMATTERS) and (mark := mark_for(values)):
            state.entries[first] = self._unknown(mark)
        elif not self._reflects(callee, args):
            self._compiled(state, callee, values)

    def _ask_cache(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Fill its cache for real, so that no fake gets in. False if it has to be bypassed."""
        if mark_for([args, kwargs]):
            return False
        place = Place(function, Kind.CACHED, (tuple(args), tuple(kwargs.items())))
        try:
            with outside_tracing():
                is_real = not any(type(each) in FAKES for each in pytree.tree_leaves(place.get()))
        except Exception:
            return False
        if is_real:
            self.journal.read(place)
        else:
            function.cache_clear()
        return is_real

    def _type_test(self, state: _Frame, test: Any, subject: Any) -> Any:
        """What the test is to be made of."""
        self.accesses.read_class(subject, "__class__")
        if test is id and state.is_models and self._real_of(subject) is not None:
            raise Unguardable("takes the id of one of its tensors")
        is_disguised = state.is_models and (test is type or (test is isinstance and is_symbolic(subject)))
        return of_real_type(subject) if is_disguised else subject

    def _reflects(self, callee: Any, args: list[Any]) -> bool:
        """Handle a call that does what an instruction could."""
        accesses, name = self.accesses, getattr(callee, "__name__", "")
        owner, key, *rest = (*args, MISSING, MISSING)[: max(2, len(args))]
        is_named = type(key) is str
        if is_named and (callee is getattr or callee is hasattr or name == "__getattribute__"):
            accesses.read_attribute(owner, key)
        elif is_named and (callee is setattr or callee is delattr):
            self.accesses.assign(owner, key, *rest)
        elif is_named and name in ("__setattr__", "__delattr__"):
            accesses.write_attribute(owner, key, *rest)
        elif type(callee) in LOOKUPS:
            self._look_up(callee, owner)
        elif type(owner) is contextvars.ContextVar:
            self.journal.read(Place(owner, Kind.CONTEXT))
        elif not self.journal.is_old(owner):
            return callee is vars
        elif callee is vars and not isinstance(owner, type):
            accesses.namespace(owner)
        elif name in _SURVEYS:
            accesses.read_everything(owner)
        elif name == "extend" and type(owner) in (list, deque) and type(key) in (list, tuple):
            accesses.consume([key], deep=False)
            for each in key:
                self.journal.append(owner, "append", each)
        elif (builtin_base(type(owner)), name) in _APPENDS:
            self.journal.append(owner, name, key)
        elif issubclass(type(owner), dict) and name in (*_KEYED, "__setitem__"):
            if (item := accesses.item(owner, key)) and name == "__setitem__":
                self.journal.write(item, *rest)
            elif item:
                self.journal.read(item)
        else:
            return False
        return True

    def _look_up(self, getter: Any, owner: Any) -> None:
        paths = getter.__reduce__()[1]
        for path in paths if type(getter) is LOOKUPS[0] else paths[:1]:
            first, *rest = path.split(".")
            if rest:
                raise Unguardable("reads an attribute through attrgetter")
            self.accesses.read_attribute(owner, first)

    def _compiled(self, state: _Frame, callee: Any, values: list[Any]) -> None:
        if isinstance(callee, type) and (builtin_base(callee) is object or issubclass(callee, BaseException)):
            return
        module, name = full_name(callee)
        if values and type(values[0]) is torch.Generator and name != "device":
            frames = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(state.frame))
            if "torch.utils.checkpoint" not in [each for each, _ in zip(frames, range(6), strict=False)]:
                raise Unguardable("reads or sets the state of a random generator")
        elif not is_pure(callee) and callee is not os.fspath and class_entry(type(callee), "__call__") is not MISSING:
            raise Unguardable(f"calls {module.lstrip('_')}.{name}")
        if name == "format" and type(values[0]) is str and re.search(r"\{\w*\.", values[0]):
            raise Unguardable("reads an attribute in a format string")
        self.accesses.consume(values, is_message=name in _MESSAGES)
