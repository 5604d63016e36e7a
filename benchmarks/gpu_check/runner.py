"""Run the checks of one part, whatever becomes of each, and end by a deadline."""

import time
from collections.abc import Iterator, Sequence

from benchmarks.gpu_check.checks import Check, Outcome
from benchmarks.gpu_check.processes import Ranks

PART_SECONDS = 450
"""With the time to start Python and to stop the ranks, a part stays under eight minutes."""


def run_part(checks: Sequence[Check], gpus: int, limit_seconds: float) -> Iterator[tuple[Check, Outcome, float]]:
    """Each check with its outcome and the seconds that it took, as soon as it has ended."""
    deadline = time.monotonic() + limit_seconds
    failed_prerequisites: list[Check] = []
    ranks: Ranks | None = None
    try:
        for check in checks:
            began = time.monotonic()
            obstacles = [each.name for each in failed_prerequisites if each.launch == check.launch]
            if began >= deadline:
                outcome = Outcome("not run", detail=f"The part had used up its {limit_seconds:g} seconds.")
            elif obstacles:
                outcome = Outcome("not run", detail=f"It needs {obstacles[0]!r} to pass.")
            else:
                if ranks and ranks.launch != check.launch:
                    ranks.stop()
                if not (ranks and ranks.is_alive):
                    ranks = Ranks(check.launch, gpus)
                outcome = ranks.run(check, deadline)
            if outcome.is_failure and check.is_prerequisite:
                failed_prerequisites.append(check)
            yield check, outcome, time.monotonic() - began
    finally:
        if ranks:
            ranks.stop()
