"""What was weighed: whole strategies for a plan, and each pass's alternatives for a compiled program."""

from collections.abc import Sequence

from autopar.planner.estimator import Estimate
from autopar.report.drawing import legend
from autopar.report.explanation import Explanation
from autopar.report.figures import Run, columns, meanings
from autopar.report.markup import Markup, caption, join, table, tag
from autopar.report.memory_chart import memory_bar
from autopar.report.step import KINDS


def strategies(estimates: Sequence[Estimate], run: Run) -> Markup:
    cells, largest_bytes = columns(estimates, run), max(max(e.peak_bytes, e.budget_bytes) for e in estimates)
    explained = meanings(cells)
    for index, each in enumerate(estimates):
        if overrides := "\n".join(f"{name}: {dict(own)}" for name, own in each.strategy.overrides.items()):
            cells["zero"][index] = tag("abbr", cells["zero"][index], title=overrides)
        if not each.fits or each.is_tight:
            cells["GiB"][index] = tag("span", cells["GiB"][index], class_="over")
    cells["memory by kind"] = [
        memory_bar(each.prediction.memory_bytes, each.budget_bytes, largest_bytes) for each in estimates
    ]
    return join(
        (
            caption("The dashed line is a rank's budget. The charts below are of the first plan."),
            table(list(cells), zip(*cells.values(), strict=True), "figures"),
            legend((kind, kind) for kind in KINDS if any(each.prediction.memory_bytes.get(kind) for each in estimates)),
            caption(". ".join(explained) + "."),
        )
    )


def alternatives(explanation: Explanation) -> Markup:
    rows = [
        (outcome.name, each.subject, tag("b", each.choice), "\n".join(each.alternatives).replace("; ", "\n"))
        for outcome in explanation.outcomes
        for each in explanation.resolution.decisions(outcome)
        if each.alternatives
    ]
    if not rows:
        return caption("The strategy left the passes nothing to weigh.")
    introduction = caption("What the passes weighed, with the predicted cost of each option.")
    return join((introduction, table(("pass", "decision", "chosen", "weighed"), rows)))
