"""One call of a model, taken apart into tensors and everything else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autopar.capture.nesting import SCALARS, Leaves, Nesting, flatten, is_attention_cache
from autopar.errors import AutoparError, CaptureError
from autopar.torch_private import memory_format_of, pytree


@dataclass(frozen=True)
class Call:
    model: torch.nn.Module
    given: tuple[tuple[Any, ...], dict[str, Any]]
    arguments: Nesting
    parameters: list[torch.nn.Parameter]
    tensors: list[torch.Tensor]
    """Those among the arguments."""
    key: dict[str, Any]
    """What any trace depends on besides the arguments and the sizes, under the words that tell of a change."""

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)


def describe_call(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: list[torch.nn.Parameter] | None = None,
) -> Call:
    leaves, parameters = Leaves(), list(model.parameters()) if parameters is None else parameters
    arguments = flatten((args, kwargs), leaves, _refuse_caches)
    tensors = leaves.values
    require_dense(tensors)
    autocast = [(each, torch.get_autocast_dtype(each)) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    key = {
        "the grad mode": torch.is_grad_enabled(),
        "autocast or the default dtype": (autocast, torch.get_default_dtype()),
        "which parameters are trained": [parameter.requires_grad for parameter in parameters],
        "the kind of an input": list(map(_kind_of, tensors)),
    }
    return Call(model, (args, kwargs), arguments, parameters, tensors, key)


def _kind_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (
        tensor.dtype,
        tensor.device,
        tensor.ndim,
        (tensor.requires_grad, tensor.is_leaf),
        memory_format_of(tensor),
        tags_of(tensor),
    )


def tags_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The numbers and texts that were set on a plain tensor as attributes."""
    entries = vars(tensor) if type(tensor) is torch.Tensor else {}
    return {name: value for name, value in entries.items() if isinstance(value, SCALARS)}


def require_dense(tensors: Sequence[torch.Tensor]) -> None:
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        raise CaptureError("The model is given a sparse or nested tensor, and a graph takes dense ones only.")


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
        raise CaptureError("The model is given a key-value cache, which grows in place as no graph can.")
