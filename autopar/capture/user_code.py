"""Tell the user's code from libraries, and find the names outside itself that one of its functions depends on."""

import ast
import dis
import inspect
import os
import site
import sys
import sysconfig
import textwrap
import types
from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FRAMEWORK = tuple(each + os.sep for each in (os.path.dirname(torch.__file__), _PACKAGE))
_INSTALLED = tuple(each + os.sep for each in (*site.getsitepackages(), site.getusersitepackages()))
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")


@cache
def is_model_code(filename: str) -> bool:
    """Whether a line of this file is worth showing as the place where the model did something."""
    standard = filename.startswith(_STANDARD) and not filename.startswith(_INSTALLED)
    return not standard and not filename.startswith(_FRAMEWORK)


def is_users(thing: type | types.FunctionType | types.ModuleType) -> bool:
    if isinstance(thing, types.FunctionType):
        filename = thing.__code__.co_filename
    else:
        module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
        if module is None or module.__name__ == "__main__":
            return True
        filename = vars(module).get("__file__") or "<frozen>"
    return is_model_code(filename) and not filename.startswith(_INSTALLED)


@dataclass(frozen=True)
class Names:
    globals: frozenset[str]
    attributes: frozenset[str]
    tallies: frozenset[str]
    """Names that the function only counts up, as in `calls += 1`: they cannot change what it computes."""


@cache
def names_in(code: types.CodeType) -> Names:
    globals_ = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    attributes = set(code.co_names)
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            globals_ |= names_in(nested).globals
            attributes |= names_in(nested).attributes
    return Names(frozenset(globals_), frozenset(attributes), _tallies(code))


def _tallies(code: types.CodeType) -> frozenset[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return frozenset()
    tallied: Counter[str] = Counter()
    for statement in ast.walk(tree):
        match statement:
            case ast.AugAssign(target=target, value=ast.Constant()):
                tallied += _mentions(target)
            case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr="append"), args=[ast.Constant()])):
                tallied += _mentions(target)
    return frozenset(name for name, count in _mentions(tree).items() if tallied[name] == count)


def _mentions(tree: ast.AST) -> Counter[str]:
    names = (each for each in ast.walk(tree) if isinstance(each, ast.Name | ast.Attribute))
    return Counter(each.id if isinstance(each, ast.Name) else each.attr for each in names)
