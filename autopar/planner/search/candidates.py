"""The strategies that a search weighs, each with lower bounds on its time and memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.ir.blocks import sections_of
from autopar.ir.mesh import Mesh
from autopar.ir.pipeline import Timetable
from autopar.passes.context import budget_bytes
from autopar.planner.degrees import divisors
from autopar.planner.estimator import Estimator
from autopar.planner.search.bounds import Load, Totals, staged_load, whole_load
from autopar.planner.search.meshes import expert_count
from autopar.strategy import Strategy, compute_dtype, offload_tiers

MODES = ("none", "selective", "full")
_VIRTUAL_STAGES = (2, 3, 4)
_LARGE = 1500
"""Nodes of a shortened trace. A Llama's has about 1,000."""
_ENOUGH_TOKENS = 4096
"""In a micro-batch, to keep a GPU busy. Where each size takes a trace, only that and the smallest are tried."""


@dataclass(frozen=True)
class Candidate:
    seconds: float
    nbytes: float
    budget_bytes: int
    base: Strategy
    changes: Mapping[str, Any]
    """Most candidates are never priced, so their strategies are not made."""

    @cached_property
    def strategy(self) -> Strategy:
        return replace(self.base, **self.changes)

    @property
    def may_fit(self) -> bool:
        return self.nbytes <= self.budget_bytes

    def field(self, name: str) -> Any:
        return self.changes.get(name, getattr(self.base, name))


def candidates(estimator: Estimator, mesh: Strategy, pinned: set[str], replica_batch: int) -> Iterator[Candidate]:
    """All that one mesh allows. Of those whose activations alone are too much, only the leanest."""
    modes = [mesh.recompute] if "recompute" in pinned else MODES
    counts, budget = _micro_batches(estimator, mesh, pinned, replica_batch), budget_bytes(mesh, estimator.cluster)
    for mode, count in product(modes, counts):
        load, units = _load(estimator, mesh, pinned, mode, -(-replica_batch // count))
        for schedule, turns in _orders(mesh, pinned, count):
            table = Timetable(
                schedule, mesh.pp, (turns or 2) if schedule == "interleaved" and mesh.pp > 1 else 1, count
            )
            is_asked_for = "pp" in pinned and (table.virtual_stages == 1 or "schedule" in pinned)
            # Unasked, a pipeline is cut only between blocks, and has at least one in each stage.
            if table.stages > 1 and not is_asked_for and table.stages > len(units) - 2:
                continue
            staged = staged_load(load, table, units)
            if staged.activation_bytes <= budget or (mode, count) == (modes[-1], max(counts)):
                changes = {"recompute": mode, "micro_batches": count, "schedule": schedule, "virtual_stages": turns}
                yield from _sharded(estimator.cluster, mesh, changes, pinned, staged)


def _load(
    estimator: Estimator, mesh: Strategy, pinned: set[str], mode: str, samples: int
) -> tuple[Load, tuple[int, ...]]:
    """Of the whole model on one replica, and the times of its units.

    One run of the passes serves all sizes, and all values of `cp` and `ep`. For a large graph, all of `tp` too.
    """
    most = 1 if "ep" in pinned else math.gcd(expert_count(estimator, mesh), estimator.cluster.devices)
    nodes = estimator.once(("nodes", mesh.precision), lambda: len(estimator.traced(mesh, 1).program.graph.nodes))
    tp = divisors(mesh.tp)[1] if nodes > _LARGE and mesh.tp > 1 and "tp" not in pinned else mesh.tp
    found, units, costs = _totals(estimator, mesh, mode, samples, tp, math.lcm(mesh.ep, most))
    if tp < mesh.tp:
        found.unsplit = _totals(estimator, mesh, mode, samples, 1, math.lcm(mesh.ep, most))[0]
    team = _mesh(shard=estimator.cluster.devices // mesh.tp, tp=mesh.tp, cp=mesh.cp, ep=mesh.ep)
    return estimator.once(("load", found, costs, team), lambda: whole_load(found, costs, team)), units


def _totals(
    estimator: Estimator, mesh: Strategy, mode: str, samples: int, tp: int, ep: int
) -> tuple[Totals, tuple[int, ...], CostModel]:
    """With the times of the units, and the prices at `samples`."""
    overrides = {
        name: {k: v for k, v in own.items() if k in ("tp", "recompute")} for name, own in mesh.overrides.items()
    }
    fields: dict[str, Any] = {name: getattr(mesh, name) for name in ("precision", "optimizer", "skip_padding")}
    fields |= {"tp": tp, "sequence_parallel": tp > 1 and mesh.sequence_parallel, "recompute": mode, "zero": 0}
    fields |= {"dp": ep, "shard_size": ep, "ep": ep, "overrides": {name: own for name, own in overrides.items() if own}}

    def priced() -> tuple[Totals, tuple[int, ...], CostModel]:
        alone = Strategy(**fields)
        traced, resolution = estimator.traced(alone, samples), estimator.resolution(alone)

        def totals() -> tuple[Totals, tuple[int, ...]]:
            made = Totals(estimator.unsharded(alone, samples))
            if traced.stacks:
                return made, made.unit_loads(traced.stacks)
            return made, (1,) * (2 + sum(each.is_block for each in sections_of(traced.program)))

        form = resolution.form(traced.program)
        found, units = estimator.once(("totals", repr(fields), traced.program.graph, form), totals)
        return found, units, resolution.costs(traced.program).for_example([found.stage.program])

    return estimator.once(("priced", repr(fields), estimator.cluster, samples), priced)


def _micro_batches(estimator: Estimator, mesh: Strategy, pinned: set[str], replica_batch: int) -> list[int]:
    if "micro_batches" in pinned:
        return [mesh.micro_batches]
    sizes = [each for each in divisors(replica_batch) if each <= 4 or each & (each - 1) == 0 or each == replica_batch]
    workload = estimator.workload
    if workload.is_traced_per_size(compute_dtype(mesh)) and workload.tokens_per_sample > 1:
        sizes = [max(each for each in sizes if each == 1 or each * workload.tokens_per_sample <= _ENOUGH_TOKENS), 1]
        sizes = list(dict.fromkeys(sizes))
    # With fewer micro-batches than ranks, a pipeline is idle for more than half of the time.
    return [replica_batch // each for each in sizes if replica_batch // each >= mesh.pp or each == 1]


def _orders(mesh: Strategy, pinned: set[str], micro_batches: int) -> Iterator[tuple[str, int | None]]:
    """Each schedule with its `virtual_stages`. GPipe takes as long as 1F1B and holds more, so it has to be pinned."""
    if mesh.pp == 1 or "schedule" in pinned:
        is_open = mesh.pp > 1 and mesh.schedule == "interleaved" and "virtual_stages" not in pinned
        yield mesh.schedule, _VIRTUAL_STAGES[0] if is_open else mesh.virtual_stages
        return
    yield from (("1f1b", mesh.virtual_stages), ("zero_bubble", mesh.virtual_stages))
    if micro_batches >= mesh.pp and mesh.virtual_stages != 1:
        yield from (
            ("interleaved", each) for each in ([mesh.virtual_stages] if mesh.virtual_stages else _VIRTUAL_STAGES)
        )


def _sharded(
    cluster: Cluster, base: Strategy, chosen: dict[str, Any], pinned: set[str], load: Load
) -> Iterator[Candidate]:
    sharing, count = (base.dp or 1) * base.cp, chosen["micro_batches"]
    per_node, budget = max(1, cluster.devices_per_node // base.tp), budget_bytes(base, cluster)
    smaller = (
        each for each in (8 * per_node, per_node) if 1 < each < sharing and sharing % each == 0 == each % base.ep
    )
    groups = [base.shard_size or sharing] if "shard_size" in pinned else [sharing, *smaller]
    activations = load.activation_bytes + load.working_bytes
    for zero, group in product([int(base.zero)] if "zero" in pinned else range(4 if sharing > 1 else 1), groups):
        if zero == 0 and group != groups[0]:
            continue
        changes = chosen | {"zero": zero, "shard_size": group}
        if base.overrides:
            seconds = load.waiting_seconds + count * (load.forward_seconds + load.backward_seconds)
            yield Candidate(seconds, 0, budget, base, changes)
            continue
        shards = group if zero else base.ep
        mesh = _mesh(pp=base.pp, replica=sharing // shards, shard=shards, tp=base.tp, cp=base.cp, ep=base.ep)
        seconds = load.seconds(zero, mesh, cluster, count)
        nbytes = activations + load.state_bytes(zero, mesh, count > 1)
        yield Candidate(seconds, activations if offload_tiers(base) else nbytes, budget, base, changes)
        host = cluster.device.host_memory_bytes
        if "offload" not in pinned and base.pp == 1 and 0 < host >= nbytes - budget and nbytes > budget / 2:
            # Whatever is stored crosses to the device and back at least once around the optimizer step.
            moving = 2 * max(0, nbytes - budget) / cluster.device.host_bytes_per_second
            paged = changes | {"offload": "cpu", "memory_budget": budget}
            yield Candidate(seconds + moving, activations, budget, base, paged)


_mesh = lru_cache(maxsize=4096)(Mesh.of)
