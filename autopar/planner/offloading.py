"""What offload changes in a rank's estimate: less model state on the device, and the time to move the rest."""

from dataclasses import astuple, replace

import numpy as np

from autopar.cost_models.model_state import ModelState
from autopar.cost_models.offload import offload_cost
from autopar.planner.ranks import Detail, Rank
from autopar.strategy import Strategy, offload_tiers, setting


def offloaded(rank: Rank, strategy: Strategy) -> Rank:
    if not (tiers := offload_tiers(strategy)):
        return rank
    priced = [_offloaded(each, strategy, "disk" if "disk" in tiers else "cpu", rank) for each in rank.details]
    return replace(
        rank,
        details=[detail for detail, _, _ in priced],
        offload_seconds=max(seconds for _, seconds, _ in priced),
        stored_bytes=max(nbytes for _, _, nbytes in priced),
    )


def _offloaded(detail: Detail, strategy: Strategy, tier: str, rank: Rank) -> tuple[Detail, float, int]:
    state, held, share = detail.state, dict(detail.memory_bytes), _share(detail, strategy)
    movable = replace(
        ModelState(*(round(share * each) for each in astuple(state))), largest_owned_bytes=state.largest_owned_bytes
    )
    lasting = {
        "weights": state.weight_bytes,
        "gradients": state.gradient_bytes,
        "optimizer": state.optimizer_bytes + state.counter_bytes,
    }
    passing = {kind: np.maximum(each - lasting.get(kind, 0), 0) for kind, each in held.items()}
    # The optimizer runs on one chunk at a time, so its temporaries are of one chunk too.
    passing["optimizer"] = np.minimum(passing["optimizer"], 2 * state.largest_owned_bytes)
    fixed = state.total_bytes - movable.total_bytes
    budget = strategy.memory_budget
    room = None if budget is None else int(budget) - int(np.max(sum(passing.values()))) - fixed
    cost = offload_cost(movable, room, detail.costs.cluster, tier, strategy.micro_batches)
    if not cost.stored_bytes:
        return detail, 0.0, 0
    resident = fixed + cost.resident_bytes
    held = {kind: each + lasting.get(kind, 0) * resident // state.total_bytes for kind, each in passing.items()}
    seconds = cost.added_seconds(strategy.micro_batches * rank.compute_seconds)
    return replace(detail, memory_bytes=held), seconds, cost.stored_bytes


def _share(detail: Detail, strategy: Strategy) -> float:
    """Of the rank's parameters, by size, those that overrides leave to be offloaded."""
    if not strategy.overrides:
        return 1.0
    program = detail.timing.program
    own = [each for index, each in enumerate(program.parameters) if program.holds(index)]
    moved = (each for each in own if setting(strategy, "offload", each.name.rpartition(".")[0])[0])
    return sum(each.nbytes for each in moved) / (sum(each.nbytes for each in own) or 1)
