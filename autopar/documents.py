"""Small TOML and JSON files as people type them: the one reader, and the one writer, of plan and cluster files."""

import codecs
import difflib
import json
import math
import os
import re
import tomllib
import unicodedata
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from autopar.errors import AutoparError, StrategyError

_LARGEST_BYTES = 2**20
_NUMBER = re.compile(r"([+-]?(?:[1-9]\d{0,2}(?:,\d{3}){2,}|\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(.*)", re.I)
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_STRING, _COMMENT = r'"(?:[^"\\\n]|\\.)*"', r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_FENCE = re.compile(r"^```\w*[ \t]*$", re.M)
"""What comes along when an example is copied from Markdown."""
_BARE_TOML_VALUE = re.compile(r"^([ \t]*[\w.-]+[ \t]*=[ \t]*)([^\s\"'\[{#][^\"'#=\n]*)", re.M)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its duplicate keys still in it."""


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
        return isinstance(self.value, dict | _Pairs)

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
        return list(self.value.items() if isinstance(self.value, dict) else self.value)

    def quantity(self) -> tuple[float, str]:
        """The number and the unit after it, as typed. Anything else is NaN, which lies in no range."""
        match = _NUMBER.fullmatch(unicodedata.normalize("NFKC", str(self.value)).strip())
        return (float(re.sub("[_,]", "", match[1])), match[2].replace(" ", "")) if match else (math.nan, "")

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


def read_document(path: str | os.PathLike[str], kind: str) -> Entry:
    """The content of a file. It is JSON if it opens with a brace, and otherwise TOML unless it is named `.json`."""
    file = Entry(f"{kind} {os.fspath(path)!r}", "", None)
    text = _read_text(Path(os.path.expanduser(path)), file)
    text = _FENCE.sub("", text)
    is_json = text.lstrip().startswith(("{", "//", "/*")) or Path(path).suffix.lower() == ".json"
    try:
        content = _parse_json(text) if is_json else tomllib.loads(_BARE_TOML_VALUE.sub(_quoted, text))
    except (ValueError, RecursionError) as error:
        advice = "A key is given twice. Keep one." if re.search("overwrite|twice", str(error)) else "Correct it there."
        file.fail(f"not valid {'JSON' if is_json else 'TOML'}: {str(error)[:200]}. {advice}")
    return Entry(file.source, "", content)


def _read_text(path: Path, file: Entry) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(_LARGEST_BYTES + 1)
    except FileNotFoundError:
        near = []
        with suppress(OSError):
            near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.75)
        file.fail(f"there is no such file. {f'Did you mean {near[0]!r}?' if near else 'Check the path.'}")
    except (OSError, ValueError) as error:
        file.fail(f"it cannot be read ({getattr(error, 'strerror', error)}). Give the path of a TOML or JSON file.")
    if len(data) > _LARGEST_BYTES:
        file.fail("it is larger than 1 MiB, where a few lines are expected. Check the path.")
    try:
        # This goes by the byte-order mark or by where the zero bytes are, and so serves TOML too.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        file.fail("it is not text. Give the path of a TOML or JSON file.")
    if not text.strip():
        file.fail("it is empty. Give the path of a TOML or JSON file with settings in it.")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ").lstrip("\ufeff").rstrip("\x1a")


def _quoted(match: re.Match[str]) -> str:
    """TOML wants quotes around `80GB` and `TRUE`. People do not."""
    try:
        tomllib.loads(f"key = {match[2]}")
    except ValueError:
        return f"{match[1]}'{match[2].strip()}'"
    return match[0]


def _parse_json(text: str) -> Any:
    """JSON with comments, trailing commas and Python's constants. Errors keep their line numbers."""
    text = re.sub(f"({_STRING})|{_COMMENT}", lambda match: match[1] or re.sub(".", " ", match[0]), text, flags=re.S)
    text = re.sub(rf"({_STRING})|,(?=\s*[}}\]])", lambda match: match[1] or " ", text)
    constants = rf"({_STRING})|\b(?:true|false|null|none)\b"
    text = re.sub(constants, lambda match: match[1] or match[0].lower().replace("none", "null"), text, flags=re.I)
    return json.loads(text, object_pairs_hook=_Pairs)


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
