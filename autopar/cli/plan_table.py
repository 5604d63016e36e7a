"""Estimates as a table for the terminal."""

from collections.abc import Sequence

from autopar.planner.estimator import Estimate
from autopar.report.figures import Run, columns, meanings
from autopar.report.text_table import text_table


def plan_table(estimates: Sequence[Estimate], run: Run) -> str:
    table = columns(estimates, run)
    rows = [list(table), *zip(*table.values(), strict=True)]
    return "\n".join(("", text_table(rows), "", *meanings(table)))
