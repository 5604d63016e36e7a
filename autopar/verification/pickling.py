"""Write a call to a file for other processes, with whatever it needs that they could not import."""

import marshal
import sys
from functools import reduce
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from autopar.capture.user_code import is_users
from autopar.errors import AutoparError
from autopar.torch_private import OpOverload

_NAMESPACE, _PACKET = type(torch.ops.aten), type(torch.ops.aten.add)


class _Pickler(cloudpickle.Pickler):
    """Passes refer to `torch.ops` and what is in it, none of which pickles by itself."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # Cloudpickle's own way drops the file name, which the report must give.
            return marshal.loads, (marshal.dumps(value),)
        if value is torch.ops:
            return _from_ops, ()
        if isinstance(value, _NAMESPACE):
            return _from_ops, (value.name,)
        if isinstance(value, (OpOverload, _PACKET)):
            return _from_ops, tuple(str(value).split("."))
        return super().reducer_override(value)


def _from_ops(*path: str) -> Any:
    return reduce(getattr, path, torch.ops)


def save_call(call: Any, path: Path) -> None:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [each for name, each in list(sys.modules.items()) if name not in registered and _is_stray(name, each)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        torch.save(
            (call, torch.get_default_dtype()), path, pickle_module=SimpleNamespace(__name__=__name__, Pickler=_Pickler)
        )
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"The model, its inputs or a pass cannot be copied to the ranks ({type(error).__name__}: {error}). "
            "Remove the open file, lock or the like that it holds."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_stray(name: str, module: Any) -> bool:
    """Whether the module is the user's and was loaded from a path, so that no other process could import it."""
    if type(module) is not ModuleType or module.__name__ != name or name == "__main__" or not is_users(module):
        return False
    top = name.partition(".")[0]
    return not any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
