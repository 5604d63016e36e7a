"""The strategies that a search weighs, each with lower bounds on its time and memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from autopar.errors import StrategyError
from autopar.ir.blocks import sections_of
from autopar.ir.mesh import Mesh
from autopar.passes.context import budget_bytes
from autopar.planner.bounds import Load, Totals, staged_load, whole_load
from autopar.planner.degrees import divisors, with_degrees
from autopar.planner.estimator import Estimator
from autopar.strategy import Strategy, compute_dtype, offload_tiers, timetable

MODES = ("none", "selective", "full")
_VIRTUAL_STAGES = (2, 3, 4)
_ENOUGH_TOKENS = 4096
"""In a micro-batch, to keep a GPU busy. Where each size takes a trace, only that and the smallest are tried."""
_DEEPEST = 64
"""The largest `pp` that is tried unless it is pinned."""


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


def meshes(estimator: Estimator, base: Strategy, pinned: set[str], global_batch: int) -> list[Strategy]:
    """Tensor parallelism stays inside a node, unless the batch is too small for that."""
    cluster = estimator.cluster
    degrees = [base.tp] if "tp" in pinned else divisors(cluster.devices)
    depths = [base.pp] if "pp" in pinned else [each for each in divisors(cluster.devices) if each <= _DEEPEST]
    fitted, refusals = [], []
    for tp, pp in product(degrees, depths):
        try:
            fitted.append(with_degrees(replace(base, tp=tp, pp=pp), cluster.devices, is_planned=True))
        except StrategyError as error:
            refusals.append(error)
    if not fitted:
        raise refusals[0]
    usable = [each for each in fitted if global_batch % (each.dp or 1) == 0]
    if not usable:
        sizes = ", ".join(map(str, dict.fromkeys(each.dp for each in fitted)))
        raise StrategyError(
            f"global_batch={global_batch} cannot be shared equally by dp={sizes}. Use a multiple of dp."
        )
    usable = [each for each in usable if global_batch // (each.dp or 1) >= base.micro_batches] or usable[-1:]
    flat = [each for each in usable if each.pp == min(other.pp for other in usable)]
    near = [each for each in usable if each.tp <= cluster.devices_per_node]
    return near + (flat[:2] if flat[0].tp > cluster.devices_per_node else [])


def candidates(estimator: Estimator, mesh: Strategy, pinned: set[str], replica_batch: int) -> Iterator[Candidate]:
    """All that one mesh allows."""
    for mode, count in product(
        [mesh.recompute] if "recompute" in pinned else MODES, _micro_batches(estimator, mesh, pinned, replica_batch)
    ):
        load, units = _load(estimator, replace(mesh, recompute=mode), -(-replica_batch // count))
        for order in _orders(replace(mesh, recompute=mode, micro_batches=count), pinned):
            table = timetable(order)
            is_asked_for = "pp" in pinned and (table.virtual_stages == 1 or "schedule" in pinned)
            # Unasked, a pipeline is cut only between blocks, and has at least one in each stage.
            if table.stages == 1 or is_asked_for or table.stages <= len(units) - 2:
                yield from _sharded(estimator, order, pinned, staged_load(load, table, units))


def _load(estimator: Estimator, strategy: Strategy, samples: int) -> tuple[Load, tuple[int, ...]]:
    """Of the whole model on one replica, and the times of its units. One run of the passes serves all sizes."""
    overrides = {
        name: {k: v for k, v in each.items() if k in ("tp", "recompute")} for name, each in strategy.overrides.items()
    }
    alone = Strategy(
        dp=1,
        shard_size=1,
        zero=0,
        tp=strategy.tp,
        sequence_parallel=strategy.sequence_parallel,
        recompute=strategy.recompute,
        precision=strategy.precision,
        optimizer=strategy.optimizer,
        overrides={name: each for name, each in overrides.items() if each},
    )
    traced, resolution = estimator.traced(alone, samples), estimator.resolution(alone)

    def totals() -> tuple[Totals, tuple[int, ...]]:
        made = Totals(estimator.unsharded(alone, samples))
        if traced.stacks:
            return made, made.unit_loads(traced.stacks)
        return made, (1,) * (2 + sum(each.is_block for each in sections_of(traced.program)))

    def load() -> tuple[Load, tuple[int, ...]]:
        found, units = estimator.once(("totals", repr(alone), graph, resolution.form(traced.program)), totals)
        return whole_load(found, resolution.costs(traced.program).for_example([found.stage.program])), units

    graph = traced.program.graph
    return estimator.once(("load", repr(alone), graph, estimator.cluster, samples), load)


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


def _orders(strategy: Strategy, pinned: set[str]) -> Iterator[Strategy]:
    if strategy.pp == 1:
        yield strategy
        return
    for schedule in [strategy.schedule] if "schedule" in pinned else ("1f1b", "interleaved", "gpipe"):
        is_open = schedule == "interleaved" and "virtual_stages" not in pinned
        for turns in _VIRTUAL_STAGES[: 1 if "schedule" in pinned else None] if is_open else [strategy.virtual_stages]:
            if (
                "schedule" in pinned
                or schedule != "interleaved"
                or (turns != 1 and strategy.micro_batches >= strategy.pp)
            ):
                yield replace(strategy, schedule=schedule, virtual_stages=turns)


def _sharded(estimator: Estimator, base: Strategy, pinned: set[str], load: Load) -> Iterator[Candidate]:
    cluster, dp, count = estimator.cluster, base.dp or 1, base.micro_batches
    per_node, budget = max(1, cluster.devices_per_node // base.tp), budget_bytes(base, cluster)
    groups = (
        [base.shard_size or dp]
        if "shard_size" in pinned
        else [dp, *(each for each in (8 * per_node, per_node) if 1 < each < dp and dp % each == 0)]
    )
    for zero, group in product([int(base.zero)] if "zero" in pinned else range(4 if dp > 1 else 1), groups):
        if zero == 0 and group != groups[0]:
            continue
        changes: dict[str, Any] = {"zero": zero, "shard_size": group}
        if base.overrides:
            seconds = load.waiting_seconds + count * (load.forward_seconds + load.backward_seconds)
            yield Candidate(seconds, 0, budget, base, changes)
            continue
        shards = group if zero else 1
        mesh = Mesh.of(pp=base.pp, replica=dp // shards, shard=shards, tp=base.tp)
        seconds, activations = load.seconds(zero, mesh, cluster, count), load.activation_bytes + load.working_bytes
        nbytes = activations + load.state_bytes(zero, shards, count > 1)
        yield Candidate(seconds, activations if offload_tiers(base) else nbytes, budget, base, changes)
        if (
            "offload" not in pinned
            and base.pp == 1
            and 0 < (host := cluster.device.host_memory_bytes) >= nbytes - budget
        ):
            # Whatever is stored crosses to the device and back at least once around the optimizer step.
            moving = min(host, max(0, nbytes - budget)) / cluster.device.host_bytes_per_second
            if nbytes > budget / 2:
                yield Candidate(
                    seconds + moving, activations, budget, base, changes | {"offload": "cpu", "memory_budget": budget}
                )
