"""Return the memory of tensors that were only passing through."""

import ctypes
import sys
from functools import cache
from typing import Any

_WORTH_TRIMMING_BYTES = 2**20


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def make_room(nbytes: int) -> None:
    """Glibc keeps freed blocks of up to 32 MiB and seldom reuses aligned ones, so they would add up to the model."""
    if nbytes >= _WORTH_TRIMMING_BYTES and (trim := _malloc_trim()):
        trim(0)
