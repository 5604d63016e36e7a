"""What one rank asks of the others in a training step, in order, read from its own programs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from torch import fx

from autopar.ir import ops
from autopar.ir.collectives import Collective, collective
from autopar.ir.facts import Phase, Size, facts
from autopar.ir.mesh import Axis
from autopar.ir.pipeline import Message, Task, Timetable
from autopar.ir.program import Program
from autopar.ir.specialise import specialise


@dataclass(frozen=True)
class Place:
    """Where in the model a call comes from."""

    phase: str
    module: str = ""
    source: str = ""


@dataclass(frozen=True)
class GroupCall:
    """A collective. Every rank of the group must make an equal call."""

    group: Sequence[int]
    collective: Collective
    contents: str
    """Tells buffers of one size apart, which the network would add up without a word."""
    place: Place

    def __str__(self) -> str:
        root = "" if self.collective.root is None else f", root {self.collective.root}"
        return f"{self.collective.kind}({self.contents}, {self.collective.nbytes} bytes{root})"


@dataclass(frozen=True)
class Transfer:
    """A message between two ranks. Both must list an equal one."""

    sender: int
    receiver: int
    subject: str
    contents: tuple[tuple[str, Hashable], ...]
    """Names with their types."""
    place: Place

    def __str__(self) -> str:
        contents = ", ".join(f"{name}: {value}" for name, value in self.contents)
        return f"the transfer of {self.subject} from rank {self.sender} to rank {self.receiver} ({contents})"


Entry: TypeAlias = GroupCall | tuple[Transfer, ...]
"""Transfers in one entry are posted together."""


def rank_script(stages: Sequence[Program], timetable: Timetable, exchange: Program) -> list[Entry]:
    """`stages` are one rank's, after any pass, and the weight exchange of `exchange` follows them.

    The loss is taken to use every result that has a gradient.
    """
    first = stages[0]
    if first.cut is None:
        step: list[Entry] = [*_group_calls(first, "forward"), *_backward(first, defer=False)]
    else:
        step = list(_micro_batches(stages, timetable))
    return [*step, *_tied_gradient_sums(first), *_group_calls(exchange, "update")]


def _group_calls(program: Program, phase: Phase, nodes: Sequence[fx.Node] | None = None) -> Iterator[GroupCall]:
    for start in (node for node in (program.phase(phase) if nodes is None else nodes) if node.target in ops.STARTS):
        call, known = collective(program, start, program.rank), facts(start)
        if call.nbytes == 0:
            continue
        if start.target in ops.BUCKET_STARTS:
            # Each rank may have another trace, in which another module is the last to write into the bucket.
            contents, place = _bucket_contents(program, start), Place(phase)
        else:
            contents, place = str(facts(ops.operand(start)).value.dtype), Place(phase, known.module, known.source)
            contents += f" from {known.module or 'the model'}"
        yield GroupCall(program.mesh.group(call.axis, program.rank), call, contents, place)


def _bucket_contents(program: Program, start: fx.Node) -> str:
    assert program.schedule
    is_weights = start.target is ops.start_gather
    bucket = (program.schedule.weights if is_weights else program.schedule.gradients)[ops.literal(start)]
    names = " ".join(program.parameters[index].name for index in bucket.parameters)
    return f"{bucket.dtype} {'weights' if is_weights else 'gradients of'} {names}"


def _backward(program: Program, defer: bool, is_late: bool = False) -> Iterator[GroupCall]:
    """Around the graph, tensor-parallel ranks average the tangents and the gradients of their common weights."""
    tangents = program.placeholders("tangent")
    program = specialise(program, tangents, defer=defer)
    nodes = program.phase("backward")
    pause = next((nodes.index(each) for each in program.calls(ops.pause)), len(nodes))
    for _, node in sorted(tangents.items()):
        if facts(node).value is not None and not is_late:
            yield from _mean(program, "team", node.name, facts(node).value.nbytes)
    yield from _group_calls(program, "backward", nodes[pause:] if is_late else nodes[:pause])
    if program.schedule and program.partition and is_late == (pause < len(nodes)):
        kept = (program.schedule.gradients[ops.literal(node)] for op in ops.KEEPS for node in program.calls(op))
        common = sorted(index for bucket in kept for index in bucket.parameters if index not in program.splits)
        nbytes = sum(len(_owned(program, index)) * program.parameters[index].dtype.itemsize for index in common)
        yield from _mean(program, "tp", "the gradients of replicated weights", nbytes)


def _mean(program: Program, axis: Axis, contents: str, nbytes: Size) -> Iterator[GroupCall]:
    if program.mesh.size(axis) > 1 and nbytes != 0:
        call = Collective("all_reduce", axis, nbytes)
        yield GroupCall(program.mesh.group(axis, program.rank), call, contents, Place("backward"))


def _owned(program: Program, parameter: int) -> range:
    assert program.partition
    segment, slot = program.partition.places[parameter]
    return segment.bucket.owned(slot, *program.mesh.place("shard", program.rank))


def _micro_batches(stages: Sequence[Program], timetable: Timetable) -> Iterator[Entry]:
    mesh, rank = stages[0].mesh, stages[0].rank
    pipeline = mesh.group("pp", rank)
    # Between replicas, all micro-batches but the last keep their gradients unreduced where they can.
    early = cache(lambda turn, is_late: list(_backward(stages[turn], mesh.size("dp") > 1, is_late)))

    def transfer(message: Message) -> Transfer:
        sender, receiver = (pipeline[each.stage % mesh.size("pp")] for each in (message.sender, message.receiver))
        task, phase = message.sender if sender == rank else message.receiver, _phase(message.sender)
        program = stages[task.stage // mesh.size("pp")]
        if sender == rank:
            values = {node: ops.operand(node) for node in program.calls(ops.send)}
        else:
            values = {node: node for node in program.calls(ops.receive)}
        contents = [(ops.literal(node), facts(values[node]).value) for node in values if facts(node).phase == phase]
        subject = f"stage {message.sender.stage}'s {phase} of micro-batch {task.micro_batch}"
        return Transfer(sender, receiver, subject, tuple(sorted(contents, key=lambda each: each[0])), Place(phase))

    for entry in timetable.script(mesh.index("pp", rank)):
        if not isinstance(entry, Task):
            yield tuple(map(transfer, entry))
        elif not entry.is_backward:
            yield from _group_calls(stages[entry.stage // mesh.size("pp")], "forward")
        elif entry.micro_batch + 1 < timetable.micro_batches:
            yield from early(entry.stage // mesh.size("pp"), entry.is_late)
        else:
            yield from _backward(stages[entry.stage // mesh.size("pp")], False, entry.is_late)


def _phase(task: Task) -> Phase:
    return "backward" if task.is_backward else "forward"


def _tied_gradient_sums(program: Program) -> Iterator[Entry]:
    """The first stage that holds a weight gets the others' terms of its gradient, and hands the sum back."""
    mesh, rank = program.mesh, program.rank
    pipeline = mesh.group("pp", rank)
    for index in map(ops.literal, program.calls(ops.sum_over_stages)):
        first, *others = (pipeline[each] for each in program.holders(index))
        if not (owned := _owned(program, index)):
            continue  # The other stages' ranks in this place own none of it either.
        contents = ((program.parameters[index].name, owned),)
        peers = others if rank == first else [rank]
        yield tuple(Transfer(each, first, "a gradient's term", contents, Place("backward")) for each in peers)
        yield tuple(Transfer(first, each, "a gradient's sum", contents, Place("backward")) for each in peers)
