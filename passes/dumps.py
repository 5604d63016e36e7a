"""Write what each pass did: a listing, a diff against the pass before, and the decisions with their predicted cost."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from autopar.cost_models.prediction import CostModel
from autopar.ir.listing import listing
from autopar.passes.order import Outcome

_OURS = re.compile(r"\d\d_\w+\.(txt|diff)")


def write_dumps(folder: Path, summary: str, outcomes: Sequence[Outcome], costs: CostModel) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.iterdir():
        if _OURS.fullmatch(stale.name):
            stale.unlink()
    sections = [summary]
    before: tuple[str, list[str]] | None = None
    for number, outcome in enumerate(outcomes):
        name = f"{number:02d}_{re.sub(r'[^A-Za-z0-9]', '_', outcome.name)}"
        lines = listing(outcome.program).splitlines(keepends=True)
        (folder / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
        if before:
            diff = difflib.unified_diff(before[1], lines, f"{before[0]}.txt", f"{name}.txt", n=2)
            (folder / f"{name}.diff").write_text("".join(diff), encoding="utf-8")
        before = (name, lines)
        sections.append("\n".join((f"== {name}", *map(str, outcome.decisions), str(costs.predict(outcome.program)))))
    (folder / "decisions.txt").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
