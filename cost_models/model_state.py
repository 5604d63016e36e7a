"""The bytes of weights, gradients and optimizer state that one rank holds."""

from collections.abc import Iterable
from dataclasses import dataclass

from autopar.cost_models.optimizers import OptimizerCost
from autopar.ir.program import Program
from autopar.ir.sharding import Segment


@dataclass(frozen=True)
class ModelState:
    weight_bytes: int
    gradient_bytes: int
    """What is left after backward."""
    optimizer_bytes: int
    largest_owned_bytes: int
    counter_bytes: int
    """The optimizer's scalars, such as each tensor's step count."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.counter_bytes


def model_state(
    program: Program, optimizer: OptimizerCost, index: int, segments: Iterable[Segment] | None = None
) -> ModelState:
    """For the rank at `index` in its shard group: of `segments`, by default those that are not offloaded."""
    if segments is None:
        segments = [each for each in program.partition.segments if not each.offload] if program.partition else []
    stored, padding, owned = 0, 0, []
    if program.partition is None:
        owned = [(each, each.shape) for number, each in enumerate(program.parameters) if program.holds(number)]
        stored = sum(parameter.nbytes for parameter, _ in owned)
    for segment in segments:
        bucket, ranks = segment.bucket, program.mesh.shard
        if not program.holds(bucket.slots[0].parameter):
            continue
        share = bucket.share(index, ranks)
        # At stage 0 the parameters keep their own storages, so there is no padding between them.
        whole = bucket.numel if segment.stage else sum(slot.numel for slot in bucket.slots)
        stored += (len(share) if segment.shards_masters else whole) * bucket.dtype.itemsize
        if segment.working_dtype:
            stored += (len(share) if segment.stage == 3 else bucket.numel) * segment.working_dtype.itemsize
        if all(program.parameters[each].trainable for each in bucket.parameters):
            padding += (
                len(share) - sum(len(bucket.owned(slot, index, ranks)) for slot in bucket.slots)
            ) * bucket.dtype.itemsize
        for slot in bucket.slots if share else ():
            parameter, numel = program.parameters[slot.parameter], len(bucket.owned(slot, index, ranks))
            owned.append((parameter, parameter.shape if numel == slot.numel else (numel,)))
    trained = [(each.dtype.itemsize, shape, each.numel) for each, shape in owned if each.trainable]
    sizes = [itemsize * (shape[0] if len(shape) == 1 else numel) for itemsize, shape, numel in trained]
    state = sum(itemsize * optimizer.state_numel(shape) for itemsize, shape, _ in trained)
    counters = 4 * optimizer.counters * len(trained)
    return ModelState(stored, sum(sizes) + padding, state, max(sizes, default=0), counters)
