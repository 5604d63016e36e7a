"""Run the passes for any rank of any cluster, with no process group."""

from dataclasses import replace

from autopar.passes.order import Outcome
from autopar.planner.estimator import Estimate
from autopar.planner.resolve import Resolution, resolve
from autopar.planner.workload import Workload
from autopar.strategy import compute_dtype


def passes_for_rank(workload: Workload, estimate: Estimate, rank: int, whole: bool) -> tuple[Resolution, list[Outcome]]:
    """What `rank` would compile under the estimate's strategy, following its stage's first rank as it would."""
    program = workload.at(estimate.samples, compute_dtype(estimate.strategy), whole).program
    resolution = resolve(estimate.strategy, program, estimate.cluster)
    leader = rank - resolution.mesh.index("stage", rank)
    outcomes = resolution.run_passes(program, leader, resolution.settled)
    if rank != leader:
        settled = replace(resolution.settled, schedule=outcomes[-1].program.schedule)
        outcomes = resolution.run_for_group(program, rank, settled)[1]
    return resolution, outcomes
