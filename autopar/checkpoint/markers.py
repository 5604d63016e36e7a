"""How the ranks finish a background save: by renaming a file each.

No process group is involved, so nothing can interleave with training, and the script may destroy its group while a
save is under way. A rename needs no space, so it also reports a full disk. Rank 0 watches all ranks' files, and the
others watch only rank 0's.
"""

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from autopar.checkpoint import folder, manifest
from autopar.checkpoint.manifest import FileRecord
from autopar.errors import CheckpointError, OutOfStepError
from autopar.runtime.comm.world import World

_LONGEST_PAUSE_SECONDS = 0.5


def marker(data: Path, rank: int, state: str) -> Path:
    return data / f"rank-{rank}.{state}"


def write_and_commit(data: Path, world: World, write: Callable[[], FileRecord], contents: Any) -> None:
    if world.leads:
        _lead(data, world, write, contents)
    else:
        _follow(data, world, write)


def _lead(data: Path, world: World, write: Callable[[], FileRecord], contents: dict[str, Any]) -> None:
    own = marker(data, world.rank, "writing")
    reports = {rank: marker(data, rank, "written") for rank in range(1, 0 if world.is_rehearsal else world.size)}
    names = {each.name for each in reports.values()}

    def progress() -> Any:
        listed = _listed(data)
        return listed, [_status(data / manifest.data_file(rank)) for rank in _still_writing(listed) if rank]

    try:
        with folder.writing(data.parent):
            records = {world.rank: write()}
            _await(data, world, lambda: names.issubset(os.listdir(data)), progress, own.touch)
            records |= {rank: FileRecord(*json.loads(each.read_text())) for rank, each in reports.items()}
            folder.commit(data, contents, records)
    except BaseException as error:
        _give_up(data, world.rank, error)
        raise
    # The checkpoint is complete. Rank 0 waits until all have seen that, since its caller may go on to move the folder.
    with suppress(OSError, CheckpointError, OutOfStepError):
        own.unlink()
        _await(data, world, lambda: names.isdisjoint(os.listdir(data)), partial(_listed, data))


def _follow(data: Path, world: World, write: Callable[[], FileRecord]) -> None:
    own, report = marker(data, world.rank, "writing"), marker(data, world.rank, "written")

    def progress() -> Any:
        """Rank 0's file grows while it writes, and it touches its marker while others do."""
        if (heartbeat := _status(marker(data, 0, "writing"))) is None:
            _listed(data)
        return heartbeat, _status(data / manifest.data_file(0))

    try:
        with folder.writing(data.parent):
            own.write_text(json.dumps(write()))
            own.rename(report)
    except BaseException as error:
        _give_up(data, world.rank, error)
        raise
    # From here on rank 0 may commit, so this rank's data must stay whatever happens.
    with folder.writing(data.parent):
        _await(data, world, lambda: folder.is_committed(data), progress)
    with suppress(OSError):
        report.unlink()


def _give_up(data: Path, rank: int, error: BaseException) -> None:
    cause = getattr(error.__cause__, "strerror", None) or str(error) or type(error).__name__
    state = "failed " + cause.replace("/", "|").encode("ascii", "replace").decode()[:200]
    with suppress(OSError):
        if not folder.is_committed(data):
            marker(data, rank, "writing").rename(marker(data, rank, state))
            (data / manifest.data_file(rank)).unlink()


def _listed(data: Path) -> list[str]:
    """Raises if a rank has failed. Rank 0 gives up when another does, so its own marker is read last."""
    names = sorted(os.listdir(data), reverse=True)
    for name in names:
        rank, failed, cause = name.removeprefix("rank-").partition(".failed ")
        if failed:
            raise CheckpointError(f"Rank {rank} could not write to {data.parent}: {cause}. Fix that and save again.")
    return names


def _still_writing(names: list[str]) -> list[int]:
    return sorted(int(each.removeprefix("rank-").partition(".")[0]) for each in names if each.endswith(".writing"))


def _status(file: Path) -> tuple[int, int] | None:
    """A network file system answers `stat` from its cache, but asks the server when a file is opened."""
    try:
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise
    return status.st_size, status.st_mtime_ns


def _await(
    data: Path,
    world: World,
    is_ready: Callable[[], bool],
    progress: Callable[[], Any],
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """A slow disk is no failure: the timeout counts from the last change in what `progress` returns."""
    seen, since, pause = None, time.monotonic(), 0.002
    while not is_ready():
        if (now := progress()) != seen:
            seen, since = now, time.monotonic()
            on_progress()
        if time.monotonic() - since > world.timeout_seconds:
            late = [rank for rank in _still_writing(_listed(data)) if rank] or [0]
            raise OutOfStepError(
                f"Ranks {late} have exited or wrote nothing to {data.parent} for timeout={world.timeout_seconds:g} "
                "seconds. If one failed, its own error is the cause. The last complete checkpoint still loads."
            )
        time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE_SECONDS))
