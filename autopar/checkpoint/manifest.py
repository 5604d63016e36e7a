"""The one file that says what a checkpoint holds. Replacing it is what makes a save take effect."""

import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from autopar.errors import AutoparError, CheckpointError

NAME = "autopar-checkpoint.json"
FORMAT = "autopar-checkpoint"
VERSION = 2
VALUE_SECTIONS = ("buffers", "objects", "values", "random")
DATA_FOLDER = re.compile(r"autopar-data-[0-9a-f]{16}")


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint."""


class FileRecord(NamedTuple):
    """What the manifest says of a rank's file, which ends with an index of its chunks and its rank's own values."""

    size_bytes: int
    index_start: int
    index_crc32: int


def data_file(rank: int) -> str:
    return f"rank-{rank:d}.bin"


def digest(tree: Any) -> str:
    """Independent of how the JSON is laid out, so that a change of line endings does no harm."""
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def assemble(data: Path, contents: dict[str, Any], records: Mapping[int, FileRecord]) -> bytes:
    """The file's text. Only a rehearsal lacks the record of some rank."""
    files = [records.get(rank, FileRecord(0, 0, 0)) for rank in range(math.prod(contents["layout"].values()))]
    body: dict[str, Any] = {"format": FORMAT, "version": VERSION, "byte_order": sys.byteorder, "data": data.name}
    body["file_bytes"] = [each.size_bytes for each in files]
    body["indices"] = [[each.index_start, each.index_crc32] for each in files]
    body |= contents
    return json.dumps(body | {"sha256": digest(body)}).encode() + b"\n"


def damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {file} {how}. Copy it again, or load an earlier checkpoint.")


@contextmanager
def interpreting(folder: Path) -> Iterator[None]:
    """Explain a manifest that has the right checksum and the wrong structure, and files that cannot be read."""
    try:
        yield
    except AutoparError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {folder}: {error}. Every rank must read it.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(folder / NAME, f"is truncated or corrupted ({type(error).__name__}: {error})") from error


def read(folder: Path) -> dict[str, Any]:
    file = folder / NAME
    with interpreting(folder):
        if not file.is_file():
            why = f"it has no {NAME}" if folder.is_dir() else "it is not a folder"
            raise CheckpointError(
                f"There is no complete checkpoint at {folder}: {why}. Pass a folder that autopar.save has finished "
                "writing, and that every rank sees."
            )
        body = json.loads(file.read_bytes())
        if body["format"] != FORMAT:
            raise damaged(file, f"has the format {body['format']!r}, not {FORMAT!r}")
        if body["version"] > VERSION:
            raise NewerFormat(
                f"The checkpoint {folder} has format version {body['version']}, and this autopar knows versions up "
                f"to {VERSION}. Upgrade autopar."
            )
        if body["sha256"] != digest({key: value for key, value in body.items() if key != "sha256"}):
            raise damaged(file, "is corrupted: its checksum is wrong")
        if not DATA_FOLDER.fullmatch(body["data"]):
            raise damaged(file, f"names {body['data']!r} as its data folder")
        if body["byte_order"] != sys.byteorder:
            raise CheckpointError(f"The checkpoint {folder} is {body['byte_order']}-endian. Load it on such a machine.")
    return body


def open_data(file: Path, expected_bytes: int) -> BinaryIO:
    """A network file system answers `stat` from its cache, but asks the server when a file is opened."""
    try:
        stream = file.open("rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise damaged(file, "is missing") from None
    if (size := os.fstat(stream.fileno()).st_size) != expected_bytes:
        stream.close()
        how = "truncated" if size < expected_bytes else "too long"
        raise damaged(file, f"is {how}: {size} bytes, not {expected_bytes}")
    return stream
