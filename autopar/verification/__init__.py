"""`autopar.verify`: run the program after each pass on local CPU ranks, and find the first that is wrong."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from autopar.capture.call import split_example
from autopar.errors import AutoparError
from autopar.passes.order import PASSES
from autopar.passes.user_pass.definition import Pass, check_passes
from autopar.planner.degrees import with_degrees
from autopar.strategy import Strategy, as_strategy
from autopar.verification.check import check_rank
from autopar.verification.launch import run_on_ranks
from autopar.verification.report import Report

_DEADLINE_SECONDS = 1800


def verify(
    model: nn.Module,
    strategy: Strategy | dict[str, Any] | str,
    example_inputs: Any,
    *,
    world_size: int,
    passes: Sequence[Pass] = (),
) -> Report:
    """Compare one forward and backward with the original model's, after each pass, on `world_size` local CPU ranks.

    Call it from one process: it starts the ranks itself, and they work on copies of the model. The report is
    printable and has `ok`. What `compile` would refuse raises an `AutoparError` here too.
    """
    if not isinstance(model, nn.Module):
        raise AutoparError(f"verify takes an nn.Module, not a {type(model).__name__}.")
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise AutoparError(f"world_size={world_size!r} is not valid. Give a whole number of ranks, 1 or more.")
    with_degrees(as_strategy(strategy), world_size)
    split_example(example_inputs)
    check_passes(passes, [each.name for each in PASSES])
    arguments = (model, as_strategy(strategy), example_inputs, passes)
    return run_on_ranks(check_rank, arguments, world_size, _DEADLINE_SECONDS)
