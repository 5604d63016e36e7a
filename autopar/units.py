"""Numbers and sizes as people type them."""

import math
import numbers
import re
import unicodedata
from typing import Any

from autopar.errors import StrategyError

# A single comma, as in 1,024, may be a decimal one, so it is not read.
_QUANTITY = re.compile(r"([+-]?(?:[1-9]\d{0,2}(?:,\d{3}){2,}|\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(.*)", re.I)
_SIZE_UNIT = re.compile(r"([kmgt]?)(i?)(?:b|bytes?)?", re.I)
_LONGEST_QUANTITY = 100
_LARGEST_BYTES = 2**60


def split_quantity(value: Any) -> tuple[float, str]:
    """The number and the unit after it, as typed. Anything else is NaN, which lies in no range."""
    if not isinstance(value, str | numbers.Real):
        return math.nan, ""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST_QUANTITY else None
    if not match:
        return math.nan, ""
    return float(match[1].replace(",", "")), match[2].replace(" ", "")


def size_in_bytes(value: Any, *, kilo: int = 1000) -> float:
    """A number, or text such as `"40GiB"`, `"80 gb"` or `"5e8"`; else NaN. A KiB is 1024 bytes and a kB `kilo`."""
    number, unit = split_quantity(value)
    match = _SIZE_UNIT.fullmatch(unit)
    if not match or (match[2] and not match[1]):
        return math.nan
    power = " kmgt".index(match[1].lower() or " ")
    return number * (1024 if match[2] else kilo) ** power


def parse_bytes(value: Any, name: str) -> int:
    count = size_in_bytes(value)
    if not 1 <= count <= _LARGEST_BYTES:
        raise StrategyError(
            f"{name}={value!r} is not a size. Give a positive number of bytes, or text such as '40GiB'."
        )
    return int(count)
