"""Replace an export's files only once all the new ones are on disk. The folder's other files stay."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from autopar.errors import AutoparError

_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class Staging:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=folder))
        except OSError as error:
            raise AutoparError(f"{folder} cannot be written ({error.strerror}). Give a writable folder.") from error
        self._folder, self.new, self._old = folder, self._scratch / "new", self._scratch / "old"
        self._holds_old_files = False
        self.new.mkdir()

    def commit(self) -> None:
        names = [each.relative_to(self.new) for each in self.new.rglob("*") if each.is_file()]
        for name in names:
            with (self.new / name).open("rb+") as file:
                os.fsync(file.fileno())
        outdated = {name for name in names if (self._folder / name).is_file()}
        if any(_WEIGHT_FILES.fullmatch(name.name) for name in names):
            outdated |= {Path(each.name) for each in self._folder.iterdir() if _WEIGHT_FILES.fullmatch(each.name)}
        # All old files leave before a new one comes, so even a kill cannot leave a mixture that loads.
        moves = [(self._folder / name, self._old / name) for name in sorted(outdated)]
        moves += [(self.new / name, self._folder / name) for name in sorted(names)]
        done = []
        self._holds_old_files = True
        try:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                target.replace(source)
            self._holds_old_files = False
            raise
        self._holds_old_files = False

    def discard(self) -> None:
        if not self._holds_old_files:
            shutil.rmtree(self._scratch, ignore_errors=True)
