"""The passes in order, and the runner that verifies the program after each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from autopar.errors import VerifierError
from autopar.ir.program import Program
from autopar.ir.verifier import verify
from autopar.passes.bucket_communication import bucket_communication
from autopar.passes.chunked_loss import chunked_loss
from autopar.passes.context import Context, Decision
from autopar.passes.offload import offload
from autopar.passes.overlap import overlap
from autopar.passes.pipeline_split import pipeline_split
from autopar.passes.precision import precision
from autopar.passes.recompute import recompute
from autopar.passes.sequence_parallel import sequence_parallel
from autopar.passes.sharding_partition import sharding_partition
from autopar.passes.tensor_parallel import tensor_parallel
from autopar.passes.user_pass import run_user_pass
from autopar.passes.user_pass.definition import Pass

PASSES: dict[str, Callable[[Program, Context], Program]] = {
    "capture": lambda program, context: program,
    "precision": precision,
    "chunked_loss": chunked_loss,
    "tensor_parallel": tensor_parallel,
    "sequence_parallel": sequence_parallel,
    "pipeline_split": pipeline_split,
    "sharding_partition": sharding_partition,
    "recompute": recompute,
    "overlap": overlap,
    "bucket_communication": bucket_communication,
    "offload": offload,
}


@dataclass(frozen=True)
class Outcome:
    """What one pass made and decided."""

    name: str
    program: Program
    decisions: tuple[Decision, ...]


def _in_order(passes: Sequence[Pass]) -> list[tuple[str, Callable[[Program, Context], Program]]]:
    """Each of the user's passes comes right after the one that it follows, or after those listed earlier that do."""

    def followers(name: str) -> list[tuple[str, Callable[[Program, Context], Program]]]:
        steps: list[tuple[str, Callable[[Program, Context], Program]]] = []
        for each in passes:
            if each.after == name:
                steps += [(each.name, partial(run_user_pass, each)), *followers(each.name)]
        return steps

    return [step for name, run in PASSES.items() for step in ((name, run), *followers(name))]


def run_passes(program: Program, context: Context, passes: Sequence[Pass] = ()) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for name, run in _in_order(passes):
        own = replace(context, decisions=[])
        before, program = program, run(program, own)
        try:
            if program is not before or not outcomes:
                verify(program)
        except VerifierError as error:
            raise VerifierError(f"After the pass {name}: {error}") from None
        outcomes.append(Outcome(name, program, tuple(own.decisions)))
    return outcomes
