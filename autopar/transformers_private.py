"""Every private name of transformers and accelerate that autopar uses. Neither is imported here."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch

FROM_MODEL_CONFIG = {"_from_model_config": True}
"""Among generation settings, says that they were read from the model's own config."""


def with_special_floats(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Decode the infinities that transformers writes into a config."""
    return getattr(config_class, "_decode_special_floats", dict)(values)


def kernel_of(config: Any, field: str) -> Any:
    return getattr(config, f"_{field}", None)


def from_config(model_class: Any, config: Any) -> Any:
    return model_class._from_config(config, dtype=config.dtype)


def dtype_exceptions(model: Any, dtype: torch.dtype) -> Mapping[str, torch.dtype]:
    """By pattern, the tensors that keep another type in a model of `dtype`."""
    return model._get_dtype_plan(dtype)


def mark_initialised(module: Any, is_initialised: bool) -> None:
    module._is_hf_initialized = is_initialised


def ignored_keys(model: Any, when: Literal["load_missing", "load_unexpected", "save"]) -> Collection[str]:
    return getattr(model, f"_keys_to_ignore_on_{when}", None) or ()


def has_own_adapters(model: Any) -> bool:
    """Whether transformers or diffusers itself, and not peft's wrapper, has added adapters."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def conversions_used(model: Any) -> Any:
    """How the checkpoint's tensors were renamed and merged when the model was loaded."""
    return getattr(model, "_weight_conversions", None)


def is_prepared(data_loader: Any) -> bool:
    return getattr(data_loader, "_is_accelerate_prepared", False)


def choose_devices_again(args: Any) -> None:
    """`TrainingArguments` keeps the process group's setup, which it may have made for DeepSpeed."""
    vars(args).pop("_setup_devices", None)
    args._setup_devices  # noqa: B018


@contextmanager
def same_checkpointing_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Each time that checkpointing is turned on again, the layers get a new function and the embeddings another hook.

    Both would do what the earlier ones do, but a trace cannot know that.
    """
    function, hooks = "_gradient_checkpointing_func", "_require_grads_hooks"
    names = (function, hooks, "_require_grads_hook", "gradient_checkpointing")
    states = [state for state in map(vars, model.modules()) if function in state or hooks in state]
    before = [{name: state[name] for name in names if name in state} for state in states]
    try:
        yield
    finally:
        if any(state.get("gradient_checkpointing") for state in states):
            for state, earlier in zip(states, before, strict=True):
                handles = earlier.get(hooks, ())
                if handles and state.get(hooks) is not handles:
                    if not all(handle.id in handle.hooks_dict_ref() for handle in handles):
                        earlier = {name: value for name, value in earlier.items() if not name.startswith("_require")}
                    else:
                        for handle in state[hooks]:
                            handle.remove()
                state.update(earlier)
