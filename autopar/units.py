"""Sizes as people type them."""

import numbers
import re
from typing import Any

from autopar.errors import StrategyError

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b|b|bytes)?")
_LARGEST_BYTES = 2**60


def parse_bytes(value: Any, name: str) -> int:
    """A number, or text such as `"40GiB"`, `"80 gb"` or `"5e8"`. A GB is 10^9 bytes and a GiB 2^30."""
    count = 0.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        count = value  # type: ignore[assignment]
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        scale = (1024 if match[3] else 1000) ** (" kmgt".index(match[2] or " "))
        count = float(match[1].replace("_", "")) * scale
    if not 1 <= count <= _LARGEST_BYTES:
        raise StrategyError(
            f"{name}={value!r} is not a size. Give a positive number of bytes, or text such as '40GiB'."
        )
    return int(count)
