"""Whether the planner may cut a model's batch: only if the pieces are sure to add up to the whole."""

from typing import Any

import sympy
import torch
from torch import fx

from autopar.capture.call import Call
from autopar.capture.traced import Trace
from autopar.ir.facts import facts
from autopar.samples.batch_loss import BatchLoss
from autopar.samples.cut import find_cut, loss_result
from autopar.samples.values import Values
from autopar.samples.weighting import InexactError


class _Sketch(Values):
    """Made-up values of the right shapes. Whether pieces can be weighted depends on the graph alone."""

    def _compute(self, node: fx.Node) -> Any:
        value = facts(node).value
        return torch.zeros(list(map(self, value.shape)), dtype=value.dtype, device="cpu")

    def _size(self, symbol: sympy.Symbol) -> Any:
        return self.sizes.get(symbol, len(next(each for each in self.tensors if each.ndim)))


def obstacle_to_cutting(whole: tuple[Trace, Call], other: tuple[Trace, Call]) -> str | None:
    """Why micro-batches might change the result. The two calls differ in their number of samples."""
    if (loss := loss_result(whole[0])) is None:
        return "the model returns no loss for these inputs, and a loss_fn would see one micro-batch at a time"
    cut = find_cut(*whole, loss)
    for obstacle in (*cut.reading.conflicts, *cut.reading.interactions):
        return str(obstacle)
    if cut.counter[1] or not cut.reading.reaches_results:
        return "dimension 0 of the inputs does not count the samples"
    if cut.reading.even_masks:
        return "masked_scatter may give some samples more rows of another input than others"
    batch, piece = (_Sketch(trace.program, trace.variables(call), trace.constants) for trace, call in (whole, other))
    try:
        BatchLoss(cut.reading, batch, {}).weigh(other[1].shapes[cut.counter[0]][0] / cut.samples(whole[1]), piece)
    except InexactError as error:
        return str(error.cause)
    return None
