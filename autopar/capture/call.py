"""One call of a model, taken apart into tensors and everything else."""

from dataclasses import dataclass
from typing import Any

import torch

from autopar.capture.nesting import Leaves, Nesting, flatten, is_attention_cache
from autopar.capture.python_state import PythonState
from autopar.errors import AutoparError, CaptureError
from autopar.torch_private import memory_format_of, pytree


@dataclass(frozen=True)
class Call:
    arguments: Nesting
    state: PythonState
    parameters: list[torch.nn.Parameter]
    tensors: list[torch.Tensor]
    """The arguments' tensors, then the state's other than parameters."""
    argument_count: int
    key: tuple[Any, ...]
    """Everything that a trace depends on, except the sizes of `tensors`."""

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)


def describe_call(
    state: PythonState, parameters: list[torch.nn.Parameter], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    leaves = Leaves()
    arguments = flatten((args, kwargs), leaves, _refuse_caches)
    argument_count = len(leaves.values)
    owned = set(map(id, parameters))
    places = [leaves.add(tensor) for tensor in state.tensors.values if id(tensor) not in owned]
    tensors = leaves.values
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        raise CaptureError("Sparse and nested tensors cannot be traced. Pass dense tensors, with a mask if needed.")
    autocast = [(each, torch.get_autocast_dtype(each)) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    key = (
        torch.is_grad_enabled(),
        autocast,
        torch.get_default_dtype(),
        [
            (tensor.dtype, tensor.device, tensor.ndim, tensor.requires_grad, memory_format_of(tensor))
            for tensor in tensors
        ],
        [parameter.requires_grad for parameter in parameters],
        places,
        arguments,
        state.key,
    )
    return Call(arguments, state, parameters, tensors, argument_count, key)


def on_device(values: Any, device: torch.device) -> Any:
    """With its tensors moved, also those in lists, tuples and dicts. Other objects are passed on as they are."""
    if all(each.device == device for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)):
        return values
    return pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), values)


def split_example(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that `example_inputs` stands for."""
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if hasattr(example_inputs, "keys"):
        return (), {**example_inputs}
    raise AutoparError(
        f"example_inputs is a {type(example_inputs).__name__}. Give a tensor, a tuple of arguments or a dict."
    )


def _refuse_caches(value: Any) -> None:
    if is_attention_cache(value):
        raise CaptureError(
            "A key-value cache grows in place, which a static graph cannot do. Call the compiled model without "
            "past_key_values, and use model.generate(...) to decode."
        )
