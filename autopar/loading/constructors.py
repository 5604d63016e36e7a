"""Find in a constructor's source the edits that a meta tensor keeps no trace of, not even in its count of edits.

Nothing is run, so this knows the usual forms only, and not which branches were taken.
"""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autopar.loading.libraries import is_transformers

_LIBRARIES = ("builtins", "torch", "transformers", "peft")
_UNCOUNTED = ("trunc_normal_", "orthogonal_")


def untraceable_edits(model: nn.Module, wanted: Collection[int], initialisers: Iterable[Any]) -> list[str]:
    """The lines that may edit a `wanted` tensor, and that `__init__` reaches but the `initialisers` do not."""
    seen: set[Any] = set()
    for method in initialisers:
        list(_reached(method, getattr(method, "__self__", None), seen))
    lines: dict[str, None] = {}
    for module in model.modules():
        if _holds(module, wanted):
            # The count of edits says nothing where a transformers constructor has added its own.
            is_counted = not any(map(is_transformers, module.modules()))
            for base in type(module).__mro__:
                for scope, node in _reached(vars(base).get("__init__"), module, seen):
                    if any(_holds(scope.resolve(each), wanted) for each in _edited(node, scope, is_counted)):
                        lines[scope.place(node)] = None
    return list(lines)


def _holds(value: Any, wanted: Collection[int]) -> bool:
    """What cannot be told, such as a local variable, is taken to."""
    if isinstance(value, nn.Module):
        return any(id(each) in wanted for each in (*value.parameters(), *value.buffers()))
    return id(value) in wanted or not isinstance(value, torch.Tensor)


@dataclass(frozen=True)
class _Scope:
    function: Any
    instance: Any
    first_line: int

    def place(self, node: Any) -> str:
        return f"{self.function.__code__.co_filename}:{self.first_line + node.lineno}"

    def resolve(self, node: ast.AST) -> Any:
        """What a dotted name stands for now, or the tensor that `.data` or an index is taken of. None if unknown."""
        if isinstance(node, ast.Name):
            return self.instance if node.id == "self" else self.function.__globals__.get(node.id)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return None
        holder = self.resolve(node.value)
        if isinstance(holder, torch.Tensor):
            return holder
        members = {**holder._modules, **holder._parameters, **holder._buffers} if isinstance(holder, nn.Module) else {}
        if isinstance(node, ast.Subscript):
            return members.get(ast.unparse(node.slice).strip("'"))
        return members.get(node.attr, inspect.getattr_static(holder, node.attr, None))


def _reached(value: Any, instance: Any, seen: set[Any]) -> Iterator[tuple[_Scope, ast.AST]]:
    """The syntax of a user's function and of those that it names, to call them or to hand them to `apply`."""
    if not (inspect.isroutine(value) or isinstance(value, classmethod)):
        return
    routine: Any = value
    function = inspect.unwrap(getattr(routine, "__func__", routine))
    if not inspect.isfunction(function) or function in seen or str(function.__module__).split(".")[0] in _LIBRARIES:
        return
    seen.add(function)
    try:
        source, first_line = inspect.getsourcelines(function)
        tree = ast.parse(("if True:\n" if source[0][0].isspace() else "\n") + "".join(source))
    except (OSError, SyntaxError):
        return
    scope = _Scope(function, instance, first_line - 2)
    for node in _outside_hooks(tree):
        yield scope, node
        owner = scope.resolve(node.value) if isinstance(node, ast.Attribute) else None
        yield from _reached(scope.resolve(node), owner, seen)


def _outside_hooks(node: ast.AST) -> Iterator[ast.AST]:
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).endswith("_hook")):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_hooks(child)


def _is_data(node: ast.AST) -> bool:
    """`weight.data` or a part of it, but not a module's own `self.data`."""
    if isinstance(node, ast.Subscript):
        return _is_data(node.value)
    return isinstance(node, ast.Attribute) and node.attr == "data" and ast.unparse(node.value) != "self"


def _edited(node: ast.AST, scope: _Scope, is_counted: bool) -> list[ast.expr]:
    """The expressions that a statement or a call changes without a trace."""
    if isinstance(node, ast.Call):
        if getattr(known := scope.resolve(node.func), "__module__", None) == nn.init.__name__:
            name, subjects = known.__name__, node.args[:1]
        elif isinstance(node.func, ast.Attribute) and hasattr(torch.Tensor, node.func.attr):
            name, subjects = node.func.attr, [node.func.value]
        else:
            return []
        is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        return [each for each in subjects if is_in_place and (name in _UNCOUNTED or not is_counted or _is_data(each))]
    if not isinstance(node, ast.Assign | ast.AugAssign):
        return []
    maker = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""

    def is_lost(target: ast.expr) -> bool:
        if _is_data(target) or maker.endswith("Embedding.from_pretrained"):
            return True
        if isinstance(node, ast.AugAssign) or isinstance(target, ast.Subscript):
            return not is_counted and isinstance(scope.resolve(target), torch.Tensor)
        # A module's own new parameter is refused unless an initialiser sets it.
        return maker.endswith("Parameter") and isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self"

    return list(filter(is_lost, node.targets if isinstance(node, ast.Assign) else [node.target]))
