"""Hold gloo to NCCL's rules, and have autopar emit the collectives that it would for NCCL.

Gloo forgives much that corrupts or hangs a job on GPUs. On a group that was asked for as NCCL:

- A call's outputs are NaN from its start until its `wait`.
- A buffer that changes between the two is an error.
- A rank's calls run one at a time, in the order of their starts, whatever their groups. A send blocks until it is
  received, unless both are in batches.
- The ranks of a call must agree on its kind, size, dtype, root and reduction.
- Tags, strided buffers and types that NCCL lacks are refused, as is a first call that leaves ranks out of a batch.

`pytest --nccl-rules` runs every test's ranks this way, and so does importing a test into this folder.
"""

import inspect
import queue
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as gloo

from autopar.runtime.comm.world import World

_POISON = 0xFF
"""As every byte of a float of any width, a NaN."""
_LABEL_BYTES = 160
_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)
_COLLECTIVES = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_gather_single": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
"""By its name in `torch.distributed`, a collective's kind."""
_UNCHECKED = ("send", "recv", "gather", "scatter", "all_gather", "reduce_scatter", "all_to_all")


class BrokenRule(AssertionError):
    """Under NCCL this would hang, fail or give wrong numbers."""


@dataclass(frozen=True)
class Issued:
    """A collective, or one send or receive, as this rank started it."""

    kind: str
    ranks: tuple[int, ...]
    """The group, or the one peer."""
    nbytes: int
    """Of the whole buffer."""


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose edits autograd does not count, as it does not count a kernel's."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Work:
    """A call in flight. Gloo works on copies, which reach the caller's buffers in `wait`."""

    def __init__(self, label: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self.label, self.future = label, Future()
        self._buffers = [*inputs, *outputs]
        for each in self._buffers:
            if not each.is_contiguous() or each.dtype not in _DTYPES:
                raise BrokenRule(f"{label}: NCCL takes no {each.dtype} buffer with strides {each.stride()}.")
        self.copies = {id(each): each.detach().clone() for each in self._buffers}
        self._outputs = outputs
        for each in outputs:
            _bytes(each).fill_(_POISON)
        # A gather in place leaves this rank's own share readable.
        for each in inputs:
            if not any(each is output for output in outputs):
                _bytes(each).copy_(_bytes(self.copies[id(each)]))
        self._checksums = self._checksum()

    def _checksum(self) -> list[int]:
        return [zlib.crc32(_bytes(each).numpy()) for each in self._buffers]

    def wait(self, timeout: Any = None) -> bool:
        self.future.result()
        if self._checksum() != self._checksums:
            raise BrokenRule(f"A buffer of {self.label} was changed while it was in flight.")
        for each in self._outputs:
            _bytes(each).copy_(_bytes(self.copies[id(each)]))
        self._buffers, self._outputs, self._checksums, self.copies = [], [], [], {}
        return True


def _encoded(label: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(label.encode().ljust(_LABEL_BYTES)), dtype=torch.uint8)


def _require_same(label: str, rank: int, theirs: torch.Tensor) -> None:
    if (other := theirs.numpy().tobytes().decode().strip()) != label:
        raise BrokenRule(f"Rank {dist.get_rank()} is in {label} where rank {rank} is in {other}.")


@dataclass
class Rules:
    """One rank's NCCL: its groups, and the thread that stands for the GPU."""

    issued: list[Issued] = field(default_factory=list)
    groups: set[Any] = field(default_factory=set)
    _used: set[Any] = field(default_factory=set)
    _jobs: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)

    def serve(self) -> None:
        failure = None
        while job := self._jobs.get():
            try:
                if failure is None:
                    job[1]()
            except Exception as error:
                failure = error
            future = job[0]
            del job  # It holds the call's buffers.
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)

    def stop(self) -> None:
        self._jobs.put(None)

    def new_group(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(gloo.new_group).bind(*args, **kwargs)
        is_nccl = call.arguments.get("backend") == "nccl"
        if is_nccl:
            call.arguments["backend"] = "gloo"
        group = gloo.new_group(*call.args, **call.kwargs)
        if is_nccl and isinstance(group, dist.ProcessGroup):
            self.groups.add(group)
        return group

    def collective(self, kind: str, function: Callable, arguments: dict[str, Any]) -> _Work | None:
        group, reduction = arguments["group"], arguments.get("op")
        ranks = tuple(dist.get_process_group_ranks(group))
        tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
        whole, root = max(tensors, key=torch.numel), arguments.get("src", arguments.get("dst"))
        label = f"{kind}({whole.numel()} x {whole.dtype}, root {root}, {reduction})"
        if kind == "all_to_all":
            label = f"{kind}(rows of {list(whole.shape[1:])} x {whole.dtype})"
        if reduction in _BITWISE:
            raise BrokenRule(f"{label}: NCCL has no bitwise reductions.")
        is_root = root == dist.get_rank()
        only_reads = (kind == "broadcast" and is_root) or (kind == "reduce" and not is_root)
        work = _Work(label, tensors[-1:], [] if only_reads else tensors[:1])
        copied = {name: work.copies.get(id(each), each) for name, each in arguments.items()}

        def run() -> None:
            labels = [_encoded("") for _ in ranks]
            gloo.all_gather(labels, _encoded(label), group)
            for rank, theirs in zip(ranks, labels, strict=True):
                _require_same(label, rank, theirs)
            if kind == "all_to_all":
                sent = torch.tensor(arguments["input_split_sizes"])
                gloo.all_to_all_single(arriving := torch.empty_like(sent), sent, group=group)
                if arriving.tolist() != list(arguments["output_split_sizes"]):
                    raise BrokenRule(f"{label}: the ranks send {arriving.tolist()} rows, which are not those expected.")
            function(**copied | {"async_op": False})

        self._used.add(group)
        self.issued.append(Issued(kind, ranks, whole.nbytes))
        self._jobs.put((work.future, run))
        if arguments["async_op"]:
            return work
        work.wait()
        return None

    def batch(self, transfers: list[dist.P2POp]) -> list[Any]:
        group = transfers[0].group
        if group not in self.groups:
            return gloo.batch_isend_irecv(transfers)
        if group not in self._used and dist.get_world_size(group) > 2:
            raise BrokenRule("A batch of sends is this group's first call, which NCCL needs from all of its ranks.")
        return [self._transfer(transfers)]

    def single(self, function: Callable, arguments: dict[str, Any]) -> _Work:
        peer = arguments.get("dst", arguments.get("src"))
        return self._transfer([gloo.P2POp(function, arguments["tensor"], peer, arguments["group"], arguments["tag"])])

    def _transfer(self, transfers: list[dist.P2POp]) -> _Work:
        if any(each.tag for each in transfers):
            raise BrokenRule("NCCL has no tags: it pairs sends with receives by their order.")
        sends = [each for each in transfers if each.op is gloo.isend]
        receives = [each for each in transfers if each.op is gloo.irecv]
        name = f"a transfer with ranks {sorted({each.peer for each in transfers})}"
        work = _Work(name, [each.tensor for each in sends], [each.tensor for each in receives])
        copies = work.copies

        def label(tensor: torch.Tensor) -> str:
            return f"a transfer of {tensor.numel()} x {tensor.dtype}"

        def run() -> None:
            started = []
            for each in sends:
                started.append(gloo.isend(_encoded(label(each.tensor)), each.peer, each.group, 1))
                started.append(gloo.isend(copies[id(each.tensor)], each.peer, each.group))
            for each in receives:
                gloo.recv(theirs := _encoded(""), each.peer, each.group, 1)
                _require_same(label(each.tensor), each.peer, theirs)
                started.append(gloo.irecv(copies[id(each.tensor)], each.peer, each.group))
            for each in started:
                each.wait()

        self.issued += [Issued("send", (each.peer,), each.tensor.nbytes) for each in sends]
        self.issued += [Issued("receive", (each.peer,), each.tensor.nbytes) for each in receives]
        self._jobs.put((work.future, run))
        return work


def _on_nccl_groups(rules: Rules, name: str, handler: Callable) -> Any:
    """Send the calls of a function of `torch.distributed` on NCCL's groups to `handler`."""
    function = getattr(gloo, name)
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.arguments["group"] in rules.groups:
            return handler(function, bound.arguments)
        return function(*args, **kwargs)

    return mock.patch.object(dist, name, call)


def _refuse(function: Callable, arguments: dict[str, Any]) -> None:
    raise NotImplementedError(f"{__name__} has no rules for {function.__name__} yet. Add them.")


def _transfer_op(op: Callable, *args: Any, **kwargs: Any) -> dist.P2POp:
    """Torch knows its sends and receives by identity."""
    return gloo.P2POp(getattr(gloo, op.__name__), *args, **kwargs)


_ACTIVE: list[Rules] = []


@contextmanager
def nccl_rules() -> Iterator[Rules]:
    """Models that are compiled inside take their backend for NCCL. Nested uses share the outer one's rules."""
    if _ACTIVE:
        yield _ACTIVE[0]
        return
    rules = Rules()
    handlers = {name: partial(rules.collective, kind) for name, kind in _COLLECTIVES.items() if hasattr(gloo, name)}
    handlers |= dict.fromkeys(("isend", "irecv"), rules.single) | dict.fromkeys(_UNCHECKED, _refuse)
    backend = property(lambda world: "nccl", lambda world, chosen: None)
    gpu = threading.Thread(target=rules.serve, daemon=True)
    with ExitStack() as stack:
        for name, handler in handlers.items():
            stack.enter_context(_on_nccl_groups(rules, name, handler))
        stack.enter_context(
            mock.patch.multiple(dist, new_group=rules.new_group, batch_isend_irecv=rules.batch, P2POp=_transfer_op)
        )
        stack.enter_context(mock.patch.object(World, "backend", backend, create=True))
        _ACTIVE.append(rules)
        stack.callback(_ACTIVE.clear)
        gpu.start()
        stack.callback(rules.stop)
        yield rules
    gpu.join()  # The peers may still need a call that this rank has not waited for.


def _call_under_rules(function: Callable, args: Any, kwargs: Any) -> Any:
    with nccl_rules():
        return function(*args, **kwargs)


class UnderNcclRules:
    """A rank pool whose ranks keep NCCL's rules."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.stop = pool.stop

    def run(self, world_size: int, function: Callable, /, *args: Any, deadline: float = 120, **kwargs: Any) -> list:
        __tracebackhide__ = True
        return self._pool.run(world_size, _call_under_rules, function, args, kwargs, deadline=deadline)
