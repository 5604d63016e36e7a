"""The one-screen summary of what the passes decided."""

from collections.abc import Sequence

from autopar.ir.listing import format_bytes
from autopar.passes.order import Outcome
from autopar.planner.resolve import Resolution


def headline(model_name: str, outcomes: Sequence[Outcome], resolution: Resolution) -> str:
    parameters = outcomes[0].program.parameters
    count, trainable = sum(each.numel for each in parameters), sum(each.numel for each in parameters if each.trainable)
    size = format_bytes(sum(each.nbytes for each in parameters))
    ranks = f"{resolution.mesh.world_size} x {resolution.cluster.device.name}"
    return f"{model_name}: {count:,} parameters ({trainable:,} trainable, {size}) on {ranks}\n{resolution.strategy}"


def explanation(model_name: str, outcomes: Sequence[Outcome], resolution: Resolution) -> str:
    program = outcomes[-1].program
    lines = [headline(model_name, outcomes, resolution)]
    for outcome in outcomes:
        decisions = "\n".join(map(str, outcome.decisions)).splitlines()
        lines += [f"{outcome.name}:", *(f"  {line}" for line in decisions)] if decisions else []
    sizes = ", ".join(f"{each.symbol}={each.hint}" for each in program.symbols)
    basis = f" at {sizes}" if sizes else "" if program.is_traced else " without activations (not traced yet)"
    prediction = str(resolution.costs(program).predict(program)).splitlines()
    return "\n".join((*lines, f"predicted for rank {program.rank}{basis}:", *(f"  {line}" for line in prediction)))
