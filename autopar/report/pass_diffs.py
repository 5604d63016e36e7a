"""Each pass's decisions and its diff against the pass before, collapsed."""

import difflib
from collections.abc import Sequence
from itertools import groupby

from autopar.ir.listing import listing
from autopar.passes.order import Outcome
from autopar.report.markup import Markup, caption, join, tag

_MOST_LINES = 600
_MARKS = {"+": "ins", "-": "del"}


def pass_diffs(outcomes: Sequence[Outcome], note: str) -> Markup:
    parts = [caption(note)] if note else []
    before: list[str] = []
    for number, outcome in enumerate(outcomes):
        is_same = number > 0 and outcome.program is outcomes[number - 1].program
        after = before if is_same else listing(outcome.program).splitlines()
        if number == 0:
            lines, extent = [f" {line}" for line in after], f"{len(after):,} lines"
        else:
            lines = [] if is_same else list(difflib.unified_diff(before, after, n=2, lineterm=""))[2:]
            added, removed = (sum(line.startswith(mark) for line in lines) for mark in _MARKS)
            extent = f"+{added:,} -{removed:,} lines" if lines else "no change"
        summary = tag("summary", tag("b", f"{number:02d} {outcome.name}"), " ", tag("span", extent, class_="aside"))
        decisions = "\n".join(map(str, outcome.decisions)) or "No decisions."
        parts.append(tag("details", summary, tag("pre", decisions, class_="decisions"), _diff(lines) if lines else ""))
        before = after
    return join(parts)


def _diff(lines: list[str]) -> Markup:
    """A long diff keeps its start and its end, which is where backward is."""
    if (omitted := len(lines) - _MOST_LINES) > 0:
        gap = f"\n[{omitted:,} lines are left out here. The dumps have all of them.]\n"
        lines = [*lines[: _MOST_LINES // 2], gap, *lines[-_MOST_LINES // 2 :]]
    parts = []
    for mark, run in groupby(lines, lambda line: _MARKS.get(line[:1])):
        text = "".join(f"{line}\n" for line in run)
        parts.append(tag(mark, text) if mark else text)
    return tag("pre", *parts)
