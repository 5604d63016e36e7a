"""Adapters to other libraries. Each imports its library when it is first asked for."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from autopar.errors import AutoparError

if TYPE_CHECKING:
    from autopar.integrations.accelerator import Accelerator
    from autopar.integrations.lightning import LightningStrategy
    from autopar.integrations.trainer import Trainer, adapt

__all__ = ["Accelerator", "LightningStrategy", "Trainer", "adapt"]

_HOMES = {
    "Accelerator": ("accelerator", ("accelerate",), "accelerate"),
    "LightningStrategy": ("lightning", ("lightning",), "lightning"),
    "Trainer": ("trainer", ("transformers", "accelerate"), "hf"),
    "adapt": ("trainer", ("transformers", "accelerate"), "hf"),
}
"""For each name: its module, the libraries that it needs, and the extra that installs them."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, libraries, extra = _HOMES[name]
    if missing := [each for each in libraries if find_spec(each) is None]:
        raise AutoparError(f"{name} needs {' and '.join(missing)}. Install autopar with its extra: autopar[{extra}].")
    return getattr(import_module(f"{__name__}.{module}"), name)
