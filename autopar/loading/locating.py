"""From what the user gave to a local file or folder, by way of the hub if need be."""

import os
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.loading.files import INDEX, NO_PICKLES, WEIGHTS, weight_map
from autopar.runtime.comm.world import World


def locate(source: Any, world: World, extras: tuple[str, ...] = ()) -> Path:
    """Rank 0's path, on all ranks. From the hub come the safetensors, and those `extras` that exist.

    A download runs in a thread while rank 0 answers roll calls, so it may take longer than `timeout`.
    """
    found: Future[Path] = Future()

    def work() -> None:
        try:
            found.set_result(_local_path(source, extras).absolute())
        except BaseException as error:
            found.set_exception(error)

    def is_busy() -> bool:
        return world.leads and not wait([found], world.timeout_seconds / 4).done

    if world.leads:
        threading.Thread(target=work, daemon=True).start()  # A daemon, so that Ctrl-C ends the process.
    while world.maximum("fetching the weights", is_busy):
        pass
    return world.from_first("fetching the weights", found.result)


def _local_path(source: Any, extras: tuple[str, ...]) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise AutoparError(
            f"Weights come from a hub name, a folder or a safetensors file, not from {source!r:.60}. "
            "A state dict goes to load_state_dict after compile."
        )
    if (path := Path(source).expanduser()).exists():
        return path
    is_path = path.suffix in (".safetensors", ".json") or len(path.parts) > 2
    if is_path or not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise AutoparError(f"There is no file or folder {path}.")
    return _download(source, extras)


class _UnreachableError(AutoparError):
    """Nothing says whether the file exists."""


def _download(name: str, extras: tuple[str, ...]) -> Path:
    try:
        from huggingface_hub import is_offline_mode
    except ImportError:
        raise AutoparError(f"There is no folder {name}, and a hub name needs autopar[hf] installed.") from None
    try:
        found = _fetch(name, WEIGHTS, None) or _fetch(name, INDEX, None)
    except _UnreachableError:
        if (found := _cached(name, INDEX)) is None:
            raise
    if found is None:
        raise AutoparError(f"{name} is not a folder, and the hub has no {WEIGHTS} of it. {NO_PICKLES}")
    commit = found.parent.name
    if found.name == INDEX:
        for shard in sorted(set(weight_map(found).values())):
            if _fetch(name, shard, commit) is None:
                raise AutoparError(f"The index of {name} lists {shard}, which the hub lacks. Load another revision.")
    for file in extras:
        try:
            _fetch(name, file, commit)
        except _UnreachableError:
            if not is_offline_mode():  # There the user has said that the cache is all there is.
                raise
    return found.parent


def _cached(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file)
    return Path(path) if isinstance(path, str) else None


def _fetch(name: str, file: str, commit: str | None) -> Path | None:
    """None if the hub has said, now or earlier, that there is no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        if try_to_load_from_cache(name, file, revision=commit) is not None:  # The cache remembers absent files.
            return None
        raise _UnreachableError(
            f"The hub could not be reached for {file} of {name}, and the cache lacks it. Check the network, or set "
            f"HF_HUB_OFFLINE=1 where the cache is complete. {_summary(error.__cause__ or error)}"
        ) from error
    except Exception as error:
        raise AutoparError(
            f"{name} is not a folder, and the hub did not give its {file}. Check the name, your access and the "
            f"network. {_summary(error)}"
        ) from error


def _summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
