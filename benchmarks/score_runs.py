"""Score the output of predict_runs.py against its measured columns, and refit the cost model's GPU constants.

A fit needs each run's kernels and collectives. They do not depend on the constants, so `--cache` keeps them.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from predict_runs import SOFTWARE, Run, cluster_of, estimates, read_rows, with_software
from published.emulation import beside_host

from autopar.cost_models import communication, compute
from autopar.cost_models.hardware import FITTED, Cluster, with_constants
from autopar.cost_models.prediction import StageCost
from autopar.cost_models.sizes import Sizes
from autopar.ir.collectives import Collective, gather_of, reduction_of, replica_sum_of
from autopar.ir.mesh import Mesh
from autopar.planner.bounds import Totals
from autopar.planner.estimator import Estimate

Row = dict[str, str]
PRIOR = {
    "ampere_product": 0.9,
    "ampere_attention": 0.6,
    "hopper_product": 0.9,
    "hopper_attention": 0.5,
    "blackwell_product": 0.9,
    "streaming_efficiency": 0.8,
    "exposed_share": 0.5,
    "op_seconds": 5e-6,
    "hop_seconds": 5e-6,
    "nvlink_efficiency": 0.77,
    "network_efficiency": 0.77,
    "early_attention": 0.7,
    "megatron_a100_product": 0.9,
    "kernel_launch_seconds": 25e-6,
    "collective_launch_seconds": 100e-6,
}
"""Where a fit starts, and what a constant stays at when no run depends on it."""
_PRESENT = FITTED | SOFTWARE
_PRIOR_WEIGHT = 0.3
_SMALLEST_SWEEP = 8
_OUTLIER = 0.05
"""Errors beyond this count for less and less."""
_MOST = {"nvlink_efficiency": 0.8, "network_efficiency": 0.95, "hop_seconds": 15e-6}
"""What links can deliver. No other constant may pass 1."""


@dataclass(frozen=True)
class Features:
    """What one step runs, and how often. Data-parallel collectives count by the share of them that is not hidden."""

    run: Run
    mesh: Mesh
    kernels: dict[compute.Work, float]
    collectives: dict[Collective, float]
    other_seconds: float = 0.0

    def seconds(self, constants: dict[str, float]) -> float:
        cluster = with_software(with_constants(_nominal(cluster_of(self.run)), constants), self.run, constants)
        sizes = Sizes({})
        device = sum(count * compute.seconds(each, cluster.device, sizes) for each, count in self.kernels.items())
        host, exposed = constants["kernel_launch_seconds"] * sum(self.kernels.values()), self.other_seconds
        for call, count in self.collectives.items():
            seconds = count * float(communication.seconds(call, self.mesh, cluster))
            if call.axis == "tp":
                device, host = device + seconds, host + count * constants["collective_launch_seconds"]
            else:
                exposed += seconds
        return beside_host(device, host) + exposed


def _nominal(cluster: Cluster) -> Cluster:
    within, between = (
        replace(link, bytes_per_second=link.bytes_per_second / FITTED[name])
        for link, name in ((cluster.within_node, "nvlink_efficiency"), (cluster.between_nodes, "network_efficiency"))
    )
    return replace(cluster, within_node=within, between_nodes=between)


def _runs_per_stage(run: Run, found: Estimate) -> dict[StageCost, float]:
    """How often each stage runs on the step's longest path: the busiest rank's, and the others' in the bubble."""
    stages = found.prediction.stages
    loads = [each.timelines["forward"].seconds + each.early_backward.seconds for each in stages]
    busiest = max(range(run.pp), key=lambda rank: sum(loads[rank :: run.pp]))
    times: dict[StageCost, float] = defaultdict(float)
    for number, stage in enumerate(stages):
        times[stage] += (run.pp - 1) / len(stages) + (run.rounds if number % run.pp == busiest else 0)
    return times


def features_of(run: Run, found: Estimate) -> Features:
    heaviest = found.prediction.heaviest
    sizes, state, schedule, mesh = (
        heaviest.costs.sizes,
        heaviest.profile.state,
        heaviest.program.schedule,
        heaviest.program.mesh,
    )
    kernels: dict[compute.Work, float] = defaultdict(float)
    collectives: dict[Collective, float] = defaultdict(float)
    for stage, times in _runs_per_stage(run, found).items():
        totals = Totals(stage)
        for work, count in (totals.kernels["forward"] + totals.kernels["backward"]).items():
            kernels[replace(work, flops=sizes(work.flops), moved_bytes=sizes(work.moved_bytes))] += times * count
        for call, count in (totals.collectives["forward"] + totals.collectives["backward"]).items():
            collectives[replace(call, nbytes=sizes(call.nbytes))] += times * count
    kernels[compute.Work(0, 3 * state.gradient_bytes + 2 * state.optimizer_bytes)] += 1
    local = Features(run, mesh, kernels, collectives).seconds(_PRESENT)
    calls = Counter(map(gather_of, schedule.weights))
    calls.update(
        reduction_of(each) if each.is_sharded else replica_sum_of(each, mesh, 0) for each in schedule.gradients
    )
    sending = Features(run, mesh, {}, dict(calls)).seconds(_PRESENT)
    # What is left of a pipeline's step is mostly messages, which the fit takes as they are.
    exposed = max(0.0, found.step_seconds - local) / sending if sending else 0.0
    exposed = min(exposed, run.virtual_stages) if run.pp > 1 else exposed
    collectives.update({call: count * exposed for call, count in calls.items() if exposed})
    return Features(run, mesh, dict(kernels), dict(collectives), found.step_seconds - local - exposed * sending)


def _powers() -> np.ndarray:
    """Time is nearly linear in a cost and in the inverse of an efficiency."""
    return np.array([1 if name.endswith(("seconds", "share")) else -1 for name in PRIOR])


def constants_at(point: np.ndarray) -> dict[str, float]:
    """A point holds each constant's cost relative to its prior."""
    return dict(zip(PRIOR, (np.array(list(PRIOR.values())) * point ** _powers()).tolist(), strict=True))


def _point_of(constants: dict[str, float]) -> np.ndarray:
    return np.array([constants[name] / PRIOR[name] for name in PRIOR]) ** _powers()


def linearised(features: list[Features]) -> tuple[np.ndarray, np.ndarray]:
    """Each run's seconds as `offset + slopes @ point`, exact at the present constants."""
    here, step = _point_of(_PRESENT), 0.05
    points = [here, *(here + step * np.eye(len(here)))]
    seconds = np.array([[each.seconds(constants_at(point)) for point in points] for each in features])
    slopes = (seconds[:, 1:] - seconds[:, :1]) / step
    return seconds[:, 0] - slopes @ here, slopes


def fit(offset: np.ndarray, slopes: np.ndarray, measured: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Reweighted least squares on relative errors. A source weighs as the square root of its number of runs."""
    share = np.array([np.sum(sources == each) for each in sources]) ** -0.5
    matrix, wanted = slopes / measured[:, None], 1 - offset / measured
    limit = _point_of({name: _MOST.get(name, 1.0) for name in PRIOR})
    low, high = np.where(_powers() < 0, limit, 0), np.where(_powers() < 0, np.inf, limit)
    point = np.ones(len(PRIOR))
    for _ in range(50):
        weights = share / (1 + ((matrix @ point - wanted) / _OUTLIER) ** 2) / _OUTLIER**2
        normal = matrix.T @ (matrix * weights[:, None]) + _PRIOR_WEIGHT * np.eye(len(point))
        right = matrix.T @ (weights * wanted) + _PRIOR_WEIGHT
        for index in list(range(len(point))) * 50:
            moved = point[index] + (right[index] - normal[index] @ point) / normal[index, index]
            point[index] = min(max(moved, low[index]), high[index])
    return point


def _summary(errors: np.ndarray) -> str:
    if not len(errors):
        return "0 | | | |"
    sizes = abs(errors)
    return f"{len(errors)} | {np.median(sizes):.1%} | {sizes.mean():.1%} | {np.median(errors):+.1%} | {sizes.max():.1%}"


def _errors(rows: list[Row], predicted: str, measured: str) -> np.ndarray:
    return np.array([float(row[predicted]) / float(row[measured]) - 1 for row in rows if row[measured]])


def _sweeps(rows: list[Row]) -> None:
    sweeps: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in (row for row in rows if row["step_seconds"]):
        sweeps[tuple(row[each] for each in ("source", "model", "seq_len", "gpu", "gpus", "global_batch"))].append(row)
    print("\n| Sweep | runs | our first is slower than the best by |")
    for key, own in ((key, own) for key, own in sweeps.items() if len(own) >= _SMALLEST_SWEEP):
        first = min(own, key=lambda row: float(row["predicted_step_seconds"]))
        regret = float(first["step_seconds"]) / min(float(row["step_seconds"]) for row in own) - 1
        print(f"| {' '.join(key)} | {len(own)} | {regret:.1%} |")


def score(rows: list[Row]) -> None:
    print("| Step time | runs | median | mean | bias | worst |")
    groups: dict[str, list[Row]] = {"all": rows}
    for row in rows:
        groups.setdefault(row["source"], []).append(row)
    groups |= {"pp=1": [row for row in rows if row["pp"] == "1"], "pp>1": [row for row in rows if row["pp"] != "1"]}
    for label, own in groups.items():
        print(f"| {label} | {_summary(_errors(own, 'predicted_step_seconds', 'step_seconds'))} |")
    _sweeps(rows)
    print("\n| Memory | runs | median | mean | bias | worst |")
    groups = {}
    for row in (row for row in rows if row["peak_memory_gib"]):
        label = f"{row['source']}, {row['memory_kind'] or 'whole device'}, pp{'=' if row['pp'] == '1' else '>'}1"
        groups.setdefault(label, []).append(row)
    for label, own in groups.items():
        print(f"| {label} | {_summary(_errors(own, 'predicted_memory_gib', 'peak_memory_gib'))} |")
    print()
    for (measured, predicted), count in Counter((row["outcome"], row["predicted_outcome"]) for row in rows).items():
        print(f"{count} runs ended {measured} and are predicted {predicted}")


def refit(rows: list[Row], cache: Path | None) -> None:
    rows = [row for row in rows if row["step_seconds"]]
    features: list[Features] = pickle.loads(cache.read_bytes()) if cache and cache.exists() else []
    if [each.run for each in features] != list(map(Run.parse, rows)):
        features = [features_of(*each) for each in estimates(rows)]
        if cache:
            cache.write_bytes(pickle.dumps(features))
    offset, slopes = linearised(features)
    measured = np.array([float(row["step_seconds"]) for row in rows])
    sources = np.array([row["source"] for row in rows])
    point = fit(offset, slopes, measured, sources)
    print("\nFITTED = {", *(f'    "{k}": {v:.3g},' for k, v in constants_at(point).items()), "}", sep="\n")
    print("\n| Source | fitted: runs | median | mean | bias | worst | left out: runs | median | mean | bias | worst |")
    fitted, unseen = (offset + slopes @ point) / measured - 1, np.zeros(len(rows))
    for source in np.unique(sources):
        own = sources == source
        without = fit(offset[~own], slopes[~own], measured[~own], sources[~own])
        unseen[own] = (offset + slopes @ without)[own] / measured[own] - 1
        print(f"| {source} | {_summary(fitted[own])} | {_summary(unseen[own])} |")
    print(f"| all | {_summary(fitted)} | {_summary(unseen)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path, help="what predict_runs.py wrote")
    parser.add_argument("--refit", action="store_true", help="also fit the constants, with each source left out")
    parser.add_argument("--cache", type=Path, help="a pickle of your own; delete it when the graphs change")
    arguments = parser.parse_args()
    rows = read_rows(arguments.predictions) if arguments.predictions.is_file() else []
    if not rows or "predicted_outcome" not in rows[0]:
        parser.error(f"{arguments.predictions} has no predictions. Write it with predict_runs.py.")
    score(rows)
    if arguments.refit:
        refit(rows, arguments.cache)


if __name__ == "__main__":
    main()
