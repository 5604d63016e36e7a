"""Files of settings: the one reader, whose entries check their own values, and the one writer."""

import difflib
import os
import re
import unicodedata
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from autopar.errors import AutoparError, StrategyError
from autopar.units import split_quantity

_DEEPEST = 32
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True)
class Entry:
    """A value in a file, which can say where it is when it refuses."""

    source: str
    key: str
    value: Any

    def fail(self, message: str) -> NoReturn:
        raise StrategyError(f"{self.source}: {message}")

    def refuse(self, expected: str) -> NoReturn:
        shown = "a table" if self.is_table else _short(self.value)
        self.fail(f"{self.key or 'the content'} = {shown} is not valid. Use {expected}.")

    @property
    def is_table(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def word(self) -> str:
        """The value as lower-case text."""
        return unicodedata.normalize("NFKC", str(self.value)).strip().lower()

    def table(self, known: Collection[str] | None = None) -> dict[str, "Entry"]:
        """The entries by key. Keys match `known` in any case and with any separator; without it they stay as typed."""
        spellings = {_plain(name): name for name in known or ()}
        entries: dict[str, Entry] = {}
        for typed, value in self._pairs():
            place = f" in {self.key}" if self.key else ""
            if any(isinstance(each, str) and "\N{REPLACEMENT CHARACTER}" in each for each in (typed, value)):
                self.fail(f"{_short(typed)}{place} has text that is not UTF-8. Save the file as UTF-8.")
            name = typed if known is None else spellings.get(_plain(typed))
            if name is None:
                near = difflib.get_close_matches(_plain(typed), spellings, n=1)
                guess = f"Did you mean {spellings[near[0]]!r}? " if near else ""
                self.fail(f"unknown key {_short(typed)}{place}. {guess}Choose from {', '.join(known or ())}.")
            if name in entries:
                self.fail(f"{_short(name)} is given twice{place}. Keep one.")
            label = name if known else _short(name)
            entries[name] = Entry(self.source, f"{self.key}.{label}" if self.key else label, value)
        return entries

    def versioned_table(self, known: Collection[str], newest: int) -> dict[str, "Entry"]:
        # Before the keys, or a newer file would be refused for a key that its version added.
        for typed, value in self._pairs():
            if _plain(typed) == "version" and (version := Entry(self.source, "version", value).whole()) > newest:
                self.fail(f"it has version {version}, and this autopar reads up to version {newest}. Upgrade autopar.")
        return self.table(("version", *known))

    def _pairs(self) -> list[tuple[str, Any]]:
        if not self.is_table:
            self.refuse("a table of keys and values")
        return list(self.value.items())

    def quantity(self) -> tuple[float, str]:
        """The number and the unit after it, as typed. Anything else is NaN, which lies in no range."""
        return split_quantity(self.value)

    def whole(self, least: int = 1, most: int = 2**20, alternative: str = "") -> int:
        number, unit = self.quantity()
        if unit or not least <= number <= most or not number.is_integer():
            self.refuse(f"a whole number from {least} to {most}{alternative}")
        return int(number)

    def flag(self, alternative: str = "") -> bool:
        if self.word not in _FLAGS:
            self.refuse(f"true or false{alternative}")
        return _FLAGS[self.word]


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def looks_like_path(value: Any) -> bool:
    """Whether the user meant a file, be it there or not, rather than a name such as `"auto"` or a preset."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(re.search(r"[/\\]|\.[A-Za-z]+$", value)))


def read_document(path: str | os.PathLike[str], kind: str, *, largest_mib: int = 1, unique_keys: bool = True) -> Entry:
    """The content of a JSON or TOML file."""
    file = Entry(f"{kind} {os.fspath(path)!r}", "", None)
    data = _read_bytes(Path(os.path.expanduser(path)), file, largest_mib)
    try:
        from autopar.formats.syntax import parse
    except ImportError as error:
        file.fail(f"reading it takes the module {error.name}. Install autopar with its dependencies.")
    try:
        content = parse(data, named_json=Path(path).suffix.lower() == ".json", unique_keys=unique_keys)
        _check_depth(content)
    except RecursionError:
        file.fail(f"it is nested more than {_DEEPEST} levels deep. Check the path, and the brackets.")
    except ValueError as error:
        file.fail(str(error))
    return Entry(file.source, "", content)


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, depth + 1)


def _read_bytes(path: Path, file: Entry, largest_mib: int) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(largest_mib * 2**20 + 1)
    except FileNotFoundError:
        near = []
        with suppress(OSError):
            near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.75)
        file.fail(f"there is no such file. {f'Did you mean {near[0]!r}?' if near else 'Check the path.'}")
    except (OSError, ValueError) as error:
        file.fail(f"it cannot be read ({getattr(error, 'strerror', error)}). Give the path of a TOML or JSON file.")
    if len(data) > largest_mib * 2**20:
        file.fail(f"it is larger than {largest_mib} MiB, far more than such a file needs. Check the path.")
    return data


def write_document(path: str | os.PathLike[str], text: str) -> None:
    """The file appears whole or not at all."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.parent / f".autopar-{uuid.uuid4().hex}"
    try:
        if target.exists() and not target.is_file():
            raise AutoparError(f"{os.fspath(path)!r} is a folder or a device. Give the name of a file.")
        with draft.open("w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise AutoparError(
            f"{os.fspath(path)!r} cannot be written ({error.strerror}). Give a file in a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
