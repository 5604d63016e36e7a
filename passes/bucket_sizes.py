"""The bucket sizes worth weighing, and how a size cuts a row of parameters into runs."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from autopar.ir.program import Program
from autopar.strategy import Strategy, setting

# Sharding frees memory only if the few buckets in flight are a small part of the model.
_FEWEST_BUCKETS = 16
_SMALLEST_BYTES = 2**18
_NEGLIGIBLE_BYTES = 2**20
"""Beside whole weights, a bucket of this size is worth more in host time than it costs in memory."""
_LARGEST_BYTES = 2**30


def candidate_sizes(program: Program, strategy: Strategy, cuts: bool = False) -> list[int]:
    """Where the size `cuts` the tensors, per-rank optimizer files depend on it."""
    if strategy.bucket_mb != "auto":
        return [int(strategy.bucket_mb * 2**20)]
    travelling = sum(
        each.nbytes for each in program.parameters if each.trainable or setting(strategy, "zero", each.name)[0] == 3
    )
    largest = min(_LARGEST_BYTES, travelling // (_FEWEST_BUCKETS if program.mesh.size("shard") > 1 else 1))
    if not cuts and all(setting(strategy, "zero", each.name)[0] != 3 for each in program.parameters):
        largest = max(largest, min(_NEGLIGIBLE_BYTES, travelling // 3))
    if program.repeats:
        # A bucket of several blocks would have no place in a graph where one stands for them all.
        prefix = f"{program.repeats[-1].module}."
        largest = min(largest, sum(each.nbytes for each in program.parameters if each.name.startswith(prefix)))
    powers = (_SMALLEST_BYTES * 2**exponent for exponent in range(13))
    return [*(size for size in powers if size < largest), largest]


@lru_cache(maxsize=2**14)
def _block(name: str) -> str:
    """`layers.3.` for `layers.3.mlp.weight`, and nothing for a name without a number."""
    found = re.match(r"(.*?\.)??\d+\.", name)
    return found[0] if found else ""


def runs_within(program: Program, parameters: Iterable[int], limit_bytes: int) -> Iterator[list[int]]:
    """Consecutive runs of at most `limit_bytes`. A larger parameter is a run of its own.

    A block that fills over half a run shares none, so that all such blocks are divided alike.
    """
    run: list[int] = []
    nbytes = 0
    for name, members in groupby(parameters, lambda index: _block(program.parameters[index].name)):
        sizes = {index: program.parameters[index].nbytes for index in members}
        stands_alone = bool(name) and 2 * sum(sizes.values()) > limit_bytes
        if stands_alone:
            nbytes = limit_bytes + 1
        for index, size in sizes.items():
            if run and nbytes + size > limit_bytes:
                yield run
                run = []
            nbytes = nbytes + size if run else size
            run.append(index)
        if stands_alone:
            nbytes = limit_bytes + 1
    if run:
        yield run
