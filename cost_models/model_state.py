"""The bytes of weights, gradients and optimizer state that one rank holds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from autopar.cost_models.optimizers import OptimizerCost
from autopar.ir.program import Parameter, Program
from autopar.ir.sharding import Segment
from autopar.ir.whole_owners import assign_owners, needs_owner, round_bytes, state_load

_COPIES_IN_A_ROUND = 5
"""The weights, the gradients, their tensor-parallel slices, and the two buffers of an all-to-all."""


@dataclass(frozen=True)
class ModelState:
    weight_bytes: int
    gradient_bytes: int
    """What is left after backward."""
    optimizer_bytes: int
    largest_owned_bytes: int
    counter_bytes: int
    """The optimizer's scalars, such as each tensor's step count."""
    collected_bytes: int = 0
    """What a step holds for a while to show the optimizer whole tensors."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.counter_bytes


def model_state(
    program: Program, optimizer: OptimizerCost, index: int, segments: Iterable[Segment] | None = None
) -> ModelState:
    """For the rank at `index` in its shard group: of `segments`, by default those that are not offloaded."""
    if segments is None:
        segments = [each for each in program.partition.segments if not each.offload] if program.partition else []
    stored, padding = 0, 0
    owned: dict[int, Parameter] = {}
    updated: list[Parameter] = []
    wholes, collected_bytes = _wholes(program, optimizer, index)
    if program.partition is None:
        owned = {number: each for number, each in enumerate(program.parameters) if program.holds(number)}
        stored, updated = sum(parameter.nbytes for parameter in owned.values()), list(owned.values())
    for segment in segments:
        bucket, ranks = segment.bucket, program.mesh.size("shard")
        if not program.holds(bucket.slots[0].parameter):
            continue
        share = bucket.share(index, ranks)
        # At stage 0 the parameters keep their own storages, so there is no padding between them.
        whole = bucket.numel if segment.zero else sum(slot.numel for slot in bucket.slots)
        stored += (len(share) if segment.shards_masters else whole) * bucket.dtype.itemsize
        if segment.working_dtype:
            stored += (len(share) if segment.zero == 3 else bucket.numel) * segment.working_dtype.itemsize
        if all(program.parameters[each].trainable for each in bucket.parameters):
            padding += (
                len(share) - sum(len(bucket.owned(slot, index, ranks)) for slot in bucket.slots)
            ) * bucket.dtype.itemsize
        if share:
            for slot in bucket.slots:
                parameter, numel = program.parameters[slot.parameter], len(bucket.owned(slot, index, ranks))
                owned[slot.parameter] = parameter if numel == slot.numel else replace(parameter, shape=(numel,))
        here = wholes if not optimizer.elementwise and needs_owner(segment, program.mesh) else owned
        updated += [here[number] for number in bucket.parameters if number in here]
    gradient_bytes = sum(each.nbytes for each in owned.values() if each.trainable) + padding
    updated = [each for each in updated if each.trainable]
    return ModelState(
        stored,
        gradient_bytes,
        sum(each.dtype.itemsize * optimizer.state_numel(each.shape) for each in updated),
        max((each.nbytes for each in updated), default=0),
        4 * optimizer.counters * len(updated),
        collected_bytes if gradient_bytes or updated else 0,
    )


def _wholes(program: Program, optimizer: OptimizerCost, index: int) -> tuple[dict[int, Parameter], int]:
    """The parameters that a rank collects whole for its optimizer, and the most bytes that this takes at a time."""
    partition, mesh = program.partition, program.mesh
    if optimizer.elementwise or partition is None:
        return {}, 0
    unsplit = {
        number: _unsplit(program, number)
        for number, (segment, _) in partition.places.items()
        if needs_owner(segment, mesh) and program.holds(number) and program.parameters[number].trainable
    }
    loads = {
        number: state_load(each.shape, optimizer.factored) * each.dtype.itemsize for number, each in unsplit.items()
    }
    place = {("shard", index), ("tp", mesh.index("tp", program.rank))}
    owners = assign_owners(loads, partition, mesh, {})
    own = {number: unsplit[number] for number, owner in owners.items() if place.issuperset(owner)}
    largest_bytes = max((each.nbytes for each in unsplit.values()), default=0)
    return own, _COPIES_IN_A_ROUND * round_bytes(sum(each.nbytes for each in own.values()), largest_bytes)


def _unsplit(program: Program, number: int) -> Parameter:
    parameter = program.parameters[number]
    if number in program.experts:
        parameter = replace(parameter, shape=(parameter.shape[0] * program.mesh.size("ep"), *parameter.shape[1:]))
    if number not in program.splits:
        return parameter
    split, shape = program.splits[number].split, list(parameter.shape)
    units = split.count(*program.mesh.place("tp", program.rank))
    shape[split.dim] = int(shape[split.dim] // units * split.units)
    return replace(parameter, shape=tuple(shape))
