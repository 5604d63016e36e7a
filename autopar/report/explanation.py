"""What the passes decided for one rank and what the step is predicted to cost, as text and as dumps."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from textwrap import indent

from autopar.cost_models.prediction import Prediction, predict_alone
from autopar.ir.listing import format_bytes, format_seconds, listing
from autopar.passes.order import Outcome
from autopar.planner.resolution import Resolution

_OURS = re.compile(r"\d\d_\w+\.(txt|diff)")


@dataclass(frozen=True)
class Explanation:
    model_name: str
    resolution: Resolution
    outcomes: Sequence[Outcome]

    @cached_property
    def prediction(self) -> Prediction:
        """For the whole job, where all ranks have this rank's trace."""
        resolution = replace(self.resolution, verifies=False, memo={})
        return resolution.predict(resolution.stages(self.outcomes[0].program, self.outcomes))

    @property
    def headline(self) -> str:
        parameters, resolution = self.outcomes[0].program.parameters, self.resolution
        count, trainable = (
            sum(each.numel for each in parameters),
            sum(each.numel for each in parameters if each.trainable),
        )
        size = format_bytes(sum(each.nbytes for each in parameters))
        ranks = f"{resolution.mesh.world_size} x {resolution.cluster.device.name}"
        model = f"{self.model_name}: {count:,} parameters ({trainable:,} trainable, {size})"
        return f"{model} on {ranks}\n{resolution.strategy}"

    @property
    def predicted(self) -> str:
        program = self.outcomes[-1].program
        sizes = ", ".join(f"{each.symbol}={each.hint}" for each in program.symbols)
        basis = f" at {sizes}" if sizes else "" if program.is_traced else " without activations (not traced yet)"
        return f"predicted{basis}:\n{indent(str(self.prediction), '  ')}"

    def __str__(self) -> str:
        lines = [self.headline]
        for outcome in self.outcomes:
            if decisions := self.resolution.decisions(outcome):
                lines += [f"{outcome.name}:", *(indent(str(each), "  ") for each in decisions)]
        return "\n".join((*lines, self.predicted))

    def write_dumps(self, folder: Path) -> None:
        """Per pass a listing and a diff against the pass before, and all decisions in one file."""
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.iterdir():
            if _OURS.fullmatch(stale.name):
                stale.unlink()
        sections = [self.headline]
        before: tuple[str, list[str]] | None = None
        for number, outcome in enumerate(self.outcomes):
            name, program = f"{number:02d}_{re.sub(r'[^A-Za-z0-9]', '_', outcome.name)}", outcome.program
            lines = listing(program).splitlines(keepends=True)
            (folder / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
            if before:
                diff = difflib.unified_diff(before[1], lines, f"{before[0]}.txt", f"{name}.txt", n=2)
                (folder / f"{name}.diff").write_text("".join(diff), encoding="utf-8")
            before = (name, lines)
            so_far = predict_alone(program, self.resolution.costs(program))
            seconds, nbytes = format_seconds(so_far.step_seconds), format_bytes(so_far.peak_bytes)
            cost = f"this graph, on rank {program.rank} alone: {seconds}, {nbytes}"
            sections.append("\n".join((f"== {name}", *map(str, self.resolution.decisions(outcome)), cost)))
        (folder / "decisions.txt").write_text("\n\n".join((*sections, self.predicted)) + "\n", encoding="utf-8")
