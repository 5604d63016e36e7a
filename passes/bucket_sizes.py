"""The bucket sizes worth weighing, and how a size cuts a row of parameters into runs."""

from collections.abc import Iterable, Iterator

from autopar.ir.program import Program
from autopar.strategy import Strategy, setting

# Sharding frees memory only if the few buckets in flight are a small part of the model.
_FEWEST_BUCKETS = 16
_SMALLEST_BYTES = 2**18
_LARGEST_BYTES = 2**30


def candidate_sizes(program: Program, strategy: Strategy) -> list[int]:
    if strategy.bucket_mb != "auto":
        return [int(strategy.bucket_mb * 2**20)]
    travelling = sum(
        each.nbytes for each in program.parameters if each.trainable or setting(strategy, "zero", each.name)[0] == 3
    )
    largest = min(_LARGEST_BYTES, travelling // (_FEWEST_BUCKETS if program.mesh.shard > 1 else 1))
    powers = (_SMALLEST_BYTES * 2**exponent for exponent in range(13))
    return [*(size for size in powers if size < largest), largest]


def runs_within(program: Program, parameters: Iterable[int], limit_bytes: int) -> Iterator[list[int]]:
    """Consecutive runs of at most `limit_bytes`. A larger parameter is a run of its own."""
    run: list[int] = []
    nbytes = 0
    for index in parameters:
        size = program.parameters[index].nbytes
        if run and nbytes + size > limit_bytes:
            yield run
            run, nbytes = [], 0
        run.append(index)
        nbytes += size
    if run:
        yield run
