"""What `with model.profile() as report:` gives."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from autopar.compiler.engine import Engine
from autopar.compiler.traces import at_sizes
from autopar.errors import AutoparError
from autopar.ir.listing import format_bytes, format_seconds
from autopar.profiling.advice import advice, busy_seconds
from autopar.profiling.expectation import Expectation
from autopar.profiling.measuring import PARTS, Measured, Meter
from autopar.profiling.timeline import trace_events
from autopar.report.text_table import text_table
from autopar.runtime.comm.stopwatch import Span
from autopar.samples.example import Example

_ALL_TIMELINES_UP_TO = 16
"""Ranks. In a larger job each has its own and the slowest one's."""
_LABELS = {"communication": "exposed communication"}


@contextmanager
def profiled(engine: Engine) -> Iterator["Report"]:
    world = engine.world
    if world.stopwatch is not None:
        raise AutoparError("This model is being profiled already. End the outer `with model.profile()` block first.")
    world.roll_call("entering model.profile()")
    report, meter = Report(), Meter(engine)
    meter.start()
    try:
        yield report
    finally:
        meter.stop()
    report._conclude(engine, meter)


class Report:
    """Measured steps beside their prediction. It is ready on every rank once the block has ended.

    Times are the mean step's on the slowest rank. Reading it talks to no other rank.
    """

    def __init__(self) -> None:
        self._measured: list[Measured] = []
        self._spans: dict[int, list[Span]] = {}
        self._expected: Expectation | None = None
        self._team = 1

    def _conclude(self, engine: Engine, meter: Meter) -> None:
        world, spans = engine.world, meter.stopwatch.spans()
        ranks = world.together("leaving model.profile()", lambda: meter.measured(spans))
        self._measured = [each for each in ranks if each]
        if len(self._measured) < len(ranks):
            self._measured = []
            raise AutoparError("model.profile() saw no training step. Run forward and backward inside the block.")
        self._team = world.size // world.mesh.size("batch")
        if world.size <= _ALL_TIMELINES_UP_TO:
            self._spans = dict(enumerate(world.together("sharing its timeline", lambda: spans)))
        else:
            slowest = world.share("sharing its timeline", spans, self.slowest_rank)
            self._spans = {self.slowest_rank: slowest, world.rank: spans}
        if meter.latest:
            traced, call = meter.latest
            program = replace(at_sizes(traced, call).program, example=Example(traced, call, world.device))
            own, strategy = ranks[world.rank], engine.resolution.strategy
            assert own
            seen = replace(
                strategy, micro_batches=max(1, round(own.calls)), optimizer=meter.optimizer or strategy.optimizer
            )
            resolution = replace(engine.resolution, strategy=seen, verifies=False, memo={})
            self._expected = Expectation(resolution, program, own.seconds["optimizer"] > 0)

    @property
    def _ranks(self) -> list[Measured]:
        if not self._measured:
            raise AutoparError("The report is not ready. Read it after the `with model.profile()` block has ended.")
        return self._measured

    @property
    def slowest_rank(self) -> int:
        """The one that works longest, and so waits least for the others."""
        return max(range(len(self._ranks)), key=lambda rank: busy_seconds(self._ranks[rank]))

    @property
    def steps(self) -> int:
        """Without those that compiled, unless all did."""
        return self._ranks[self.slowest_rank].steps

    @property
    def seconds(self) -> dict[str, float]:
        """Of `"compute"`, `"communication"`, `"optimizer"` and `"host"`. They add up to the step."""
        return dict(self._ranks[self.slowest_rank].seconds)

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def predicted_seconds(self) -> dict[str, float] | None:
        """By the same parts. None, like `mfu`, if all calls ran eagerly."""
        return self._expected.seconds if self._ranks and self._expected else None

    @property
    def tokens_per_second(self) -> float:
        """Of all ranks, padding included. Where the inputs are not rows of tokens, samples."""
        return sum(each.tokens for each in self._ranks) / self._team / self.step_seconds

    @property
    def mfu(self) -> float | None:
        return self._expected.ideal_seconds / self.step_seconds if self._ranks and self._expected else None

    @property
    def memory_bytes(self) -> dict[str, int]:
        """Each kind's largest on any rank, and on GPUs the allocator's `"peak"`."""
        kinds = {kind: max(each.memory_bytes[kind] for each in self._ranks) for kind in self._ranks[0].memory_bytes}
        peaks = [each.peak_bytes for each in self._ranks if each.peak_bytes is not None]
        return kinds | ({"peak": max(peaks)} if peaks else {})

    @cached_property
    def advice(self) -> list[str]:
        """Up to three changes, the most promising first."""
        return advice(self._ranks, self.slowest_rank, self._expected)

    def write_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file for ui.perfetto.dev. One rank is enough."""
        predicted = self._expected.prediction.heaviest if self._ranks and self._expected else None
        content = {"traceEvents": list(trace_events(self._spans, predicted)), "displayTimeUnit": "ms"}
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(json.dumps(content), encoding="utf-8")
        except OSError as error:
            raise AutoparError(
                f"{os.fspath(path)!r} cannot be written: {error.strerror}. Give another path."
            ) from error

    def __str__(self) -> str:
        count, slowest = len(self._ranks), self._ranks[self.slowest_rank]
        heading = f"Mean of {slowest.steps} step(s) on {count} rank(s)"
        heading += f", without {slowest.left_out} that compiled" * bool(slowest.left_out)
        lines = [heading, "", text_table([("", "measured", "predicted"), *self._rows()], labels=1), ""]
        if count > 1:
            busy = sorted(map(busy_seconds, self._ranks))
            lines.append(
                f"Slowest rank: {self.slowest_rank}, which works for {format_seconds(busy[-1])} of a step; "
                f"the fastest works for {format_seconds(busy[0])}."
            )
        lines.append("What would help most:" if self.advice else "No single change is likely to help much.")
        return "\n".join((*lines, *(f"  {number}. {each}" for number, each in enumerate(self.advice, 1))))

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        expected, step, predicted = self._expected, self.step_seconds, self.predicted_seconds or {}
        total, tokens = sum(predicted.values()), self.tokens_per_second * step
        yield "step", format_seconds(step), format_seconds(total) if total else "-"
        for part in PARTS:
            theirs = format_seconds(predicted[part]) if predicted else "-"
            yield f"  {_LABELS.get(part, part)}", format_seconds(self.seconds[part]), theirs
        for label, amount in {"tokens/s": tokens, "tokens/s per rank": tokens / len(self._ranks)}.items():
            yield label, f"{amount / step:,.0f}", f"{amount / total:,.0f}" if total else "-"
        if expected:
            yield "MFU", f"{expected.ideal_seconds / step:.1%}", f"{expected.ideal_seconds / total:.1%}"
        measured = self.memory_bytes
        planned = expected.memory_bytes | {"peak": expected.prediction.peak_bytes} if expected else {}
        yield "memory", "", ""
        for kind in measured | planned:
            own, theirs = (format_bytes(each[kind]) if kind in each else "-" for each in (measured, planned))
            yield f"  {kind}", own, theirs
