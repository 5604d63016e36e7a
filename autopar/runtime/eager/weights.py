"""Give eager code the values of weights that are sharded, split or offloaded, wherever an op is about to read one."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autopar.errors import AutoparError
from autopar.ir.split import Split
from autopar.kernels import split as split_kernels
from autopar.runtime.comm.transport import Transport
from autopar.runtime.eager.supply import Supply
from autopar.runtime.state.sharded_tensor import SERVERS, ShardedTensor, server_of
from autopar.runtime.state.weights import Weights
from autopar.torch_private import edit_count, pytree, without_torch_function

_METADATA = {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "register_hook"}
_METADATA |= {"is_inference", "__len__", "__set__", "__hash__", "__repr__"}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
"""The only attributes that need a tensor's values."""
_NARROWED = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm"}
_NARROWED |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
"""The functions for which autocast would make the 16-bit copy that is kept anyway."""


def served_parameters(weights: Weights) -> dict[int, int]:
    """By id, the numbers of the parameters that eager code cannot read as they are."""
    return {
        id(each): index
        for index, each in enumerate(weights.parameters)
        if isinstance(each, ShardedTensor) or weights.partition.places[index][0].offload
    }


class _Offloaded(nn.Parameter):
    """The class of a plain parameter in a store, while it is served."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return (server_of(args, kwargs or {}) or _call)(func, args, kwargs or {})


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class _Use(torch.autograd.Function):
    """The value of a parameter, whose gradient goes to the parameter."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        context.device = parameter.device
        return value[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return gradient.to(context.device), None


class _Loan:
    """A parameter's value in the model's hands. An edit of it, as through a view or `out=`, is one of the parameter."""

    def __init__(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        self._parameter, self._value, self._edits = parameter, value.detach(), edit_count(value)
        self._holders = [weakref.ref(value)]

    def watch(self, result: Any) -> None:
        """A view keeps the value alive, but a detached alias does not."""
        if type(result) is torch.Tensor and result.layout is torch.strided and result.is_set_to(self._value):
            self._holders.append(weakref.ref(result))

    def settle(self) -> bool:
        """Whether the model can still edit it."""
        if edit_count(self._value) != self._edits:
            self._parameter.data.copy_(self._value)
            self._edits = edit_count(self._value)
        return any(each() is not None for each in self._holders)


class EagerWeights:
    """A product or a lookup with a split weight runs on the part that is here. Any other op gets the whole weight."""

    def __init__(
        self, supply: Supply, lend: Callable[[int, int, torch.Tensor], None] | None = None, is_decoding: bool = False
    ) -> None:
        """`lend` is told of each value that the supply could give again. In decoding, replicas go their own ways."""
        self._supply, self._weights, self._world = supply, supply.weights, supply.weights.world
        self._indices, self._lend, self._is_decoding = served_parameters(self._weights), lend, is_decoding
        self._transport = Transport(self._world, "tp")
        self._loans: list[_Loan] = []

    @contextmanager
    def serving(self) -> Iterator[None]:
        outer = {key: SERVERS[key] for key in self._indices if key in SERVERS}
        parameters = map(self._weights.parameters.__getitem__, self._indices.values())
        plain = [each for each in parameters if type(each) is nn.Parameter]
        SERVERS.update(dict.fromkeys(self._indices, self._run))
        for each in plain:
            each.__class__ = _Offloaded
        try:
            yield
            self._keep_edits()
        finally:
            self._loans.clear()
            for each in plain:
                each.__class__ = nn.Parameter
            for key in self._indices:
                SERVERS.pop(key, None)
            SERVERS.update(outer)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        name = getattr(func.__self__, "__name__", name) if is_attribute else name
        is_edit = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in ("device", "is_cuda"):
            return self._world.device if name == "device" else self._world.device.type == "cuda"
        if (
            name in _METADATA
            or (is_attribute and name not in _VIEWS)
            or (is_edit and args and id(args[0]) in self._indices)
        ):
            return func(*args, **kwargs)
        if func is F.embedding and kwargs.get("max_norm") is not None:
            raise AutoparError("max_norm would rescale a copy of a sharded table. Give the embedding zero=0.")
        if (result := self._on_parts(func, args, kwargs)) is not None:
            return result
        device = self._world.device.type
        low = torch.get_autocast_dtype(device) if name in _NARROWED and torch.is_autocast_enabled(device) else None
        self._keep_edits()
        given = {id(each): each for each in pytree.tree_leaves((args, kwargs)) if id(each) in self._indices}
        wholes = {key: self._whole(each, low) for key, each in given.items()}
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: wholes.get(id(each), each), (args, kwargs))
        loans = [] if name in _NARROWED else [_Loan(given[key], whole) for key, whole in wholes.items()]
        result = func(*args, **kwargs)
        for loan in loans:
            loan.watch(result)
        self._loans += loans
        return result

    def _keep_edits(self) -> None:
        self._loans = [each for each in self._loans if each.settle()]

    def _split(self, tensor: Any) -> Split | None:
        return self._weights.ownership[self._indices[id(tensor)]].split if id(tensor) in self._indices else None

    def _part(self, weight: torch.Tensor) -> torch.Tensor:
        return self._supply.slice_of(self._indices[id(weight)])

    def _whole(self, tensor: Any, low: torch.dtype | None = None) -> Any:
        """In the dtype `low`, if that is what the op will compute in and such a copy exists."""
        if (index := self._indices.get(id(tensor))) is None:
            return tensor
        weights, segment = self._weights, self._weights.partition.places[index][0]
        if self._is_decoding and (
            segment.zero < 3 or self._world.mesh.size("dp") < self._world.size or segment.bucket.ep > 1
        ):
            part, split = self._part(tensor), self._split(tensor)
            return (self._joined(part, tuple(tensor.shape), split) if split else part).to(tensor.dtype)
        is_current = not isinstance(tensor, ShardedTensor) or not weights.is_stale(index)
        if segment.working_dtype is None or (segment.working_dtype is low and is_current):
            value = self._part(tensor).data  # With a count of edits of its own.
            if self._lend and (segment.zero == 3 or segment.offload):
                self._lend(index, edit_count(tensor), value)
        else:
            value = self._supply.master(index).data
        if torch.is_grad_enabled() and tensor.requires_grad:
            value = _Use.apply(tensor, [value])
        order = weights.described[index].memory_format
        return value if order is torch.contiguous_format else value.contiguous(memory_format=order)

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
        if func is F.embedding and (split := self._split(args[1])):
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
