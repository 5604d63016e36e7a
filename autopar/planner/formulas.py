"""An estimate's memory and time as short expressions of the micro-batch and the sequence length."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import sympy

from autopar.cost_models import compute
from autopar.cost_models.prediction import Prediction
from autopar.cost_models.sizes import Sizes
from autopar.planner.estimator import Estimate
from autopar.planner.search.bounds import Totals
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
    profile = estimate.prediction.heaviest.profile
    costs, sizes = profile.costs, profile.costs.hints

    def anchored(expression: Any, value: float) -> sympy.Expr:
        """As a polynomial, plus the constant that makes it `value` at the estimate's sizes."""
        smooth = sympy.sympify(expression).replace(FloorDiv, lambda top, bottom: top / bottom)
        smooth = sympy.expand(smooth.xreplace({each: costs.sizes(each) for each in smooth.free_symbols - sizes.keys()}))
        return smooth + (value - smooth.xreplace(sizes))

    def peak_moment(symbol: sympy.Symbol, size: int) -> int:
        return int(profile.live_at(Sizes({**sizes, symbol: size}), costs.accumulating).argmax())

    seconds = anchored(_local_seconds(estimate.prediction), estimate.step_seconds)
    # The peak moves as sizes change, so add the moment of the true peak at each limit until the limits stand.
    peaks: dict[int, sympy.Expr] = {}
    moments, lifetimes = {int(profile.live_bytes.argmax())}, profile.lifetimes(costs.accumulating)
    while moments:
        for each in sorted(moments):
            peaks[each] = anchored(lifetimes.expression_at(each), int(profile.live_bytes[each]))
        found = Formulas(sympy.Max(*peaks.values(), evaluate=False), seconds, dict(sizes), estimate.budget_bytes)
        moments = {peak_moment(each, found.largest(each.name) or 1) for each in sizes} - peaks.keys()
    return found


def _local_seconds(prediction: Prediction) -> sympy.Expr:
    """Each op's time grows with its FLOPs, or with its bytes if it has none. A pipeline's bubble grows with them."""
    costs, program = prediction.heaviest.costs, prediction.heaviest.program
    device, table = costs.cluster.device, costs.timetable
    rates: dict[Any, float] = defaultdict(float)
    for stage, copies in Counter(prediction.stages).items():
        totals = Totals(stage)
        kernels = totals.kernels["forward"] + totals.kernels["backward"]
        calls = totals.collectives["forward"] + totals.collectives["backward"]
        priced = [(call.nbytes, count * costs.collective_seconds(call, program)) for call, count in calls.items()]
        for work, count in kernels.items():
            seconds = compute.seconds(work, device, costs.sizes) - device.op_seconds
            priced.append((work.flops or work.moved_bytes, count * seconds))
        for amount, seconds in priced:
            if seconds > 0 and costs.sizes(amount):
                rates[amount] += copies * seconds / costs.sizes(amount)
    passes = (
        table.micro_batches
        / table.ranks
        * prediction.step_seconds
        / (prediction.step_seconds - prediction.bubble_seconds)
    )
    return passes * sympy.Add(*(rate * amount for amount, rate in rates.items()))
