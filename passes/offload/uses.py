"""When a bucketed program needs each chunk and each saved block input.

A position is an index into the program's nodes.
"""

from dataclasses import dataclass, field

from torch import fx

from autopar.ir import ops
from autopar.ir.blocks import sections_of
from autopar.ir.facts import TensorType, facts
from autopar.ir.program import Program
from autopar.strategy import Strategy, setting


@dataclass
class Visit:
    """A section of one phase during which a tensor must be on the device."""

    subject: int | fx.Node
    """A chunk's number, or a block input."""
    start: int
    """Where its fetch starts."""
    first: int
    last: int


@dataclass
class Uses:
    nodes: list[fx.Node]
    shown: dict[fx.Node, int | fx.Node] = field(default_factory=dict)
    """The subject of which each node is a part or a view."""
    tiers: dict[int | fx.Node, str] = field(default_factory=dict)
    visits: list[Visit] = field(default_factory=list)
    """Those of one subject are in order."""
    idle_from: dict[fx.Node, int] = field(default_factory=dict)
    """Per block input, its last use in forward."""


def chunk_type(program: Program, chunk: int) -> TensorType:
    """What this rank stores of a chunk for graphs to read."""
    assert program.partition
    segment, mesh = program.partition.segments[chunk], program.mesh
    share = segment.bucket.share(*mesh.place("shard", program.rank))
    numel = len(share) if segment.zero == 3 else segment.bucket.numel
    return TensorType((numel,), segment.working_dtype or segment.bucket.dtype)


def find_uses(program: Program, strategy: Strategy) -> Uses:
    assert program.partition and program.schedule
    partition, uses = (
        program.partition,
        Uses([node for node in program.nodes if facts(node).phase in ("forward", "backward")]),
    )
    position = {node: index for index, node in enumerate(uses.nodes)}
    parameters = program.bucketed_weights()
    for node in program.calls(ops.stored_weights):
        if node in position:
            parameters[node] = program.schedule.weights[ops.literal(node)].slots[0].parameter
    for node, parameter in parameters.items():
        chunk = partition.segment_numbers[parameter]
        if (tier := partition.segments[chunk].offload) and chunk_type(program, chunk).numel:
            uses.shown[node], uses.tiers[chunk] = chunk, tier
    for node, tier in _block_inputs(program, strategy).items():
        uses.shown[node], uses.tiers[node] = node, tier
    backward = len(program.phase("forward"))
    phases: tuple[list[Visit], list[Visit]] = ([], [])
    for index, node in enumerate(uses.nodes):
        if ops.is_view(node) and ops.operand(node) in uses.shown:
            uses.shown[node] = uses.shown[ops.operand(node)]
            continue
        is_backward = index >= backward
        read = node.all_input_nodes[1:] if node.target is ops.write_back else node.all_input_nodes
        for subject in dict.fromkeys(uses.shown[each] for each in read if each in uses.shown):
            last = min(_held_until(node, position), len(uses.nodes) - 1 if is_backward else backward - 1)
            if isinstance(subject, fx.Node) and not is_backward:
                uses.idle_from[subject] = max(last, uses.idle_from.get(subject, 0))
            else:
                phases[is_backward].append(Visit(subject, index, index, last))
    for start, reads in zip((0, backward), phases, strict=True):
        for kind in (int, fx.Node):
            uses.visits += _prefetched([each for each in reads if isinstance(each.subject, kind)], start)
    return uses


def _held_until(node: fx.Node, position: dict[fx.Node, int]) -> int:
    """A collective holds its argument until the wait, and one that works in place hands it on."""

    def last_reader(value: fx.Node) -> int:
        readers = (last_reader(each) if ops.is_view(each) else position[each] for each in value.users)
        return max(readers, default=position[value])

    if node.target not in ops.STARTS:
        return position[node]
    (wait,) = node.users
    return last_reader(wait) if facts(node).value is None else position[wait]


def _prefetched(reads: list[Visit], phase_start: int) -> list[Visit]:
    """A fetch starts when the one before it is needed. A tensor whose next fetch would start by then stays."""
    visits: list[Visit] = []
    latest: dict[int | fx.Node, Visit] = {}
    for read in reads:
        start = visits[-1].first if visits else phase_start
        earlier = latest.get(read.subject)
        if earlier and (earlier.last >= start or any(earlier is each for each in visits[-2:])):
            earlier.last = max(earlier.last, read.last)
        else:
            latest[read.subject] = Visit(read.subject, start, read.first, read.last)
            visits.append(latest[read.subject])
    return visits


def _block_inputs(program: Program, strategy: Strategy) -> dict[fx.Node, str]:
    """What enters an offloaded block and is kept for backward, with the block's tier."""
    if not program.trains or not program.is_traced:
        return {}
    # The nodes of buckets belong to no module, and would cut the blocks apart.
    computed = [node for node in program.phase("forward") if not ops.is_abstract(node)]
    blocks = [each.nodes for each in sections_of(program, computed) if each.is_block]
    saved = {ops.storage_of(each) for node in program.phase("backward") for each in node.all_input_nodes}
    # The caller holds these anyway.
    saved -= {
        ops.storage_of(ops.operand(node)) for op in ops.RESULTS for node in program.calls(op) if node.all_input_nodes
    }
    found: dict[fx.Node, str] = {}
    # Outside a pipeline, backward starts with the last block.
    for nodes in blocks if program.mesh.size("pp") > 1 else blocks[:-1]:
        inside = set(nodes)
        for node in nodes:
            for source in map(ops.storage_of, node.all_input_nodes):
                is_input = source in saved and source not in inside and _is_activation(source)
                if is_input and (tier := setting(strategy, "offload", facts(node).module)[0]):
                    found.setdefault(source, tier)
    return found


def _is_activation(node: fx.Node) -> bool:
    is_gathered = node.target is ops.wait and ops.operand(node).target in ops.BUCKET_STARTS
    is_tensor = isinstance(facts(node).value, TensorType) and facts(node).value.shape != ()
    return is_tensor and node.op != "placeholder" and not is_gathered
