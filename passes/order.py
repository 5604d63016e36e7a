"""The passes in order, and the runner that verifies the program after each."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from autopar.errors import VerifierError
from autopar.ir.program import Program
from autopar.ir.verifier import verify
from autopar.passes.bucket_communication import bucket_communication
from autopar.passes.context import Context, Decision
from autopar.passes.sequence_parallel import sequence_parallel
from autopar.passes.sharding_partition import sharding_partition
from autopar.passes.tensor_parallel import tensor_parallel

PASSES: dict[str, Callable[[Program, Context], Program]] = {
    "capture": lambda program, context: program,
    "tensor_parallel": tensor_parallel,
    "sequence_parallel": sequence_parallel,
    "sharding_partition": sharding_partition,
    "bucket_communication": bucket_communication,
}


@dataclass(frozen=True)
class Outcome:
    """What one pass made and decided."""

    name: str
    program: Program
    decisions: tuple[Decision, ...]


def run_passes(program: Program, context: Context) -> list[Outcome]:
    outcomes = []
    for name, run in PASSES.items():
        own = replace(context, decisions=[])
        before, program = program, run(program, own)
        try:
            if program is not before or not outcomes:
                verify(program)
        except VerifierError as error:
            raise VerifierError(f"After the pass {name}: {error}") from None
        outcomes.append(Outcome(name, program, tuple(own.decisions)))
    return outcomes
