"""Find in a constructor's source the edits that a meta tensor keeps no trace of, not even in its count of edits."""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from autopar.loading.libraries import is_transformers

_LIBRARIES = ("builtins", "torch", "transformers", "peft")
_UNCOUNTED = ("trunc_normal_", "orthogonal_", "Embedding.from_pretrained", "load_state_dict")


def untraceable_edits(model: nn.Module, wanted: Collection[int], initialisers: Collection[str]) -> list[str]:
    """The lines, in modules that hold a `wanted` tensor, that `__init__` reaches without calling an initialiser."""
    lines: dict[str, None] = {}
    read: set[type] = set()
    for module in model.modules():
        if type(module) in read or not any(id(each) in wanted for each in (*module.parameters(), *module.buffers())):
            continue
        read.add(type(module))
        # The count of edits says nothing where a transformers constructor has added its own.
        is_uncounted = any(map(is_transformers, module.modules()))
        pending, seen = [vars(each).get("__init__") for each in type(module).__mro__], set()
        while pending:
            function = _plain(pending.pop())
            if function is None or function in seen or function.__name__ in initialisers:
                continue
            seen.add(function)
            for place, node in _nodes(function):
                pending.append(_named(node, function, type(module)))
                if _is_lost(node, is_uncounted):
                    lines[place] = None
    return list(lines)


def _plain(value: Any) -> Any:
    """The Python function under any decorators, or None."""
    is_function = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
    return plain if is_function and inspect.isfunction(plain := inspect.unwrap(value)) else None


def _nodes(function: Any) -> Iterator[tuple[str, ast.AST]]:
    """Nothing for a library's function, or one without source."""
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return
    try:
        source, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(source)))
    except (OSError, SyntaxError):
        return
    for node in ast.walk(tree):
        yield f"{function.__code__.co_filename}:{first + getattr(node, 'lineno', 1) - 1}", node


def _named(node: ast.AST, function: Any, owner: type) -> Any:
    """The method or global that a node names, which the function may call or hand to `apply`."""
    if isinstance(node, ast.Attribute) and _is_self(node.value):
        return inspect.getattr_static(owner, node.attr, None)
    return function.__globals__.get(node.id) if isinstance(node, ast.Name) else None


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _is_through_data(node: ast.AST) -> bool:
    return any(
        isinstance(each, ast.Attribute) and each.attr == "data" and not _is_self(each.value) for each in ast.walk(node)
    )


def _is_lost(node: ast.AST, is_uncounted: bool) -> bool:
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        return name.endswith(_UNCOUNTED) or (is_in_place and (is_uncounted or _is_through_data(node)))
    if not isinstance(node, ast.Assign | ast.AugAssign):
        return False
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    # Assigning an existing parameter ties it, and a module's own new one is refused unless an initialiser sets it.
    is_new = isinstance(node.value, ast.Call) and ast.unparse(node.value.func).endswith("Parameter")
    return any(
        _is_through_data(each) or (is_new and isinstance(each, ast.Attribute) and not _is_self(each.value))
        for each in targets
    )
