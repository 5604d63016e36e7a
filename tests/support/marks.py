"""Parameter lists of which `make test` runs a part and `make test-all` the whole."""

from collections.abc import Iterable
from itertools import product

import pytest


def sweep(cases: Iterable, quick: Iterable) -> list:
    """All the cases, marked `wide` unless they are among the quick ones."""
    quick = list(quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=() if case in quick else pytest.mark.wide)
        for case in cases
    ]


def stages(*quick: int, among: Iterable[int] = range(4)) -> pytest.MarkDecorator:
    """Run a test with each `zero`; the stages that are not named are `wide`."""
    return pytest.mark.parametrize("zero", sweep(among, quick), ids="zero{}".format)


def placements(*quick: tuple[int, str]) -> pytest.MarkDecorator:
    """Run a test with each `zero`, on whole and on cut tensors; the pairs that are not named are `wide`."""
    cases = [(0, "auto"), *product((1, 2, 3), ("construction", "even"))]
    return pytest.mark.parametrize(("zero", "partition"), sweep(cases, quick))
