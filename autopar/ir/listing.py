"""A program as text: one line per node, the same on every run."""

from typing import Any

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import PHASES, facts
from autopar.ir.mesh import SPLITTING_AXES
from autopar.ir.program import Program
from autopar.ir.sharding import Bucket


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def listing(program: Program) -> str:
    mesh = program.mesh
    lines = [f"rank {program.rank} of {mesh.world_size}: {mesh}"]
    lines += [f"pipeline stage {program.stage}, on {mesh.size('pp')} ranks"] if program.cut else []
    lines += [f"{each.symbol} = {each.hint} in this trace" for each in program.symbols]
    if program.partition:
        lines += ["", f"partition ({program.partition.kind}):"]
        for number, segment in enumerate(program.partition.segments):
            if program.holds(segment.bucket.parameters[0]):
                chunk = f"chunk {number} on {segment.offload}, " if segment.offload else ""
                lines.append(f"  {chunk}zero {segment.zero}, {_bucket(program, segment.bucket)}")
    if program.schedule:
        for title, buckets in (("weight", program.schedule.weights), ("gradient", program.schedule.gradients)):
            lines += ["", f"{title} buckets:"]
            lines += [f"  {index}: {_bucket(program, bucket)}" for index, bucket in enumerate(buckets)]
    for phase in PHASES:
        if nodes := program.phase(phase):
            lines += ["", f"{phase}:", *(f"  {_line(program, node)}" for node in nodes)]
    return "\n".join(lines) + "\n"


def _bucket(program: Program, bucket: Bucket) -> str:
    first, last = (program.parameters[bucket.parameters[end]].name for end in (0, -1))
    names = first if first == last else f"{first} .. {last} ({len(bucket.slots)} tensors)"
    owner = "cut evenly" if bucket.owner is None else f"owner {bucket.owner}" if bucket.is_sharded else "on every rank"
    return f"{owner}, {format_bytes(bucket.nbytes)}: {names}"


def _line(program: Program, node: fx.Node) -> str:
    known = facts(node)
    if known.origin:
        call = f"{known.origin.kind} {known.origin.index}"
    else:
        arguments = [_argument(each) for each in node.args]
        arguments += [f"{key}={_argument(value)}" for key, value in node.kwargs.items()]
        if node.target in (*ops.WRITES, ops.weight, ops.chunk_weight):
            arguments[-1] = program.parameters[ops.literal(node)].name
        call = f"{ops.name_of(node)}({', '.join(arguments)})"
    axes = ("dp", *(axis for axis in SPLITTING_AXES if program.mesh.size(axis) > 1))
    layouts = ", ".join(f"{axis} {known.layout(axis)}" for axis in axes)  # type: ignore[arg-type]
    head = node.name if known.value is None else f"{node.name}: {_argument(known.value)} {{{layouts}}}"
    where = " ".join(filter(None, (known.module, known.source.rpartition("/")[2])))
    return f"{head} = {call}" + (f"  # {where}" if where else "")


def _argument(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    return "generator" if isinstance(value, torch.Generator) else str(value)
