"""What is known of the code that the watcher does not follow: compiled functions, and Python that only serves."""

import logging
import operator
import types
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from autopar.capture.state.places import builtin_base, class_entry
from autopar.torch_private import MODULE_ENTRY

_SERVANTS = (
    *("autopar", "sympy", "torch._subclasses", "torch.fx", "torch._ops", "torch._library", "torch.library"),
    *("torch._refs", "torch._prims", "torch._prims_common", "torch._decomp", "torch._meta_registrations"),
    *("torch._dispatch", "torch.compiler", "torch.utils._python_dispatch", "torch._logging"),
    *("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "inspect", "typing", "abc", "enum"),
    *("re", "traceback", "linecache"),
)
_GO_BETWEENS = ("torch._dynamo", "torch._compile", "autopar.runtime.eager.direct")
_PURE = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("_collections", "_abc", "re", "_sre", "_json", "_struct", "_bisect", "_heapq", "_weakref", "weakref", "sys"),
    *("types", "typing", "_string", "_codecs", "unicodedata", "_warnings", "_thread", "_contextvars", "decimal"),
    *("torch", "numpy"),
}
"""The compiled modules whose functions depend on their arguments alone, but for those below."""
_IMPURE = {
    *("open", "input", "breakpoint", "settrace", "setprofile", "start_new_thread", "start_joinable_thread"),
    *("fromfile", "tofile", "_cuda_memoryStats", "__subclasses__"),
}
_INDIRECT = (getattr, hasattr, setattr, delattr, next, vars)
_OF_A_GROUP = ("rank", "size", "name")
LOOKUPS = (operator.attrgetter, operator.methodcaller)
GETTERS = (*LOOKUPS, operator.itemgetter)
_READERS = ("getmembers", "_getmembers", "are_deterministic_algorithms_enabled")
"""The servants' functions that read state for their callers."""


class Role(Enum):
    WATCHED = auto()
    SERVANT = auto()
    """Neither it nor what it calls is watched. It is taken to read its arguments and nothing else that matters."""
    GO_BETWEEN = auto()
    """What it calls is watched."""


_ROLES: dict[str, Role] = {}


def role_of(code: types.CodeType, namespace: dict[str, Any]) -> Role:
    if code is torch.utils.hooks.RemovableHandle.__init__.__code__:
        return Role.SERVANT  # It counts the handles, and any unused number will do.
    if code.co_name in _READERS:
        return Role.WATCHED
    if code is MODULE_ENTRY:
        return Role.GO_BETWEEN
    if (module := namespace.get("__name__") or "") not in _ROLES:
        lineage = {module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)}
        is_servant = module == "torch" or not lineage.isdisjoint(_SERVANTS)
        role = Role.SERVANT if is_servant else Role.WATCHED
        _ROLES[module] = role if lineage.isdisjoint(_GO_BETWEENS) else Role.GO_BETWEEN
    return _ROLES[module]


def unwrapped(callee: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function or class that a call comes down to, with `self` among the arguments."""
    while True:
        kind = type(callee)
        if kind is types.MethodType:
            callee, args = callee.__func__, [callee.__self__, *args]
        elif kind is partial:
            callee, args, kwargs = callee.func, [*callee.args, *args], callee.keywords | kwargs
        elif kind is staticmethod:
            callee = callee.__func__
        elif type(method := class_entry(kind, "__call__")) is types.FunctionType:
            callee, args = method, [callee, *args]
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType) and _defining_class(callee):
            return callee, [callee.__self__, *args], kwargs
        else:
            return callee, args, kwargs


def _defining_class(method: Any) -> type | None:
    owner = getattr(method, "__self__", None)
    if owner is None or (isinstance(owner, types.ModuleType) and getattr(method, "__module__", None)):
        return None
    bases = (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__
    return next((each for each in reversed(bases) if method.__name__ in vars(each)), None)


def full_name(callee: Any) -> tuple[str, str]:
    """The module and the name of a compiled callable."""
    name = getattr(callee, "__name__", type(callee).__name__)
    if isinstance(callee, type):
        return builtin_base(callee).__module__, name
    is_bound = type(callee) in (types.BuiltinMethodType, types.MethodWrapperType)
    holder = getattr(callee, "__objclass__", None) or (_defining_class(callee) if is_bound else None) or callee
    return getattr(holder, "__module__", None) or type(callee).__module__, name


def is_pure(callee: Any) -> bool:
    module, name = full_name(callee)
    if "random" in module or name in _IMPURE or isinstance(callee, torch.ScriptMethod):
        return False
    return name in _OF_A_GROUP if "distributed" in module else module.partition(".")[0] in _PURE


def is_question(callee: Any, args: list[Any]) -> bool:
    """Whether it only tells a setting, such as a logger's level or a flag of torch's, and can be asked again."""
    if callee is logging.Logger.isEnabledFor or callee is logging.Logger.getEffectiveLevel:
        return True
    is_getter = not args and type(callee) is types.BuiltinFunctionType and callee.__name__.startswith("_get_")
    return is_getter and callee.__module__ == "torch._C" and type(callee()) is bool


def hides_reads(value: Any) -> bool:
    """Whether compiled code that is handed this, as `map` is, could read state through it unseen."""
    kind = type(value)
    if kind is partial:
        return hides_reads(value.func)
    is_compiled = kind in (types.BuiltinFunctionType, types.MethodWrapperType) or "cython" in kind.__name__
    return kind in LOOKUPS or (is_compiled and (value in _INDIRECT or not is_pure(value)))
