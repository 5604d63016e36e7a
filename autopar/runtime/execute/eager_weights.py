"""Run the model's own code on sharded and split weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from autopar.ir.split import Split
from autopar.kernels import split as split_kernels
from autopar.runtime.comm.transport import Transport
from autopar.runtime.execute.weight_service import WeightService
from autopar.runtime.state.sharded_tensor import ShardedTensor
from autopar.runtime.state.weights import Weights
from autopar.torch_private import pytree

_METADATA = {"shape", "dtype", "ndim", "layout", "requires_grad", "grad", "is_leaf", "is_meta", "is_nested", "is_cuda"}
_METADATA |= {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__set__"}


def needs_serving(weights: Weights) -> dict[int, int]:
    """By id, the numbers of the parameters that eager code cannot read as they are."""
    return {
        id(each): index
        for index, each in enumerate(weights.parameters)
        if isinstance(each, ShardedTensor) or weights.partition.places[index][0].offload
    }


class EagerWeights(TorchFunctionMode):
    """A product or a lookup with a split weight runs on the part that is here. Any other op gets the whole weight."""

    def __init__(self, weights: Weights, service: WeightService) -> None:
        super().__init__()
        self._weights, self._world, self._service = weights, weights.world, service
        self._indices = needs_serving(weights)
        self._transport = Transport(self._world, "tp")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._reads_weight((*args, *kwargs.values())):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        is_edit = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name == "device":
            return self._world.device
        if name in _METADATA or (is_edit and args and id(args[0]) in self._indices):
            return func(*args, **kwargs)
        if (result := self._on_parts(func, args, kwargs)) is not None:
            return result
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._whole, (args, kwargs))
        return func(*args, **kwargs)

    def _reads_weight(self, values: Any) -> bool:
        return any(
            id(each) in self._indices or (isinstance(each, list | tuple) and self._reads_weight(each))
            for each in values
        )

    def _split(self, tensor: Any) -> Split | None:
        return self._weights.ownership[self._indices[id(tensor)]].split if id(tensor) in self._indices else None

    def _part(self, weight: torch.Tensor) -> torch.Tensor:
        return self._service.slice_of(self._indices[id(weight)])

    def _whole(self, tensor: Any) -> Any:
        if id(tensor) not in self._indices:
            return tensor
        part, split = self._part(tensor), self._split(tensor)
        return (self._joined(part, tuple(tensor.shape), split) if split else part).to(tensor.dtype)

    def _joined(self, part: torch.Tensor, shape: tuple[int, ...], split: Split) -> torch.Tensor:
        with self._world.guard("in generate"):
            return self._transport.whole(part, shape, split).wait(self._world)

    def _summed(self, terms: torch.Tensor) -> torch.Tensor:
        with self._world.guard("in generate"):
            return self._transport.total(terms).wait(self._world)

    def _on_parts(self, func: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor | None:
        if func is F.linear and len(args) > 1 and self._split(args[1]) and args[1].ndim == 2:
            return self._product(args[0], args[1], args[2] if args[2:] else kwargs.get("bias"), False)
        if func is torch.addmm and not kwargs and len(args) == 3 and self._split(args[2]) and args[0].ndim == 1:
            return self._product(args[1], args[2], args[0], True)
        if func is F.embedding and (split := self._split(args[1])) and kwargs.get("max_norm") is None:
            (indices, weight), place = args[:2], self._world.place("tp")
            if split.dim == 0 and split.units == len(weight):
                span = (split.first(*place), split.count(*place), len(weight))
                return self._summed(split_kernels.split_embedding(span, self._part(weight), indices)).to(weight.dtype)
        return None

    def _product(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, is_transposed: bool) -> torch.Tensor:
        x, split, part = self._whole(x), self._split(weight), self._part(weight)
        assert split
        part, along_last = part.t() if is_transposed else part, split._replace(dim=x.ndim - 1)
        if not torch.is_autocast_enabled(self._world.device.type):
            part = part.to(weight.dtype)
        if split.dim == is_transposed:
            y = self._joined(F.linear(x, part), (*x.shape[:-1], weight.shape[split.dim]), along_last)
        else:
            y = self._summed(F.linear(along_last.take(x, *self._world.place("tp")), part))
        return y if bias is None else y + self._whole(bias).to(y.dtype)
