"""Pairs of source and target text: from a JSONL or CSV file, or a small task that needs no download."""

import csv
import io
import json
import math
import random
from pathlib import Path
from typing import Any

Pair = tuple[str, str]
_DELIMITERS = ",;\t"
_LINES_ABOVE_HEADER = 20
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def spelled_numbers(count: int) -> list[Pair]:
    numbers = random.Random(0).sample(range(10, 100_000), count)
    return [(f"spell: {' '.join(str(each))}", " ".join(_DIGITS[int(digit)] for digit in str(each))) for each in numbers]


def read_pairs(path: Path, source: str, target: str, encoding: str | None = None) -> list[Pair]:
    """Raises ValueError or OSError with the line that is wrong. Without `encoding`, the file is UTF-8 or UTF-16."""
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not {encoding or 'UTF-8'}. Save the file as UTF-8, or name its encoding, as in "
            "--encoding cp1252"
        ) from None
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}. Give one such as cp1252") from None
    is_table = path.suffix.lower() in (".csv", ".tsv")
    rows = _table_rows(text, {source.casefold(), target.casefold()}) if is_table else _json_rows(text)
    pairs = [(_text(row, source, line), _text(row, target, line)) for line, row in rows]
    for side, name in enumerate((source, target)):
        if pairs and not any(pair[side].strip() for pair in pairs):
            raise ValueError(f"{name!r} is empty on every line. Name the fields with --source-field and --target-field")
    return pairs


def _text(row: dict, name: str, line: int) -> str:
    """The field of that name, or else the only one that differs from it in letter case."""
    keys = [name] if name in row else [each for each in row if each.casefold() == name.casefold()]
    if len(keys) != 1:
        raise ValueError(
            f"line {line} has no {name!r}, only {list(row)}. Name the fields with --source-field and --target-field"
        )
    value = row[keys[0]]
    # Pandas writes NaN for a missing text.
    if not isinstance(value, str | int | float) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"line {line} has {json.dumps(value)[:40]} under {name!r}. Give a text, or remove the line")
    return str(value)


def _header(lines: list[str], names: set[str]) -> tuple[int, str]:
    """Where the header is, and its delimiter. A spreadsheet may put a title or `sep=;` above it."""
    for index, line in enumerate(lines[: _LINES_ABOVE_HEADER + 1]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if names <= {cell.strip().casefold() for cell in cells}:
                return index, delimiter
    first = next((line for line in lines if line.strip()), "")
    return 0, max(_DELIMITERS, key=first.count)


def _table_rows(text: str, names: set[str]) -> list[tuple[int, dict]]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text, newline="").readlines()
    above, delimiter = _header(lines, names)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        records = [(above + reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ValueError(f"line {above + reader.line_num} is not valid CSV ({error})") from None
    header = [each.strip() for each in records[0][1]] if records else []
    for line, cells in records:
        if len(cells) != len(header):
            raise ValueError(
                f"line {line} has {len(cells)} fields, not {len(header)}. Quote text that holds {delimiter!r}"
            )
    return [(line, dict(zip(header, cells, strict=True))) for line, cells in records[1:]]


def _json_rows(text: str) -> list[tuple[int, dict]]:
    """One object per line, or one list of objects, whose items then count as its lines."""
    if text.lstrip().startswith("["):
        rows = list(enumerate(_json(text, 1), 1))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        rows = [(line, _json(content.strip(), line)) for line, content in lines if content.strip()]
    for line, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f"line {line} is not a JSON object. Write one object per line")
    return rows


def _json(text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        raise ValueError(f"line {line} is not JSON ({error.msg}). Write one object per line") from None
    except RecursionError:
        raise ValueError(f"line {line} is nested too deeply. Write one flat object per line") from None
