"""For calls that need every rank, but that scripts written for DDP make on rank 0 alone.

A roll call would wait out the whole timeout and leave its process group broken. Here the ranks count themselves in the
group's store, so one that stays alone can give up early, and training can go on.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch.distributed as dist

from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes
from autopar.runtime.comm.world import World

_PATIENCE_SECONDS = 10.0
"""How long rank 0 waits for a second rank. The others wait longer, since it is rank 0 that logs and evaluates."""
_LONGEST_PAUSE_SECONDS = 0.1
_IS_LOCAL = ContextVar("autopar_local_state_dicts", default=False)


@contextmanager
def local_state_dicts() -> Iterator[None]:
    """Inside, the `state_dict()` of a module or an optimizer has only this rank's parts and talks to no other rank."""
    token = _IS_LOCAL.set(True)
    try:
        yield
    finally:
        _IS_LOCAL.reset(token)


def wants_whole_state(world: World) -> bool:
    return not _IS_LOCAL.get() and not world.is_rehearsal


def meet(world: World, activity: str, way_out: str) -> None:
    """Return once all ranks are here. Otherwise raise, and leave no trace of the attempt."""
    if world.is_rehearsal:
        return
    if not dist.is_initialized():
        raise AutoparError(f"Rank {world.rank} is {activity}, which needs the process group. Destroy that afterwards.")
    store, key = world.group(None).get_group_store(), f"autopar/{world.salt}/{activity}"
    started = time.monotonic()
    with world.guard(activity):
        count = store.add(key, 1)
        complete = count + -count % world.size
        while count < complete:
            present, waited_seconds = count % world.size, time.monotonic() - started
            is_first_alone = world.rank == 0 and present == 1
            gives_up = waited_seconds > world.timeout_seconds or (is_first_alone and waited_seconds > _PATIENCE_SECONDS)
            if gives_up and int(store.compare_set(key, str(count), str(count - 1))) == count - 1:
                raise AutoparError(
                    f"Rank {world.rank} is {activity}, but after {waited_seconds:.0f} seconds only {present} of "
                    f"{world.size} ranks are, and each holds just a part. Make the call on every rank; one of them may "
                    f"then save the result. {way_out}"
                )
            time.sleep(min(0.001 + waited_seconds / 4, _LONGEST_PAUSE_SECONDS))
            count = int(store.get(key))


def check_room(world: World, activity: str, nbytes: int, way_out: str) -> None:
    """Raise on all ranks unless each has that much host memory to spare."""
    is_short = nbytes * world.local_ranks > psutil.virtual_memory().available
    if world.roll_call(activity, None, nbytes, (is_short, 0, 0))[0]:
        raise AutoparError(
            f"Each rank that is {activity} needs {format_bytes(nbytes)} or more of host memory for whole copies, and a "
            f"node lacks that. {way_out}"
        )
