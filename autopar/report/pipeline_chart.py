"""Every stage of a pipeline: what it holds, what it costs, and when each rank works."""

import re
from collections import defaultdict
from dataclasses import replace

from autopar.cost_models.prediction import Prediction, StageCost
from autopar.cost_models.profile import Profile
from autopar.ir.listing import format_bytes, format_seconds
from autopar.ir.pipeline import Task
from autopar.report.drawing import LEFT, RIGHT, chart, label, legend, time_axis
from autopar.report.markup import Markup, caption, join, number, table, tag
from autopar.report.memory_chart import memory_bar

_MOST_TASKS = 4000
_STYLES = {"forward": "forward", "returning": "backward", "update": "the weights' gradients, put off"}
_HEADER = ("stage", "rank", "modules", "forward", "backward", "in flight", "peak", "memory by kind")


def pipeline_chart(prediction: Prediction, budget_bytes: int) -> Markup:
    return join((_timetable(prediction), _stages(prediction, budget_bytes)))


def _timetable(prediction: Prediction) -> Markup:
    stages, whole = prediction.stages, prediction.heaviest.costs.timetable
    groups = max(1, _MOST_TASKS // (3 * whole.stages * whole.ranks))
    shown = replace(whole, micro_batches=min(whole.micro_batches, groups * whole.ranks))

    def seconds(task: Task) -> float:
        stage = stages[task.stage]
        is_last = task.micro_batch == shown.micro_batches - 1
        if not task.is_backward:
            return stage.timelines["forward"].seconds
        urgent = stage.early_backward.seconds * (1 - stage.late_share) if whole.kind == "zero_bubble" else None
        both = (stage.timelines["backward"] if is_last else stage.early_backward).seconds
        return both if urgent is None else both - urgent if task.is_late else urgent

    times = shown.times(seconds, lambda task: stages[task.stage - task.is_backward].message_seconds)
    end = max(stop for _, stop in times.values()) or 1.0
    pitch, scale = 26 if whole.ranks <= 16 else 15, (RIGHT - LEFT) / end
    paths: dict[str, list[str]] = defaultdict(list)
    for task, (start, stop) in times.items():
        turn, rank = divmod(task.stage, whole.ranks)
        width = (stop - start) * scale
        style = ("update" if task.is_late else "returning" if task.is_backward else "forward") + " later" * (turn % 2)
        left, top, drawn = number(LEFT + start * scale), rank * pitch + 2, number(width - min(0.8, width / 5))
        paths[style].append(f"M{left} {top}h{drawn}v{pitch - 4}h-{drawn}Z")
    parts = []
    for rank in range(whole.ranks):
        parts.append(tag("rect", x=LEFT, y=rank * pitch + 2, width=RIGHT - LEFT, height=pitch - 4, class_="lane"))
        parts.append(label(f"pp rank {rank}", LEFT - 8, (rank + 0.5) * pitch + 4, "end"))
    parts += [tag("path", d="".join(each), class_=style) for style, each in paths.items()]
    bottom = whole.ranks * pitch + 6
    count = f"{shown.micro_batches} of the {whole.micro_batches}" if shown != whole else f"all {whole.micro_batches}"
    text = (
        f"The {whole.kind} schedule with {count} micro-batches. Gaps are idle time: the busiest rank has "
        f"{format_seconds(prediction.bubble_seconds)} of bubble in a step."
    )
    paler = " A rank's stages alternate between full and pale colours." * (whole.virtual_stages > 1)
    return join(
        (
            caption(text + paler),
            chart(text, bottom + 22, *parts, time_axis(end, bottom)),
            legend(each for each in _STYLES.items() if each[0] in paths),
        )
    )


def _stages(prediction: Prediction, budget_bytes: int) -> Markup:
    timetable, mesh = prediction.heaviest.costs.timetable, prediction.heaviest.program.mesh
    profiles = [_profile(prediction, stage) for stage in range(timetable.stages)]
    largest_bytes = max(budget_bytes, prediction.peak_bytes)
    rows = [
        (
            str(number),
            str(number % timetable.ranks * mesh.stride("pp")),
            _modules(stage, number),
            format_seconds(stage.timelines["forward"].seconds),
            format_seconds(stage.early_backward.seconds),
            str(profile.in_flight),
            format_bytes(profile.peak_bytes),
            memory_bar(profile.peak_by_kind(), budget_bytes, largest_bytes),
        )
        for number, (stage, profile) in enumerate(zip(prediction.stages, profiles, strict=True))
    ]
    note = "Times are of one micro-batch. A peak is that of the stage's rank while it runs the stage."
    return join((table(_HEADER, rows, "figures rest"), caption(note)))


def _profile(prediction: Prediction, stage: int) -> Profile:
    """One program stands for all the stages with its work, but later ranks have fewer forwards in flight."""
    if stage == prediction.heaviest.program.stage:
        return prediction.heaviest.profile
    stand_in, timetable = prediction.stages[stage].profile, prediction.heaviest.costs.timetable
    in_flight = timetable.in_flight(stage % timetable.ranks)
    return stand_in if in_flight == stand_in.in_flight else Profile(stand_in.program, stand_in.costs, in_flight)


def _modules(stage: StageCost, number: int) -> str:
    """The first and the last, with a numbered block as one."""
    program = stage.program
    assert program.cut
    own = [
        (each.name, homes) for each, homes in zip(program.parameters, program.cut.homes, strict=True) if number in homes
    ]
    names = [name for name, homes in own if min(homes) == number] or [name for name, _ in own]
    modules = [(re.match(r"(.*?\.)??\d+(?=\.)", name) or [name.rpartition(".")[0] or name])[0] for name in names]
    return " to ".join(dict.fromkeys((modules[0], modules[-1]))) if modules else "no weights"
