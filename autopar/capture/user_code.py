"""Tell the model's code from torch's and ours, and the user's from libraries."""

import os
import site
import sys
import sysconfig
import types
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


def model_line(frame: types.FrameType | None) -> str:
    """The innermost line of the model on the stack, or else the innermost line."""
    outer = frame
    while outer and not outer.f_code.co_filename.startswith(_PACKAGE + os.sep + "capture"):
        if is_model_code(outer.f_code.co_filename):
            return f"{outer.f_code.co_filename}:{outer.f_lineno}"
        outer = outer.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
