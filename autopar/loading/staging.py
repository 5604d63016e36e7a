"""Replace all of an export's files in one step. The folder's other files stay.

A rename replaces one file, and an export has several. So each name first becomes a link through `current`, which
points to the old files. One rename turns `current` to the new files, and then the links give way to those.

    folder/config.json -> .autopar-export/current/config.json        .autopar-export/current -> old, then new

A link to a file that one export lacks reads as no file. The next export finishes whatever a kill has left.
"""

import errno
import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autopar.errors import AutoparError
from autopar.loading.files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, USUAL_FILES

_SCRATCH = ".autopar-export"
_WEIGHT_FILES = re.compile(r"(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_MODEL_CARD = "README.md"


class Staging:
    def __init__(self, folder: Path) -> None:
        self._folder, self._scratch = folder, folder / _SCRATCH
        self.new, self._old, self._current = (self._scratch / name for name in ("new", "old", "current"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.settle()
            self.new.mkdir(parents=True)
            if (folder / _MODEL_CARD).is_file():  # Peft adds to a card that it finds.
                shutil.copyfile(folder / _MODEL_CARD, self.new / _MODEL_CARD)
        except OSError as error:
            raise AutoparError(f"{folder} cannot be written ({error}). Give a writable folder.") from error

    def commit(self) -> None:
        for file in _files(self.new):
            _sync(self.new / file)
        changed = [name for name in _files(self.new) if not self._is_unchanged(name)]
        names = changed + self._outdated()
        loaded = [name for name in names if name.name != _MODEL_CARD]
        if len(loaded) > 1 and any((self._folder / name).exists() for name in loaded):
            self._switch(names)
            return
        # One file differs, or there is no earlier export and the file that loaders look for comes last.
        for name in sorted(names, key=lambda name: name.name in (*USUAL_FILES, ADAPTER_CONFIG)):
            if name in changed:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.new / name).replace(self._folder / name)
            else:
                (self._folder / name).unlink()
        _sync(self._folder)

    def _is_unchanged(self, name: Path) -> bool:
        old = self._folder / name
        filecmp.clear_cache()
        return name.suffix != ".safetensors" and old.is_file() and filecmp.cmp(old, self.new / name, shallow=False)

    def _outdated(self) -> list[Path]:
        """The earlier export's files that the new one lacks."""
        new = set(os.listdir(self.new))
        outdated = [GENERATION_CONFIG] if CONFIG in new else []
        if any(map(_WEIGHT_FILES.fullmatch, new)):
            outdated += filter(_WEIGHT_FILES.fullmatch, sorted(os.listdir(self._folder)))
        return [Path(name) for name in outdated if name not in new and (self._folder / name).exists()]

    def _switch(self, names: list[Path]) -> None:
        try:
            self._link(self._current, self._old)
        except OSError as error:
            kept = self.new.replace(tempfile.mkdtemp(prefix="export-", dir=self._folder))
            raise AutoparError(
                f"{self._folder} takes no symbolic links ({error}), so its export cannot be replaced safely. It is as "
                f"it was, and the new one is in {kept}. On this file system, save each export to a new folder."
            ) from error
        self._old.mkdir()
        for name in names:
            if (self._folder / name).exists():
                _duplicate(self._folder / name, self._old / name)
        for folder in (self._old, self.new, self._scratch):
            _sync(folder)
        for name in names:
            self._link(self._folder / name, self._current / name)
        _sync(self._folder)
        self._link(self._current, self.new)
        _sync(self._scratch)

    def _link(self, path: Path, target: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        link = self._scratch / "link"
        link.symlink_to(os.path.relpath(target, path.parent))
        link.replace(path)

    def settle(self) -> None:
        """Put plain files in place of the links, whichever export they lead to, and remove the scratch folder."""
        if not self._scratch.exists():
            return
        for name in dict.fromkeys([*_files(self._old), *_files(self.new)]):
            path = self._folder / name
            if path.is_symlink() and _SCRATCH in path.readlink().parts:
                if path.exists():
                    (self._current / name).replace(path)
                else:
                    path.unlink()
        _sync(self._folder)
        shutil.rmtree(self._scratch)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write an export to, which replaces the one in `folder` unless the block raises."""
    staging = Staging(folder)
    try:
        yield staging.new
        staging.commit()
    except BaseException:
        with suppress(OSError):  # The first error is the one to report, and the next export tidies up.
            staging.settle()
        raise
    staging.settle()


def _files(folder: Path) -> list[Path]:
    return sorted(each.relative_to(folder) for each in folder.rglob("*") if each.is_file())


def _duplicate(file: Path, twin: Path) -> None:
    twin.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), twin)
    except OSError:  # Mounted object stores have symbolic links but no hard ones.
        shutil.copyfile(file, twin)
        _sync(twin)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
