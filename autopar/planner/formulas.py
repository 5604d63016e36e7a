"""An estimate's memory and time as short expressions of the micro-batch and the sequence length."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from autopar.cost_models.compute import work
from autopar.cost_models.prediction import CostModel
from autopar.ir import ops
from autopar.ir.collectives import collective
from autopar.planner.estimator import Estimate
from autopar.strategy import timetable
from autopar.torch_private import FloorDiv

_LARGEST_SIZE = 2**24
_NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Formulas:
    peak_bytes: sympy.Expr
    step_seconds: sympy.Expr
    sizes: dict[sympy.Symbol, int]
    """Those of the estimate. The formulas are exact there, and hold its decisions fixed elsewhere."""
    budget_bytes: int

    def largest(self, name: str) -> int | None:
        """The largest value of one size that fits while the others stay; 0 if none does, None if it is not a size."""
        symbol = next((each for each in self.sizes if each.name == name), None)
        if symbol is None:
            return None
        peak = self.peak_bytes.xreplace({each: value for each, value in self.sizes.items() if each != symbol})
        return bisect_left(
            range(1, _LARGEST_SIZE + 1), True, key=lambda size: bool(peak.xreplace({symbol: size}) > self.budget_bytes)
        )

    def __str__(self) -> str:
        lines = [f"peak bytes   = {self._short(self.peak_bytes)}", f"step seconds = {self._short(self.step_seconds)}"]
        for name, title in (("seq", "longest sequence"), ("batch", "largest micro-batch")):
            if (size := self.largest(name)) is not None:
                others = ", ".join(f"{each}={value}" for each, value in self.sizes.items() if each.name != name)
                lines.append(f"{title} that fits{f' at {others}' if others else ''}: {size or 'none'}")
        return "\n".join(lines)

    def _short(self, expression: sympy.Expr) -> sympy.Expr:
        if isinstance(expression, sympy.Max):
            return sympy.Max(*map(self._short, expression.args), evaluate=False)
        total = abs(expression.xreplace(self.sizes))
        terms = (
            each for each in sympy.Add.make_args(expression) if abs(each.xreplace(self.sizes)) > _NEGLIGIBLE * total
        )
        return sympy.Add(*(sympy.Float(factor, 4) * rest for factor, rest in (each.as_coeff_Mul() for each in terms)))


def formulas(estimate: Estimate) -> Formulas:
    detail = estimate.detail
    sizes = detail.costs.hints

    def anchored(expression: Any, value: float) -> sympy.Expr:
        """As a polynomial, plus the constant that makes it `value` at the estimate's sizes."""
        smooth = sympy.sympify(expression).replace(FloorDiv, lambda top, bottom: top / bottom)
        smooth = sympy.expand(
            smooth.xreplace({each: detail.costs.sizes(each) for each in smooth.free_symbols - sizes.keys()})
        )
        return smooth + (value - smooth.xreplace(sizes))

    activations, total = detail.activation_bytes(detail.costs), np.sum([*detail.memory_bytes.values()], axis=0)
    seconds = anchored(_passes(estimate) * _local_seconds(estimate), estimate.step_seconds)

    def peak_position(symbol: sympy.Symbol, size: int) -> int:
        costs = CostModel(estimate.cluster, detail.costs.optimizer, {**sizes, symbol: size})
        growth = detail.activation_bytes(costs) - activations
        return int(np.argmax(total + np.append(growth, growth[-1])))

    # The peak moves as sizes change, so add the moment of the true peak at each limit until the limits stand.
    peaks: dict[int, sympy.Expr] = {}
    positions = {detail.peak_position}
    while positions:
        for each in sorted(positions):
            peaks[each] = anchored(detail.activations_at(min(each, len(activations) - 1)), int(total[each]))
        found = Formulas(sympy.Max(*peaks.values(), evaluate=False), seconds, dict(sizes), estimate.budget_bytes)
        positions = {peak_position(each, found.largest(each.name) or 1) for each in sizes} - peaks.keys()
    return found


def _passes(estimate: Estimate) -> float:
    """How many runs of the whole model on a micro-batch take as long as the step's local work and its bubble."""
    table, local = timetable(estimate.strategy), estimate.detail.local
    loads = [sum(each.seconds(local.elapsed)) for each in local.stages(table.stages)]
    busiest = max(sum(loads[rank :: table.ranks]) for rank in range(table.ranks))
    return (table.micro_batches * busiest + estimate.bubble_seconds) / sum(loads)


def _local_seconds(estimate: Estimate) -> sympy.Expr:
    """Each op's time grows with its FLOPs, or with its bytes if it has none."""
    unrolling, costs = estimate.detail.unrolling, estimate.detail.costs
    rates: dict[Any, float] = {}
    for node, count in zip(unrolling.nodes, unrolling.counts(), strict=True):
        if node.target in ops.STARTS:
            call = collective(unrolling.program, node, 0)
            amount, seconds = call.nbytes, costs.collective_seconds(call, unrolling.program)
        else:
            cost = work(node)
            amount, seconds = cost.flops or cost.moved_bytes, costs.node_seconds(node) - costs.cluster.device.op_seconds
        if seconds > 0 and costs.sizes(amount):
            rates[amount] = rates.get(amount, 0.0) + int(count) * seconds / costs.sizes(amount)
    return sympy.Add(*(rate * amount for amount, rate in rates.items()))
