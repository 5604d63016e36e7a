"""One size parser serves `Strategy`, plan files and cluster files."""

import math

import pytest

from autopar import AutoparError, Strategy
from autopar.units import size_in_bytes


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("40GiB", 40 * 2**30),
        ("40 gi", 40 * 2**30),
        ("1.5 gb", 15 * 10**8),
        ("40G", 40 * 10**9),
        ("5e8", 5 * 10**8),
        (5e8, 5 * 10**8),
        ("1_000 bytes", 1000),
        ("1,000,000", 10**6),
        ("\uff14\uff10\u00a0MiB", 40 * 2**20),
    ],
)
def test_sizes(typed, count):
    assert size_in_bytes(typed) == Strategy(memory_budget=typed).memory_budget == count


@pytest.mark.parametrize(
    "typed", ["1,024 MiB", "40 GiG", "4 iB", "GB", "", True, [4], math.nan, pytest.param("1" * 10**6 + "\n", id="long")]
)
def test_what_is_no_size_is_refused(typed):
    assert math.isnan(size_in_bytes(typed))
    with pytest.raises(AutoparError, match="not a size"):
        Strategy(memory_budget=typed)
