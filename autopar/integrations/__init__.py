"""Adapters to other libraries. Each imports its library when it is first asked for."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from autopar.errors import AutoparError

if TYPE_CHECKING:
    from autopar.integrations.trainer import Trainer

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if missing := [each for each in ("transformers", "accelerate") if find_spec(each) is None]:
        raise AutoparError(f"The Trainer needs {' and '.join(missing)}. Install autopar with its extra: autopar[hf].")
    from autopar.integrations.trainer import Trainer

    return Trainer
