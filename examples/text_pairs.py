"""Pairs of source and target text: from a JSONL or CSV file, or a small task that needs no download."""

import csv
import io
import json
import random
from pathlib import Path

Pair = tuple[str, str]
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def spelled_numbers(count: int) -> list[Pair]:
    numbers = random.Random(0).sample(range(10, 100_000), count)
    return [(f"spell: {' '.join(str(each))}", " ".join(_DIGITS[int(digit)] for digit in str(each))) for each in numbers]


def read_pairs(path: Path, source: str, target: str) -> list[Pair]:
    """Raises ValueError or OSError with the line that is wrong."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8") from None
    is_table = path.suffix.lower() in (".csv", ".tsv")
    rows = _table_rows(text) if is_table else _json_rows(text)
    return [(_text(row, source, line), _text(row, target, line)) for line, row in rows]


def _text(row: dict, name: str, line: int) -> str:
    """The field of that name, or else the only one that differs from it in letter case."""
    keys = [name] if name in row else [each for each in row if each.casefold() == name.casefold()]
    if len(keys) != 1:
        raise ValueError(
            f"line {line} has no {name!r}, only {list(row)}. Name the fields with --source-field and --target-field"
        )
    if not isinstance(value := row[keys[0]], str | int | float):
        raise ValueError(f"line {line} has {json.dumps(value)[:40]} under {name!r}. Give a text, or remove the line")
    return str(value)


def _table_rows(text: str) -> list[tuple[int, dict]]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        records = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error})") from None
    header = [each.strip() for each in records[0][1]] if records else []
    for line, cells in records:
        if len(cells) != len(header):
            raise ValueError(
                f"line {line} has {len(cells)} fields, not {len(header)}. Quote text that holds {delimiter!r}"
            )
    return [(line, dict(zip(header, cells, strict=True))) for line, cells in records[1:]]


def _json_rows(text: str) -> list[tuple[int, dict]]:
    rows = []
    for line, content in enumerate(text.split("\n"), 1):
        try:
            rows += [(line, json.loads(content))] if content.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line} is not JSON ({error.msg}). Write one object per line") from None
        if rows and not isinstance(rows[-1][1], dict):
            raise ValueError(f"line {line} is not a JSON object. Write one object per line")
    return rows
