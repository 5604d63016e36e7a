"""Recognise the models of transformers, diffusers and peft without importing any, and see through peft's wrappers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from autopar.torch_private import own_modules


def _is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_transformers(model: Any) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(model: Any) -> bool:
    return _is_a(model, "diffusers.models.modeling_utils", "ModelMixin")


def is_stock_transformers(kind: Any) -> bool:
    """Whether this class is one of the library's own models, and not a subclass or code from the hub."""
    return kind.__module__.startswith("transformers.models.")


def is_peft(model: Any) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def is_lora_layer(module: Any) -> bool:
    return _is_a(module, "peft.tuners.lora.layer", "LoraLayer")


def merged_or_same(model: Any) -> Any:
    """After `merge_and_unload()` or `unload()`, peft's wrapper is left round a model that has no adapters."""
    if not is_peft(model) or not _is_a(model.base_model, "peft.tuners.tuners_utils", "BaseTuner"):
        return model
    has_adapters = any(_is_a(each, "peft.tuners.tuners_utils", "BaseTunerLayer") for each in model.modules())
    return model if has_adapters else model.get_base_model()


def _wrapped(module: Any) -> nn.Module:
    if is_peft(module):
        return _wrapped(module.get_base_model())
    if _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return _wrapped(module.get_base_layer())
    if _is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return _wrapped(module.original_module)
    return module


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The model as it was before peft, with the names that its checkpoint and its initialisers know."""
    children = [(holder, *child) for holder in map(own_modules, model.modules()) for child in holder.items()]
    plain = [(holder, name, _wrapped(child)) for holder, name, child in children]
    base = _wrapped(model)
    try:
        for holder, name, child in plain:
            holder[name] = child
        yield base
    finally:
        for holder, name, original in children:
            holder[name] = original


def trained_copies(model: Any) -> dict[int, int]:
    """By id, from each tensor of peft's `modules_to_save` to the one that it is a copy of."""
    copies: dict[int, int] = {}
    for module in model.modules():
        if _is_a(module, "peft.utils.other", "ModulesToSaveWrapper"):
            originals = module.original_module.state_dict(keep_vars=True)
            for copy in module.modules_to_save.values():
                copies |= {id(each): id(originals[key]) for key, each in copy.state_dict(keep_vars=True).items()}
    return copies
