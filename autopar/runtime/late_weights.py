"""Let the weight exchange go on after `optimizer.step()` has returned, under the next forward.

A graph waits for a bucket when it first reads one of its weights. Until then the parameters are of a subclass whose
every use waits for all buckets. Where some other tensor shares their memory, and so could not be made to wait, the
exchange finishes at once.
"""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from autopar.runtime.sharded_tensor import Shard, ShardedTensor
from autopar.runtime.transport import Transfer
from autopar.runtime.world import World
from autopar.torch_private import without_torch_function

_HARMLESS = {"grad", "shape", "dtype", "device", "ndim", "requires_grad", "is_leaf", "_backward_hooks"}
_HARMLESS |= {"_post_accumulate_grad_hooks"}
_PENDING: weakref.WeakSet["Arrivals"] = weakref.WeakSet()


def _wait_for_all() -> None:
    for arrivals in list(_PENDING):
        arrivals.wait()
        _PENDING.discard(arrivals)


class _Arriving(nn.Parameter):
    is_arriving = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", None) not in _HARMLESS:
            _wait_for_all()
            return func(*args, **(kwargs or {}))
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for_all()
        return self.__deepcopy__(memo)


class _ArrivingShard(Shard):
    def __getattribute__(self, name: str) -> Any:
        if name == "local":
            _wait_for_all()
        return object.__getattribute__(self, name)


class Arrivals:
    """One model's weight buckets that are still travelling."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._expected: dict[int, tuple[Transfer, Any]] = {}
        """Per parameter, its bucket's transfer and the object that guards it."""

    def expect(self, transfer: Transfer, parameters: Mapping[int, nn.Parameter | None]) -> None:
        """None stands for a working copy, which only graphs read."""
        _PENDING.add(self)
        for index, parameter in parameters.items():
            guard: Any = parameter.shard if isinstance(parameter, ShardedTensor) else parameter
            self._expected[index] = (transfer, guard)
            if guard is not None:
                guard.__class__ = _ArrivingShard if isinstance(guard, Shard) else _Arriving

    def watch(self) -> None:
        """A process that exits closes its sockets on the peers. Python waits for a thread, so one does gloo's waits."""
        transfers = list({id(each): each for each, _ in self._expected.values()}.values())
        if self._world.backend == "gloo" and transfers:
            works = [(each.works, _Done()) for each in transfers]
            for transfer, (_, done) in zip(transfers, works, strict=True):
                transfer.works = [done]
            threading.Thread(target=_finish, args=(works, self._world.group("shard")), name="autopar weights").start()

    def wait_for(self, parameter: int) -> None:
        if parameter in self._expected:
            transfer, guard = self._expected[parameter]
            transfer.wait(self._world)
            transfer.works = ()
            del self._expected[parameter]
            if guard is not None:
                guard.__class__ = Shard if isinstance(guard, Shard) else nn.Parameter

    def wait(self) -> None:
        for parameter in list(self._expected):
            self.wait_for(parameter)

    def __del__(self) -> None:
        """The parameters may outlive the compiled model."""
        self.wait()


class _Done:
    def __init__(self) -> None:
        self.event = threading.Event()
        self.error: Exception | None = None

    def wait(self) -> None:
        self.event.wait()
        if self.error:
            raise self.error


def _finish(works: list[tuple[Any, _Done]], group: Any) -> None:
    """`group` is passed so that it lives until the end, even if the user has destroyed the process groups."""
    for each, done in works:
        try:
            for work in each:
                work.wait()
        except Exception as error:
            done.error = error
        done.event.set()
