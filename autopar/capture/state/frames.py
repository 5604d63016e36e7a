"""What a running frame is about to do, and to which objects. All that depends on CPython's internals is here.

A trace function is told the position of each instruction but not its operands. Those lie in the frame's array of
locals and stack entries, at a depth that follows from the bytecode.
"""

import ctypes
import dis
import sys
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

NULL: Any = object()
"""An empty entry."""
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAGS = 3
"""From Python 3.14 the low bits of an entry mark a borrowed reference (1) or an integer (3)."""
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_STORES = {"LOAD_ATTR": "STORE_ATTR", "LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_DEREF": "STORE_DEREF"}
_STORES |= {"BINARY_SUBSCR": "STORE_SUBSCR"}


@dataclass
class Instruction:
    name: str
    argument: Any
    """A name, an operator's sign, or the names of a call's keywords."""
    number: int
    """The argument as it is encoded."""
    top: int
    """The number of entries in use before it runs."""
    effect: int
    is_tally: bool = False
    """Whether it is the load or the operator of a statement such as `self.calls += 1`."""


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _record_of(frame: FrameType) -> int:
    return _word(id(frame) + object.__basicsize__ + _WORD)


def _find_layout(first: object) -> tuple[int, int]:
    """Where a frame's record has its function and its first local."""
    record = _record_of(sys._getframe())
    words = [_word(record + position * _WORD) & ~_TAGS for position in range(12)]
    return words.index(id(_find_layout)) * _WORD, words.index(id(first)) * _WORD


_FUNCTION, _ENTRIES = _find_layout(object())


def _object_at(address: int) -> Any:
    word = _word(address)
    return NULL if word <= _TAGS or word & _TAGS == _TAGS else ctypes.cast(word & ~_TAGS, ctypes.py_object).value


class Entries:
    """A frame's locals and then its stack. Valid only inside a trace function, for entries that are in use."""

    def __init__(self, frame: FrameType) -> None:
        record = _record_of(frame)
        self._start, self.function = record + _ENTRIES, _object_at(record + _FUNCTION)

    def __getitem__(self, position: int) -> Any:
        return _object_at(self._start + position * _WORD)

    def __setitem__(self, position: int, value: Any) -> None:
        entry = ctypes.c_size_t.from_address(self._start + position * _WORD)
        old = entry.value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        entry.value = id(value)
        if not old & _TAGS:
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(old))


def _effect(each: dis.Instruction, jump: bool | None = None) -> int:
    """Python 3.11 books a call's arguments on the instruction before it, and a generator's first value on none."""
    if each.opname in ("PRECALL", "RETURN_GENERATOR"):
        return int(each.opname == "RETURN_GENERATOR")
    return -1 - (each.arg or 0) if each.opname == "CALL" else dis.stack_effect(each.opcode, each.arg, jump=jump)


def _depths(bytecode: dis.Bytecode) -> dict[int, int]:
    """By offset, the depth of the stack before each instruction that can be reached."""
    listed = list(bytecode)
    positions = {each.offset: position for position, each in enumerate(listed)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending, depths = [(0, 0), *((each.target, each.depth + 1 + each.lasti) for each in handlers)], {}
    while pending:
        offset, depth = pending.pop()
        for each in listed[positions[offset] :] if offset not in depths else ():
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in dis.hasjrel:
                pending.append((each.argval, depth + _effect(each, True)))
            if each.opname.startswith(_ENDS):
                break
            depth += _effect(each, False)
    return depths


@lru_cache(maxsize=8192)
def decode(code: CodeType) -> dict[int, Instruction]:
    """By the offset that a trace function sees."""
    bytecode = dis.Bytecode(code)
    depths, base = _depths(bytecode), len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    decoded: dict[int, Instruction] = {}
    keywords: tuple[str, ...] = ()
    prefix = None
    for each in (each for each in bytecode if each.offset in depths):
        name, argument, number = each.opname, each.argval, each.arg or 0
        if name == "EXTENDED_ARG":
            prefix = each.offset if prefix is None else prefix
            continue
        if name == "KW_NAMES":
            keywords = code.co_consts[number]
        elif name == "CALL":
            argument, keywords = keywords, ()
        elif name == "BINARY_OP":
            name, argument = "BINARY_SUBSCR" if each.argrepr == "[]" else name, each.argrepr
        # Python 3.11 reports a long instruction at its prefix.
        offset = prefix if prefix is not None and sys.version_info < (3, 12) else each.offset
        decoded[offset], prefix = Instruction(name, argument, number, base + depths[each.offset], _effect(each)), None
    _mark_tallies(list(decoded.values()))
    return decoded


def _mark_tallies(listed: list[Instruction]) -> None:
    for position, operator in enumerate(listed):
        if operator.name == "BINARY_OP" and operator.argument in ("+=", "-="):
            store = next(each for each in listed[position + 1 :] if each.name != "SWAP")
            start = next((i for i in reversed(range(position)) if listed[i].top < operator.top), 0)
            load = listed[start - 1]
            is_item = load.name == "BINARY_SUBSCR"
            is_target = listed[start - 2].name == "COPY" or load.name in ("LOAD_GLOBAL", "LOAD_DEREF")
            if _STORES.get(load.name) == store.name and is_target and (is_item or load.argument == store.argument):
                load.is_tally = operator.is_tally = True


_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))


def unwatched(function: Any, *args: Any) -> Any:
    """Call `function` at full speed, unseen by this thread's trace function."""
    _suspend(thread := _thread())
    try:
        return function(*args)
    finally:
        _resume(thread)


class Rearm:
    """Python removes a trace function that raises, and clears the frame's. Put there, this restores both."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._own, self._global = frame, frame.f_trace, sys.gettrace()

    def __del__(self) -> None:
        sys.settrace(self._global)
        self._frame.f_trace = self._own
