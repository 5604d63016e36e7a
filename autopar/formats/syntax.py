"""From the bytes of a JSON or TOML file to its values.

Only `read_document` imports this module, so that training without a file needs none of these libraries.
"""

import ast
import io
import json
from contextlib import suppress
from typing import Any

import iniconfig
import rapidjson
import tomli

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_PYTHON_DICT = 2**16


def parse(data: bytes, *, named_json: bool, unique_keys: bool) -> Any:
    """JSON if the text opens with a brace or is `named_json`, and otherwise TOML. A ValueError says what to do."""
    # Bytes of another encoding do no harm in a comment. `Entry.table` refuses a value that has any.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError("it is not text. Give the path of a TOML or JSON file.")
    # A copy from a web page brings no-break spaces and a code fence along.
    lines = io.StringIO(text.replace("\N{NO-BREAK SPACE}", " "), newline=None)
    text = "".join("\n" if line.startswith("```") else line for line in lines)
    if not text.strip():
        raise ValueError("it is empty. Give the path of a TOML or JSON file with settings in it.")
    is_json = named_json or text.lstrip().startswith(("{", "//", "/*"))
    return _json(text, unique_keys) if is_json else _toml(text)


def _invalid(language: str, line: int, reason: str) -> ValueError:
    if "duplicate" in reason or "overwrite" in reason:
        reason = "a key is given twice"
    return ValueError(f"line {line} is not valid {language}: {reason[:200].rstrip('.')}. Correct it there.")


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key[:60]!r} is given twice. Keep one.")
        table[key] = value
    return table


class _UniqueKeys(rapidjson.Decoder):
    def start_object(self) -> Any:
        return []

    def end_object(self, pairs: Any) -> Any:
        return _table(pairs)


def _json(text: str, unique_keys: bool) -> Any:
    """JSON with comments and trailing commas, or a dict as Python writes it."""
    decoder = _UniqueKeys if unique_keys else rapidjson.Decoder
    try:
        return decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        place, _, reason = str(error).partition(": ")
    # Python would read the backslashes of a Windows path as escapes.
    if len(text) <= _LONGEST_PYTHON_DICT and "\\" not in text:
        with suppress(SyntaxError, MemoryError):
            return _python_value(ast.parse(text.strip(), mode="eval").body)
    offset = int(place.rpartition(" ")[2])
    raise _invalid("JSON", text.encode().count(b"\n", 0, offset) + 1, reason)


def _python_value(node: Any) -> Any:
    if isinstance(node, ast.Dict):
        keys = [str(_python_value(key)) for key in node.keys]
        return _table(list(zip(keys, map(_python_value, node.values), strict=True)))
    if isinstance(node, ast.List | ast.Tuple):
        return [_python_value(each) for each in node.elts]
    if isinstance(node, ast.Name) and node.id.lower() in _CONSTANTS:
        return _CONSTANTS[node.id.lower()]
    with suppress(ValueError, TypeError):
        if isinstance(value := ast.literal_eval(node), str | int | float | None):
            return value
    raise SyntaxError("JSON has no such value")


def _toml(text: str) -> dict[str, Any]:
    with suppress(tomli.TOMLDecodeError):
        return tomli.loads(text)
    return _ini(text)


def _ini(text: str) -> dict[str, Any]:
    """TOML with unquoted text, as in `memory = 80GB`, is an INI file whose names and other values are TOML's."""
    # INI opens with a section, and takes an indented line for the rest of the one before.
    lines = ["[.]", *(line.strip() for line in text.split("\n"))]
    try:
        file = iniconfig.IniConfig("", "\n".join(lines))
    except iniconfig.ParseError as error:
        is_stray = "unexpected" in error.msg
        raise _invalid("TOML", error.lineno, "expected key = value or [table]" if is_stray else error.msg) from None
    root: dict[str, Any] = {}
    for section in file:
        header = "" if section.name == "." else f"[{section.name}]\n"
        for key in (None, *section):
            # The added first line makes up for one that `lineof` counts.
            line = (file.lineof(section.name, key) or 1) - 1
            if key is not None and (stray := section[key].split("\n")[1:]):
                raise _invalid("TOML", lines.index(stray[0], line), "a bracket is not closed")
            try:
                _merge(root, tomli.loads(header) if key is None else _entry(f"{header}{key}", section[key]))
            except ValueError as error:
                raise _invalid("TOML", line, getattr(error, "msg", str(error))) from None
    return root


def _entry(key: str, value: str) -> dict[str, Any]:
    try:
        return tomli.loads(f"{key} = {value}")
    except tomli.TOMLDecodeError:
        bare = value.partition("#")[0].strip()
        if not bare or bare[0] in "[{" or any(mark in bare for mark in "\"'="):
            raise
        return tomli.loads(f"{key} = '{bare}'")


def _merge(table: dict[str, Any], added: dict[str, Any]) -> None:
    for key, value in added.items():
        if key not in table:
            table[key] = value
        elif isinstance(table[key], dict) and isinstance(value, dict):
            _merge(table[key], value)
        else:
            raise ValueError("a key is given twice")
