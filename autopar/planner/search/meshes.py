"""The degrees that a search tries."""

import math
from dataclasses import replace
from itertools import product

from autopar.errors import StrategyError
from autopar.ir import op_table, ops
from autopar.ir.facts import shape
from autopar.planner.degrees import divisors, with_degrees
from autopar.planner.estimator import Estimator
from autopar.strategy import Strategy

_DEEPEST = 64
"""The largest `pp` that is tried unless it is pinned."""
_FEWEST_TOKENS = 4096
"""Of a sequence on one `cp` rank. With fewer, smaller micro-batches or `tp` do the same for less. But `tp` does not
divide the rows that travel to experts, so a mixture of experts may go down to a quarter of that."""


def meshes(estimator: Estimator, base: Strategy, pinned: set[str], global_batch: int) -> list[Strategy]:
    """Tensor parallelism stays inside a node, unless the batch is too small for that."""
    cluster, length = estimator.cluster, estimator.workload.tokens_per_sample
    every, experts = divisors(cluster.devices), expert_count(estimator, base)
    fewest = _FEWEST_TOKENS // (4 if experts > 1 else 1)
    degrees = {
        "tp": every,
        "pp": [each for each in every if each <= _DEEPEST],
        "cp": [each for each in every if each == 1 or length // each >= fewest],
    }
    fitted, refusals = [], []
    for tp, pp, cp in product(*([getattr(base, name)] if name in pinned else own for name, own in degrees.items())):
        try:
            fitted.append(with_degrees(replace(base, tp=tp, pp=pp, cp=cp), cluster.devices, is_planned=True))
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
    chosen = near + (flat[:2] if flat[0].tp > cluster.devices_per_node else [])
    if "ep" in pinned or experts == 1:
        return chosen
    return [replace(each, ep=ep) for each in chosen for ep in _expert_degrees(each, experts, cluster.devices_per_node)]


def _expert_degrees(mesh: Strategy, experts: int, devices_per_node: int) -> list[int]:
    """None, the most that stay within one node and within four, and the most there can be."""
    fitting = [each for each in divisors(experts) if (mesh.dp or 1) % each == 0 == (mesh.shard_size or 1) % each]
    limits = (1, devices_per_node // mesh.tp, 4 * devices_per_node // mesh.tp, experts)
    return sorted({max(each for each in fitting if each <= max(1, limit)) for limit in limits})


def expert_count(estimator: Estimator, strategy: Strategy) -> int:
    """The most ways in which all of the model's experts can be divided. 1 if it has none that `ep` can split."""

    def count() -> int:
        products = (node for node in estimator.traced(strategy, 1).program.phase("forward") if op_table.is_heavy(node))
        weights = (shape(ops.operand(node, 1)) for node in products if "grouped" in ops.name_of(node))
        experts = math.gcd(*(int(each[0]) for each in weights if len(each) == 3)) or 1
        if (ep := math.gcd(experts, estimator.cluster.devices)) > 1:
            try:
                alone = Strategy(dp=ep, shard_size=ep, ep=ep, zero=0, precision=strategy.precision)
                alone = replace(alone, sequence_parallel=False, skip_padding=strategy.skip_padding)
                estimator.split(alone, 1)
            except StrategyError:
                return 1
        return experts

    return estimator.once(("experts", strategy.precision, estimator.cluster.devices), count)
