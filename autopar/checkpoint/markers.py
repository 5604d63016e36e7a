"""How the ranks finish a background save: by renaming a file each.

No process group is involved, so nothing can interleave with training, and the script may destroy its group while a
save is under way. A rename needs no space, so it also reports a full disk.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autopar.checkpoint import folder, manifest
from autopar.errors import CheckpointError, OutOfStepError
from autopar.runtime.world import World

_LONGEST_PAUSE_SECONDS = 0.5


def marker(data: Path, rank: int, state: str) -> Path:
    return data / f"rank-{rank}.{state}"


def write_and_commit(data: Path, world: World, write: Callable[[], Any], contents: dict[str, Any]) -> None:
    own = marker(data, world.rank, "writing")
    reports = [marker(data, rank, "written") for rank in range(world.size)]
    try:
        with folder.writing(data.parent):
            own.write_text(json.dumps(write()))
            own = own.rename(reports[world.rank])
            if world.rank == 0:
                _await(data, world, lambda: all(each.exists() for each in reports))
                folder.commit(data, contents, [json.loads(each.read_text()) for each in reports])
            else:
                _await(data, world, lambda: folder.is_committed(data))
    except BaseException as error:
        # Once this rank has reported, rank 0 may yet commit, so the data must stay.
        if world.rank == 0 or own != reports[world.rank]:
            _give_up(data, world.rank, own, error)
        raise
    # The checkpoint is complete. Rank 0 waits until all have seen that, since its caller may go on to move the folder.
    with suppress(OSError, OutOfStepError):
        own.unlink()
        if world.rank == 0:
            _await(data, world, lambda: not any(each.exists() for each in reports))


def _give_up(data: Path, rank: int, own: Path, error: BaseException) -> None:
    cause = getattr(error.__cause__, "strerror", None) or str(error) or type(error).__name__
    with suppress(OSError):
        if not folder.is_committed(data):
            own.rename(
                marker(data, rank, "failed " + cause.replace("/", "|").encode("ascii", "replace").decode()[:200])
            )
            (data / manifest.data_file(rank)).unlink()


def _await(data: Path, world: World, is_ready: Callable[[], bool]) -> None:
    """A slow disk is no failure: the timeout counts from the last change in the folder."""
    seen, since, pause = None, time.monotonic(), 0.002
    while not is_ready():
        names = sorted(os.listdir(data))
        for name in names:
            rank, failed, cause = name.removeprefix("rank-").partition(".failed ")
            if failed:
                raise CheckpointError(
                    f"Rank {rank} could not write to {data.parent}: {cause}. Fix that and save again."
                )
        with suppress(FileNotFoundError):
            if (sizes := [(name, (data / name).stat().st_size) for name in names]) != seen:
                seen, since = sizes, time.monotonic()
        if time.monotonic() - since > world.timeout_seconds:
            late = [rank for rank in range(world.size) if marker(data, rank, "writing").name in names] or [0]
            raise OutOfStepError(
                f"Ranks {late} have exited or wrote nothing to {data.parent} for timeout={world.timeout_seconds:g} "
                "seconds. If one failed, its own error is the cause. The last complete checkpoint still loads."
            )
        time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE_SECONDS))
