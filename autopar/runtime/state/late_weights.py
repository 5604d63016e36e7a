"""Let the weight exchange go on after `optimizer.step()` has returned, under the next forward.

That is safe for the weights that nobody can reach without us: working copies, and the parts inside sharded tensors.
A plain parameter's memory can be read from C++ unseen, as `torch.tensor(parameter)` does, so it arrives in `step()`.
"""

import threading
from collections.abc import Mapping
from typing import Any

from autopar.runtime.comm.transport import Transfer
from autopar.runtime.comm.world import World
from autopar.runtime.state.sharded_tensor import Shard


class _ArrivingShard(Shard):
    arrivals: "Arrivals"

    def __getattribute__(self, name: str) -> Any:
        if name == "local":
            self.arrivals.wait()
        return object.__getattribute__(self, name)


class Arrivals:
    """One model's weight buckets that are still travelling."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._expected: dict[int, tuple[Transfer, Any]] = {}
        """Per parameter, its bucket's transfer and the shard that must wait for it."""

    def expect(self, transfer: Transfer, shards: Mapping[int, Shard | None]) -> None:
        """None stands for a working copy, which only graphs read."""
        shard: Any
        for index, shard in shards.items():
            self._expected[index] = (transfer, shard)
            if shard:
                shard.__class__, shard.arrivals = _ArrivingShard, self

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
            transfer, shard = self._expected[parameter]
            transfer.wait(self._world)
            transfer.works = ()
            del self._expected[parameter]
            if shard:
                shard.__class__ = Shard
                del shard.arrivals

    def wait(self) -> None:
        for parameter in list(self._expected):
            self.wait_for(parameter)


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
