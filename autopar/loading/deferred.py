"""`autopar.deferred`: tensors that behave as CPU tensors but hold only the history of their values.

They report the CPU as their device, since torch, transformers and peft all skip initialisation on the meta device.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autopar.errors import AutoparError
from autopar.loading.history import History, bytes_of, history_of, read, recipe_of, record, storage_of, view_of
from autopar.torch_private import (
    TorchDispatchMode,
    no_torch_function,
    pytree,
    swap_contents,
    with_own_device,
    without_dispatch_modes,
    written_arguments,
)

_CPU, _META = torch.device("cpu"), torch.device("meta")
_DATA: Any = vars(torch.Tensor.__base__)["data"]
_LIVE: weakref.WeakValueDictionary[int, "DeferredTensor"] = weakref.WeakValueDictionary()
_IS_RECORDING = ContextVar("is_recording", default=False)
_UNMAPPED_ADDRESS = 2**62
_READING_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_READING_INDICES = (torch.tensor_split, torch.Tensor.tensor_split)
_SPARSE_FACTORIES = (torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor)


@contextmanager
def deferred() -> Iterator[None]:
    """Build a model without memory for its parameters. `compile` gives them the values that they would have on a CPU.

    Edits of the parameters are remembered, in the block and after it. All other tensors get their values as it ends.
    """
    with recording():
        yield
    if not _IS_RECORDING.get():
        compute_all_but_parameters()


@contextmanager
def recording() -> Iterator[None]:
    """New tensors are deferred."""
    token = _IS_RECORDING.set(True)
    try:
        with _DirectAccess(), _Factories():
            yield
    finally:
        _IS_RECORDING.reset(token)


def refuse_inside_deferred() -> None:
    if _IS_RECORDING.get():
        raise AutoparError("Inside autopar.deferred() no tensor has memory. Compile after the block has ended.")


def has_no_memory(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DeferredTensor) or tensor.is_meta


def compute_all_but_parameters() -> None:
    """Every rank holds buffers and other tensors whole, and they may sit in lists or objects that nothing can find."""
    for history, tensors in _sharing().items():
        if not history.is_compiled and not any(isinstance(each, nn.Parameter) for each in tensors):
            _compute(tensors)


def _sharing() -> dict[History, list["DeferredTensor"]]:
    groups: dict[History, list[DeferredTensor]] = {}
    for tensor in list(_LIVE.values()):
        groups.setdefault(history_of(tensor), []).append(tensor)
    return groups


def _compute(tensors: list["DeferredTensor"]) -> None:
    """Turn the tensors of one storage into plain ones that share it."""
    storage = replace(recipe_of(tensors[0]), view=bytes_of(tensors[0])).value().untyped_storage()
    with without_dispatch_modes():
        for tensor in tensors:
            _become(tensor, view_of(tensor).of(storage))


def _become(tensor: Any, real: torch.Tensor) -> None:
    kind = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
    with without_dispatch_modes():
        swap_contents(tensor, real.data.requires_grad_(tensor.requires_grad))
    del _LIVE[id(tensor)]
    vars(tensor).pop("_is_param", None)
    tensor.__class__ = kind


class DeferredTensor(torch.Tensor):
    """A meta tensor underneath. As a parameter it keeps this class, as every tensor subclass does."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, torch.Tensor) and not has_no_memory(value):
            _become(self, value)
        else:
            _DATA.__set__(self, value)

    def tolist(self) -> Any:
        return read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with without_dispatch_modes():
            array = read(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # It is a copy, so an edit would be lost.
        return array

    def apply_(self, callable: Any) -> torch.Tensor:
        return self.copy_(read(self).apply_(callable))

    def data_ptr(self) -> int:
        """Libraries compare addresses to find tied weights."""
        return _UNMAPPED_ADDRESS + (history_of(self).serial << 36) + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AutoparError(
            "A tensor made in autopar.deferred() has no storage before compile. Use tensor ops on it, or make it "
            "before the block."
        )

    __dlpack__ = untyped_storage

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.data.clone(), self.requires_grad)
        history = history_of(self)
        if history not in memo:  # Copies of views share a storage again.
            with without_dispatch_modes():
                memo[history] = _wrap(bytes_of(self).of(storage_of(self))).clone()
        with without_dispatch_modes():
            copy = _wrap(view_of(self).of(storage_of(memo[history])))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with without_dispatch_modes():
            value = read(self).requires_grad_(self.requires_grad)
        return (nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value).__reduce_ex__(
            protocol
        )

    def __format__(self, specification: str) -> str:
        return format(self.item() if self.ndim == 0 else repr(self), specification)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, deferred=True)"


def _wrap(meta: torch.Tensor) -> DeferredTensor:
    tensor = with_own_device(DeferredTensor, meta, _CPU)
    _LIVE[id(tensor)] = tensor
    return tensor


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        if any(isinstance(each, DeferredTensor) for each in tensors) or _is_factory(tensors, kwargs):
            return _dispatch(func, args, kwargs)
        return func(*args, **kwargs)


class _DirectAccess(TorchFunctionMode):
    """Calls that go to a tensor's memory without an op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA.__set__ and isinstance(args[1], DeferredTensor) and not has_no_memory(args[0]):
            # The plain tensor needs memory, which the deferred one then shares.
            _compute(_sharing()[history_of(args[1])])
        elif func in _READING_LISTS:
            args = [_values(each) if isinstance(each, list | tuple) else each for each in args]
        elif func in _READING_INDICES:
            args = [args[0], *_values(args[1:])]
        elif func in _SPARSE_FACTORIES:
            args = _values(args)
        return func(*args, **(kwargs or {}))


def _values(tree: Any) -> Any:
    return pytree.tree_map_only(DeferredTensor, read, tree)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_factory(tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """`to_empty` is one too: it takes only shapes from its meta tensors."""
    return kwargs.get("device") not in (None, _META) and all(each.is_meta for each in tensors)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is torch.ops.prim.device.default:
        return _CPU
    if func.namespace == "c10d" and func.overloadpacket.__name__ != "barrier":
        raise AutoparError("Tensors made in autopar.deferred() cannot be sent. compile gives all ranks rank 0's.")
    if func.overloadpacket is torch.ops.aten.set_ and len(args) > 1 and not _are_deferred(args[:2]):
        raise AutoparError("set_ cannot join a tensor made in autopar.deferred() to another one. Assign to .data.")
    originals: dict[int, torch.Tensor] = {}

    def as_meta(tensor: torch.Tensor) -> torch.Tensor:
        is_deferred = isinstance(tensor, DeferredTensor)
        meta = view_of(tensor).of(storage_of(tensor)) if is_deferred else torch.empty_like(tensor, device=_META)
        originals[id(meta)] = tensor
        return meta

    arguments = pytree.tree_map_only(torch.Tensor, as_meta, (args, kwargs))
    if "pin_memory" in kwargs:
        arguments[1]["pin_memory"] = False
    written = _written(func, *arguments)
    plain = {key: each for key, each in originals.items() if not isinstance(each, DeferredTensor)}
    if func.namespace == "c10d" or any(id(each) in plain and not plain[id(each)].is_meta for each in written):
        return _run_now(func, args, kwargs)
    try:
        meta_args, meta_kwargs = pytree.tree_map(_for_meta_kernels, arguments)
        out = func(*meta_args, **meta_kwargs)
    except Exception:
        # The op needs values, or has no meta kernel. Or it is wrong, and then the CPU's own error is the one to show.
        return _run_now(func, args, kwargs)
    takes_meta = any(each.is_meta for each in plain.values()) and not _is_factory(_tensors((args, kwargs)), kwargs)
    if kwargs.get("device") == _META or (takes_meta and all(id(each) in plain for each in written)):
        return pytree.tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), out)
    if takes_meta or not all(map(_can_be_deferred, _tensors(out))) or (not originals and not _has_elements(out)):
        return _run_now(func, args, kwargs)
    if torch.Tag.inplace_view not in func.tags:
        record(func, arguments, {key: each for key, each in plain.items() if not each.is_meta}, written, out)
    for meta in written:
        if view_of(meta) != view_of(originals[id(meta)]):
            _DATA.__set__(originals[id(meta)], _wrap(meta))
    return pytree.tree_map_only(
        torch.Tensor, lambda each: originals[id(each)] if id(each) in originals else _wrap(each), out
    )


def _are_deferred(values: Any) -> bool:
    return all(isinstance(each, DeferredTensor) for each in values)


def _can_be_deferred(meta: torch.Tensor) -> bool:
    return meta.layout is torch.strided and not meta.is_neg() and not meta.is_quantized


def _has_elements(out: Any) -> bool:
    """Torch builds on an empty tensor when it unpickles one, and so do lazy modules."""
    return any(each.numel() for each in _tensors(out))


def _for_meta_kernels(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return _META
    return None if isinstance(argument, torch.Generator) else argument


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    # Its schema does not say that it updates the running statistics.
    if func is torch.ops.aten.native_batch_norm.default and args[5]:
        return _tensors(args[3:5])
    return _tensors(written_arguments(func, args, kwargs))


def _run_now(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """On the present values, with plain results."""
    originals: dict[int, torch.Tensor] = {}

    def value_of(tensor: DeferredTensor) -> torch.Tensor:
        value = read(tensor)
        originals[id(value)] = tensor
        return value

    args, kwargs = pytree.tree_map_only(DeferredTensor, value_of, (args, kwargs))
    out = func(*args, **kwargs)
    edited = {id(each): each for each in _written(func, args, kwargs) if id(each) in originals}
    for key, value in edited.items():
        if originals[key].shape != value.shape:
            _dispatch(torch.ops.aten.resize_.default, (originals[key], value.shape), {})
        _dispatch(torch.ops.aten.copy_.default, (originals[key], value), {})
    return pytree.tree_map_only(torch.Tensor, lambda each: originals[id(each)] if id(each) in edited else each, out)
