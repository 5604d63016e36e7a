"""Replace the checkpoint in a folder atomically.

A save fills a data folder of its own and then renames the manifest, which names that folder, into place. Only files
with the names that a save gives them are ever deleted.
"""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autopar.checkpoint import manifest
from autopar.errors import CheckpointError

_OWN_FILE = re.compile(r"rank-\d+\.(bin|writing|written|failed .*)|manifest\.new", re.DOTALL)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "Free some space" if is_full else "Make it a folder that all ranks share and can write to"
        raise CheckpointError(
            f"Cannot write the checkpoint {folder}: {error.strerror or error}. {way_out}, or save elsewhere."
        ) from error


def begin(folder: Path, is_rehearsal: bool) -> str:
    """Clear what interrupted saves have left, and return the name of a new data folder."""
    with writing(folder):
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in made:
            _sync_folder(each.parent)
        if is_rehearsal and (folder / manifest.NAME).exists() and not manifest.read(folder).get("rehearsal"):
            raise CheckpointError(
                f"{folder} holds a real checkpoint, and a save under the fake process group has only one rank's "
                "part. Save to another folder."
            )
        try:
            _sweep(folder, manifest.read(folder)["data"] if (folder / manifest.NAME).exists() else None)
        except manifest.NewerFormat:
            raise
        except CheckpointError:
            pass  # It is not known which data an unreadable manifest names, so all stays until it is replaced.
        name = f"autopar-data-{secrets.token_hex(8)}"
        (folder / name).mkdir()
    return name


def commit(data: Path, contents: dict[str, Any], records: dict[int, manifest.FileRecord]) -> None:
    folder, draft = data.parent, data / "manifest.new"
    with writing(folder):
        for rank, record in records.items():
            manifest.open_data(data / manifest.data_file(rank), record.size_bytes).close()
        with draft.open("wb") as file:
            file.write(manifest.assemble(data, contents, records))
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(data)
        _sync_folder(folder)
        draft.replace(folder / manifest.NAME)
        _sync_folder(folder)
    _sweep(folder, data.name)


def is_committed(data: Path) -> bool:
    file = data.parent / manifest.NAME
    if file.name not in os.listdir(data.parent):  # Listing also refreshes what a network file system has cached.
        return False
    with file.open("rb") as text:
        return data.name.encode() in text.read(256)


def abandon(data: Path) -> None:
    """Give back the space of a save that failed."""
    with suppress(OSError):
        if not is_committed(data):
            _remove(data)


def _sweep(folder: Path, keep: str | None) -> None:
    for each in folder.iterdir():
        if manifest.DATA_FOLDER.fullmatch(each.name) and each.name != keep and not each.is_symlink():
            with suppress(OSError):  # It holds someone's file, or the next save will try again.
                _remove(each)


def _remove(data: Path) -> None:
    for file in data.iterdir():
        if _OWN_FILE.fullmatch(file.name):
            file.unlink(missing_ok=True)
    data.rmdir()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)
