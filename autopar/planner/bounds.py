"""Cheap lower bounds on a candidate's time and memory: perfect overlap, and a perfect balance within each stage."""

from collections import Counter
from dataclasses import astuple, dataclass

from autopar.cost_models import compute
from autopar.cost_models.costs import CostModel
from autopar.cost_models.hardware import Cluster
from autopar.cost_models.prediction import StageCost
from autopar.ir.collectives import Collective
from autopar.ir.facts import facts
from autopar.ir.mesh import SPLITTING_AXES, Axis, Mesh
from autopar.ir.pipeline import Timetable


class Totals:
    """What a stage's local work adds up to, in terms of the symbolic sizes."""

    def __init__(self, stage: StageCost) -> None:
        self.stage, profile = stage, stage.profile
        self.kernels: dict[str, Counter[compute.Work]] = {"forward": Counter(), "backward": Counter()}
        self.collectives: dict[str, Counter[Collective]] = {"forward": Counter(), "backward": Counter()}
        """Those that split the graph."""
        for position, (node, count) in enumerate(
            zip(profile.unrolling.nodes, profile.unrolling.counts.tolist(), strict=True)
        ):
            phase, call = facts(node).phase, stage.calls.get(position)
            if call and call.axis in SPLITTING_AXES:
                self.collectives[phase][call] += count
            elif stage.compute_seconds[position]:
                self.kernels[phase][compute.work(node)] += count
        self.saved_bytes = profile.saved_bytes(profile.lifetimes(stage.costs.accumulating).storages)

    def seconds(self, phase: str, costs: CostModel) -> float:
        """Backward's collectives may hide behind the products that make the weights' gradients."""
        device, program = costs.cluster.device, self.stage.program
        computing = sum(
            count * compute.seconds(work, device, costs.sizes) for work, count in self.kernels[phase].items()
        )
        talking = sum(
            count * costs.collective_seconds(call, program) for call, count in self.collectives[phase].items()
        )
        return computing + talking if phase == "forward" else max(computing, computing / 2 + talking)


@dataclass(frozen=True)
class Load:
    """The first place along a pipeline, before any sharding."""

    forward_seconds: float
    backward_seconds: float
    waiting_seconds: float
    """For the first forward to pass through the other stages, and the last backward."""
    activation_bytes: float
    weight_bytes: float
    read_bytes: float
    """Of the weights as the graph reads them."""
    gradient_bytes: float
    optimizer_bytes: float

    def state_bytes(self, zero: int, shards: int, accumulating: bool) -> float:
        return (
            (self.optimizer_bytes + self.weight_bytes - self.read_bytes) / shards
            + accumulating * self.gradient_bytes / (shards if zero >= 2 else 1)
            + self.read_bytes / (shards if zero == 3 else 1)
        )

    def seconds(self, zero: int, mesh: Mesh, cluster: Cluster, micro_batches: int) -> float:
        def ring(nbytes: float, axis: Axis) -> float:
            return nbytes * (1 - 1 / mesh.size(axis)) / cluster.link(mesh, axis).bytes_per_second

        shards, gather = mesh.size("shard"), ring(self.read_bytes, "shard")
        regather, summing = gather if zero == 3 else 0.0, ring(2 * self.gradient_bytes / shards, "replica")
        forward = max(self.forward_seconds, regather)
        last = max(self.backward_seconds, regather + ring(self.gradient_bytes, "shard"), summing)
        backward = last if zero >= 2 else self.backward_seconds
        updating = (3 * self.gradient_bytes + 2 * self.optimizer_bytes) / cluster.device.memory_bytes_per_second
        exchanging = gather - regather if self.gradient_bytes == self.weight_bytes else 0.0
        return (
            self.waiting_seconds
            + micro_batches * (forward + backward)
            + last
            - backward
            + updating / shards
            + exchanging
        )


def whole_load(totals: Totals, costs: CostModel) -> Load:
    """Without a pipeline. `totals` are of the whole model on one replica."""
    parameters = totals.stage.program.parameters
    trained = [each for each in parameters if each.trainable]
    return Load(
        totals.seconds("forward", costs),
        totals.seconds("backward", costs),
        0.0,
        costs.sizes(totals.saved_bytes),
        sum(each.nbytes for each in parameters),
        sum(each.numel * (each.working_dtype or each.dtype).itemsize for each in parameters),
        sum(each.nbytes for each in trained),
        sum(costs.optimizer.state_numel(each.shape) * each.dtype.itemsize for each in trained),
    )


def staged_load(whole: Load, table: Timetable, blocks: int) -> Load:
    """Where the blocks do not divide, some rank has one more than its share."""
    if table.stages == 1:
        return whole
    share = max(1 / table.ranks, -(-blocks // table.ranks) / (blocks + 2))
    one_pass = whole.forward_seconds + whole.backward_seconds
    return Load(
        whole.forward_seconds * share,
        whole.backward_seconds * share,
        one_pass * (table.ranks - 1) / table.stages,
        whole.activation_bytes * table.in_flight(0) / table.stages,
        *(each / table.ranks for each in astuple(whole)[4:]),
    )
