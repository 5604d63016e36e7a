"""The loss of one whole batch, as a weighted sum of its pieces' losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.program import Program
from autopar.samples.reading import Reading, counts_labels
from autopar.samples.rescaling import factor_dtype, rescaled
from autopar.samples.values import Values
from autopar.samples.weighting import Match, Weight, divisor


@dataclass(frozen=True)
class Weighted:
    """What a piece runs, and what its loss is multiplied by."""

    program: Program
    weight: Weight
    inputs: Sequence[torch.Tensor] = ()
    """Those that `program` reads beyond the piece's own."""


class BatchLoss:
    def __init__(self, reading: Reading, values: Values, matches: dict[fx.Graph, Match]) -> None:
        """Counts at once, before a piece can change an input. `matches` is filled, and serves later batches too."""
        self._reading, self._values, self._matches = reading, values, matches
        with torch.no_grad():
            self._divisors = {term: divisor(term, values) for term in reading.terms}
            self._totals = [values(each) for each in reading.totals]

    def weigh(self, share: float, piece: Values) -> Weighted:
        """For a piece with this share of the samples."""
        reading, program = self._reading, piece.program
        if program.graph not in self._matches:
            self._matches[program.graph] = Match(reading, self._values, piece)
        match = self._matches[program.graph]
        with torch.no_grad():
            weights = {
                match.twins[term]: scale * _ratio(divisor(match.twins[term], piece), self._divisors[term])
                for term, scale in match.scales(self._values, piece).items()
            }
        # A piece without labels has a mean of NaN, which would reach a learned scale's gradient.
        may_share = not reading.totals and not reading.has_learned_scale
        if may_share and (common := _common_weight(weights, share, reading.has_addend)) is not None:
            return Weighted(program, common)
        factors = {term: weight / share for term, weight in weights.items() if not _equals(weight, share)}
        if (terms := tuple(factors)) not in match.rescaled:
            totals = [match.twins[each] for each in reading.totals]
            match.rescaled[terms] = rescaled(program, terms, totals, len(piece.tensors))
        device = piece.device
        given = [torch.as_tensor(each, dtype=factor_dtype(term), device=device) for term, each in factors.items()]
        return Weighted(match.rescaled[terms], share, [*given, *self._totals])


def _ratio(part: Weight, whole: Weight) -> Weight:
    if isinstance(whole, torch.Tensor):
        return torch.where(whole == 0, 0.0, part / whole)
    return part / whole if whole else 0.0


def _equals(weight: Weight, number: Weight) -> bool:
    are_numbers = not isinstance(weight, torch.Tensor) and not isinstance(number, torch.Tensor)
    return are_numbers and math.isclose(weight, number, rel_tol=1e-13)


def _common_weight(weights: dict[fx.Node, Weight], share: float, has_addend: bool) -> Weight | None:
    """One weight that is right for all of the loss, so that the piece's own graph can run."""
    if any(counts_labels(term) and ops.argument(term, "weight") is not None for term in weights):
        return None  # Labels that all weigh nothing would put NaN into the gradients.
    needed: list[Weight] = [*weights.values(), *([share] if has_addend or not weights else [])]
    first, *others = needed
    return first if all(_equals(each, first) for each in others) else None
