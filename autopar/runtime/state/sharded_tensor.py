"""The tensors that users see where a rank holds only a part: the original shape over local storage.

Elementwise ops stay local, norms are global, and everything else gathers the tensor, which all ranks must do
together. Graphs and optimizers never see these; they work on the plain local tensors.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from autopar.errors import AutoparError
from autopar.runtime.comm.meeting import meet
from autopar.runtime.offload.store import has_disk_stores, release
from autopar.runtime.state.placement import Placement
from autopar.torch_private import (
    allow_foreach,
    no_torch_function,
    pytree,
    returns_something,
    without_torch_function,
    wrapper_tensor,
    written_arguments,
)

aten = torch.ops.aten
_LOCAL = {"copy_", "fill_", "zero_", "empty_like", "zeros_like", "ones_like", "full_like", "masked_fill_"}
_LOCAL |= {"lerp_", "clamp_", "nan_to_num_", "clamp_min_", "clamp_max_", "eq", "ne"}
_CONSTANT = {"detach", "empty_like", "zeros_like", "ones_like", "full_like"}
_CLIPPING = (aten._foreach_norm.Scalar, aten._foreach_mul_.Tensor)
_VERSIONS = itertools.count()
WAYS_TO_SAVE = "Call autopar.save or the compiled model's save_pretrained, or save autopar.full_state_dict(model)."
SERVERS: dict[int, Callable[[Any, Any, Any], Any]] = {}
"""By a parameter's id, what runs the ops on it while the model runs eagerly."""


def server_of(args: Iterable[Any], kwargs: dict[str, Any]) -> Callable[[Any, Any, Any], Any] | None:
    for each in (*args, *kwargs.values()) if SERVERS else ():
        if server := server_of(each, {}) if isinstance(each, list | tuple) else SERVERS.get(id(each)):
            return server
    return None


class Family(Protocol):
    """The gradients of one model."""

    def settle(self) -> None: ...

    def shards(self) -> list["Shard"]: ...


@dataclass(eq=False)
class Shard:
    """What a sharded tensor and its aliases (`.data`, `.detach()`) have in common."""

    local: torch.Tensor
    placement: Placement
    family: weakref.ref[Family] | None = None
    """Weak, since the collector does not see through `.grad` and would never free a model that has gradients."""
    unreduced: bool = False
    """Whether `local` is this rank's whole contribution to a gradient whose reduction `no_sync` put off."""
    norms: dict[float, torch.Tensor] = field(default_factory=dict)
    version: int = field(default_factory=_VERSIONS.__next__)
    """New after each edit, and never that of another shard."""

    def touch(self) -> None:
        self.norms.clear()
        self.version = next(_VERSIONS)

    def settled(self) -> torch.Tensor:
        if self.unreduced and self.family and (family := self.family()):
            family.settle()
        if self.unreduced:
            raise AutoparError(
                f"This {self.placement.name} was discarded before it was reduced. Read it outside no_sync."
            )
        return self.local

    def whole(self) -> torch.Tensor:
        whole = self.placement.gather(self.settled())
        release(self.local)
        return whole

    def norm(self, order: float) -> torch.Tensor:
        """Clipping may ask for one gradient's norm after another, so the first request computes them all at once."""
        self.settled()
        if order not in self.norms:
            family = alive.shards() if self.family and (alive := self.family()) else []
            shards = [each for each in family if order not in each.norms] if self in family else [self]
            for shard, norm in zip(shards, _norms(shards, order), strict=True):
                shard.norms[order] = norm
        return self.norms[order].clone()


def _in_turns(parts: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """All at once, unless they may lie in a mapped file. Then the pages of each go before the next is read."""
    if not has_disk_stores():
        yield parts
        return
    for each in parts:
        yield [each]
        release(each)


@lru_cache(maxsize=64, typed=True)
def _constant(device: torch.device, values: tuple[Any, ...], first: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def _on(device: torch.device, values: tuple[Any, ...]) -> torch.Tensor:
    """Kept between steps, since a copy to a GPU makes the host wait for all that the GPU has queued."""
    return _constant(device, values, values[0])


def _norms(shards: list[Shard], order: float) -> torch.Tensor:
    world, is_max = shards[0].placement.world, order == float("inf")
    values = torch.zeros(len(shards), dtype=torch.float64, device=world.device)
    here: dict[Any, dict[int, torch.Tensor]] = {}
    for position, local in enumerate(shard.local for shard in shards):
        if local.numel():
            here.setdefault((local.dtype, local.device), {})[position] = local
    for (dtype, _), alike in here.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = [norm for some in _in_turns(list(alike.values())) for norm in aten._foreach_norm(some, order, wide)]
        values.index_copy_(0, _on(world.device, tuple(alike)), torch.stack(norms).to(values))
    # A maximum over ranks may drop a NaN, so each value travels with a flag for that.
    values = torch.stack((values.nan_to_num(0.0, float("inf")), values.isnan().double())) if is_max else values**order
    for axis in sorted({axis for shard in shards for axis in shard.placement.axes}):
        world.roll_call("computing the norm of sharded tensors", axis, [each.placement.name for each in shards])
        counted = tuple(each.placement.counts(axis) for each in shards)
        values = values if all(counted) else values.where(_on(world.device, counted), 0.0)
        world.all_reduce(values, axis, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM)
    return values[0].masked_fill(values[1] > 0, float("nan")) if is_max else values ** (1 / order)


class _NeedsWhole(Exception):
    """Autograd is recording an op on a sharded parameter."""


class _Gathering(torch.Tensor):
    """A tensor without storage of its own, whose value can be gathered."""

    __torch_function__ = no_torch_function

    def whole(self) -> torch.Tensor:
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor on the CPU. A refusal would come too late: `torch.save` has emptied its file."""
        whole = _host_copy(self)
        if whole is None:
            placement = _source(self)[0].placement
            if placement.axes:
                meet(placement.world, "pickling a sharded tensor", WAYS_TO_SAVE)
            whole = self.whole().cpu()
        if isinstance(self, ShardedParameter):
            whole = torch.nn.Parameter(whole, self.requires_grad)
        return whole.__reduce_ex__(protocol)

    def untyped_storage(self) -> NoReturn:
        raise AutoparError(f"A sharded tensor holds one rank's part only. {WAYS_TO_SAVE}")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


class ShardedTensor(_Gathering):
    shard: Shard
    host_copy: tuple[int, torch.Tensor] | None = None
    """A version of the shard and the whole value then, with which one rank can save this tensor alone."""

    @staticmethod
    def __new__(cls: type, shard: Shard) -> Any:
        tensor = wrapper_tensor(cls, shard.placement.shape, shard.local.dtype, shard.local.device)
        tensor.shard = shard
        return tensor

    def whole(self) -> torch.Tensor:
        return self.shard.whole()

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return _with_host_copy(ShardedTensor(self.shard), self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        placement = self.shard.placement
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise AutoparError(
                f"{placement.name} is sharded and keeps its shape, dtype and device. Change them before compile."
            )
        if isinstance(value, ShardedTensor) and value.shard.placement is placement and not self.shard.family:
            value.shard.settled()
            self.shard = value.shard  # A later edit through `value` is an edit of this tensor.
            return
        same = isinstance(value, ShardedTensor) and value.shard.placement.key == placement.key
        local = local_part(value, placement)
        self.shard = Shard(local if same else local.detach().clone(), placement, self.shard.family)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _with_host_copy(ShardedTensor(Shard(self.shard.settled().clone(), self.shard.placement)), self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.shard.placement.name}, shape={tuple(self.shape)}, local={self.shard.local!r})"


allow_foreach(ShardedTensor)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(tensor, ShardedTensor) or tensor.host_copy is None:
        return None
    version, whole = tensor.host_copy
    return whole if version == tensor.shard.version else None


def _with_host_copy(tensor: ShardedTensor, source: torch.Tensor) -> ShardedTensor:
    """For an alias, a copy or a cast of `source`."""
    if (whole := _host_copy(source)) is not None:
        is_alias = tensor.shard is _source(source)[0]
        tensor.host_copy = (tensor.shard.version, whole.to(tensor.dtype, copy=not is_alias))
    return tensor


def _direct(name: str) -> Any:
    attribute = getattr(torch.Tensor, name)

    def read(tensor: torch.Tensor) -> Any:
        with without_torch_function():
            return attribute.__get__(tensor)

    def write(tensor: torch.Tensor, value: Any) -> None:
        with without_torch_function():
            attribute.__set__(tensor, value)

    return property(read, write, lambda tensor: write(tensor, None))


class ShardedParameter(ShardedTensor):
    """Used in a differentiable expression outside the model, it is gathered first, so its gradient is whole too."""

    _is_param = True
    # Each step reads these of every parameter several times, and they need not pass through `__torch_function__`.
    grad, requires_grad = _direct("grad"), _direct("requires_grad")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_torch_function():
            if server := server_of(args, kwargs or {}):
                return server(func, args, kwargs or {})
            try:
                return func(*args, **(kwargs or {}))
            except _NeedsWhole:
                args, kwargs = pytree.tree_map_only(ShardedParameter, _Gather.apply, (args, kwargs or {}))
                return func(*args, **kwargs)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: ShardedParameter) -> torch.Tensor:
        return parameter.whole()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return gradient


class ShardedView(_Gathering):
    """A view of a sharded tensor. Each use gathers the base anew, so it is never stale and an edit is never lost."""

    base: Shard
    chain: Callable[[torch.Tensor], torch.Tensor]

    @staticmethod
    def __new__(cls: type, base: Shard, select: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor) -> Any:
        view = wrapper_tensor(cls, like.shape, like.dtype, base.local.device)
        view.base, view.chain = base, select
        return view

    def whole(self) -> torch.Tensor:
        return self.chain(self.base.whole())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedView({self.base.placement.name}, shape={tuple(self.shape)})"


def local_part(tensor: torch.Tensor, placement: Placement) -> torch.Tensor:
    """What `placement` gives this rank of a tensor, be it plain or sharded in any way."""
    if isinstance(tensor, ShardedTensor) and tensor.shard.placement.key == placement.key:
        return tensor.shard.settled()
    return placement.take(tensor.whole() if isinstance(tensor, _Gathering) else tensor)


def _source(tensor: Any) -> tuple[Shard, Callable[[torch.Tensor], torch.Tensor]]:
    return (tensor.base, tensor.chain) if isinstance(tensor, ShardedView) else (tensor.shard, lambda whole: whole)


def _clip(func: Any, tensors: list[torch.Tensor], operand: Any = 2, dtype: Any = None) -> Any:
    """The two ops of `clip_grad_norm_`, without a dispatch per tensor. NotImplemented for what they do not cover."""
    if not all(type(each) in (ShardedTensor, torch.Tensor) and not each.requires_grad for each in tensors):
        return NotImplemented
    shards = [each.shard if isinstance(each, ShardedTensor) else None for each in tensors]
    if func is aten._foreach_norm.Scalar:
        if dtype or operand <= 0:
            return NotImplemented
        sharded = list(filter(None, shards))
        for shard in sharded:
            shard.settled()
        kinds = {(shard.placement.world, shard.local.dtype) for shard in sharded}
        if len(kinds) > 1:
            return NotImplemented
        norms = iter(_norms(sharded, float(operand)).to(sharded[0].local.dtype.to_real()).unbind() if sharded else ())
        return [
            next(norms) if shard else torch.linalg.vector_norm(each, operand)
            for each, shard in zip(tensors, shards, strict=True)
        ]
    if type(operand) is not torch.Tensor:
        return NotImplemented
    parts = [shard.settled() if shard else each for each, shard in zip(tensors, shards, strict=True)]
    for some in _in_turns([each for each in parts if each.numel()]):
        if some:
            func(some, operand)
    for shard in filter(None, shards):
        shard.touch()
    return None


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _CLIPPING and (out := _clip(func, *args, **kwargs)) is not NotImplemented:
        return out
    name, first = func.overloadpacket.__name__, args[0]
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name.startswith("new_"):
        return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
    if (
        name not in _CONSTANT
        and torch.is_grad_enabled()
        and any(isinstance(t, ShardedParameter) and t.requires_grad for t in tensors)
    ):
        raise _NeedsWhole
    if isinstance(first, ShardedTensor):
        if name in ("detach", "alias"):
            return _with_host_copy(ShardedTensor(first.shard), first)
        if name in ("clone", "_to_copy"):
            return _with_host_copy(_locally(func, args, kwargs, first.shard.placement, []), first)
        if name == "zero_" and first.shard.unreduced:
            first.shard.local.zero_()
            return first
        if name == "linalg_vector_norm" and len(args) <= 2 and (order := float(args[1] if args[1:] else 2)) > 0:
            return first.shard.norm(order).to(kwargs.get("dtype") or first.dtype.to_real())
    if name.startswith("_foreach_"):
        return _one_by_one(func, name, args, kwargs)
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(*args)
    if func.is_view:
        return _view(func, args, kwargs)
    written = written_arguments(func, args, kwargs)
    lead = next((each for each in written or tensors if isinstance(each, ShardedTensor)), None)
    elementwise = torch.Tag.pointwise in func.tags or name in _LOCAL
    if elementwise and lead is not None and torch.broadcast_shapes(*(each.shape for each in tensors)) == lead.shape:
        whole = _on_host_copies(func, args, kwargs, written)
        out = _locally(func, args, kwargs, lead.shard.placement, written)
        if whole is not None and isinstance(out, ShardedTensor):
            out.host_copy = (out.shard.version, whole)
        return out
    return _gathered(func, args, kwargs, written)


def _on_host_copies(func: Any, args: Any, kwargs: Any, written: list[Any]) -> torch.Tensor | None:
    """So that one rank can save a moving average of state dicts, as it can save each of them."""
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    has_copies = all(_host_copy(each) is not None for each in tensors if isinstance(each, _Gathering))
    if not has_copies or torch.Tag.nondeterministic_seeded in func.tags:
        return None

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        whole = _host_copy(tensor)
        return (tensor if whole is None else whole).to("cpu", copy=any(tensor is each for each in written))

    args, kwargs = pytree.tree_map_only(torch.Tensor, on_host, (args, kwargs))
    return func(*args, **kwargs)


def _locally(func: Any, args: Any, kwargs: Any, placement: Placement, written: list[Any]) -> Any:
    def part(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.ndim == 0 and not isinstance(tensor, _Gathering) else local_part(tensor, placement)

    args, kwargs = pytree.tree_map_only(torch.Tensor, part, (args, kwargs))
    out = func(*args, **kwargs)
    for each in pytree.tree_leaves((args, kwargs)):
        if type(each) is torch.Tensor:
            release(each)
    if not written:
        return pytree.tree_map_only(torch.Tensor, lambda local: ShardedTensor(Shard(local, placement)), out)
    written[0].shard.touch()
    return written[0]


def _gathered(func: Any, args: Any, kwargs: Any, written: list[Any]) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise AutoparError(f"{func} would change the shape or the storage of a sharded tensor. Do that before compile.")
    wholes: dict[Shard, torch.Tensor] = {}

    def whole(tensor: _Gathering) -> torch.Tensor:
        shard, select = _source(tensor)
        if shard not in wholes:
            wholes[shard] = shard.whole()
        return select(wholes[shard])

    args, kwargs = pytree.tree_map_only(_Gathering, whole, (args, kwargs))
    out = func(*args, **kwargs)
    for shard, _ in (_source(each) for each in written if isinstance(each, _Gathering)):
        shard.local.copy_(shard.placement.take(wholes[shard]))
        shard.touch()
    return written[0] if written and isinstance(out, torch.Tensor) else out


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, select = _source(args[0])

    def apply(whole: torch.Tensor) -> Any:
        return func(select(whole), *args[1:], **kwargs)

    likes = apply(torch.empty(base.placement.shape, dtype=base.local.dtype, device="meta"))
    if isinstance(likes, torch.Tensor):
        return ShardedView(base, apply, likes)
    return [ShardedView(base, lambda whole, index=index: apply(whole)[index], like) for index, like in enumerate(likes)]  # type: ignore[misc]


def _one_by_one(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    stem = name.removeprefix("_foreach_")
    op = aten.linalg_vector_norm if stem == "norm" else getattr(aten, stem)
    results = []
    for index in range(len(args[0])):
        own = [each[index] if isinstance(each, list | tuple) else each for each in args]
        keywords = {"value": own.pop()} if stem.startswith("addc") and len(own) == 4 else kwargs
        results.append(op(*own, **keywords))
    return results if returns_something(func) else None


def _unscale(gradients: list[Any], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """GradScaler's overflow check. Each rank sees only its own part, so the verdict is shared."""
    shards = [each.shard for each in gradients if isinstance(each, ShardedTensor)]
    parts = [each.shard.settled() if isinstance(each, ShardedTensor) else each for each in gradients]
    for some in [[each] for each in parts] if found_inf.is_cpu else [parts]:
        aten._amp_foreach_non_finite_check_and_unscale_(some, found_inf, inverse_scale)
        release(some[0].data)
    for shard in shards:
        shard.touch()
    for world in dict.fromkeys(shard.placement.world for shard in shards):
        world.roll_call("checking gradients for overflow")
        verdict = found_inf.to(world.device)
        world.all_reduce(verdict, None, dist.ReduceOp.MAX)
        found_inf.copy_(verdict)
