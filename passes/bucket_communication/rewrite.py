"""Write a schedule's gathers and reductions into a graph."""

import operator
from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.facts import Facts, Layout, Phase, TensorType, facts, shape
from autopar.ir.program import Builder, Program
from autopar.ir.sharding import Bucket, Schedule
from autopar.kernels import split as split_kernels
from autopar.kernels.experts import GROUPED_PRODUCT
from autopar.passes.bucket_communication.placement import Action, Timing, exchanged_buckets

aten = torch.ops.aten


def rewrite(program: Program, schedule: Schedule, timing: Timing) -> fx.Graph:
    writer = _Writer(program, schedule, timing)
    writer.copy_phase("forward", timing.forward(schedule))
    if program.trains:
        writer.copy_phase("backward", timing.backward(schedule))
        writer.sum_shared_gradients()
        writer.exchange_weights(exchanged_buckets(program, schedule))
    return writer.builder.finish()


def _is_fresh(node: fx.Node) -> bool:
    """Whether backward allocates the value for its one reader, which may then overwrite it."""
    maker = ops.operand(node) if node.target is operator.getitem else node
    allocates = (
        getattr(maker.target, "namespace", None) == "aten" or maker.target is split_kernels.split_embedding_backward
    )
    return allocates and not ops.is_view(maker) and facts(node).phase == "backward" and len(node.users) == 1


def _swaps_last_two(node: fx.Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.transpose.int and set(node.args[1:]) == {-2, -1})


class _Writer:
    def __init__(self, program: Program, schedule: Schedule, timing: Timing) -> None:
        self.program, self.schedule, self.timing = program, schedule, timing
        self.builder = Builder()
        self.phase: Phase = "forward"
        self.weight_bucket = {each: index for index in schedule.forward for each in schedule.weights[index].parameters}
        self.gradient_bucket = {each: i for i, bucket in enumerate(schedule.gradients) for each in bucket.parameters}
        self.weights: dict[int, fx.Node] = {}
        """Per weight bucket, the latest gather that has arrived."""
        self.gathers: dict[int, fx.Node] = {}
        self.gradients: dict[int, fx.Node] = {}
        """Per gradient bucket, its latest node: the open buffer, a start or a wait."""
        self.views: dict[tuple[fx.Node, fx.Node], fx.Node] = {}

    def copy_phase(self, phase: Phase, actions: list[Action]) -> None:
        self.phase = phase
        span = self.timing.span[phase]
        actions_at, sinks_at = defaultdict(list), defaultdict(list)
        for action in actions:
            actions_at[action.position].append(action)
        for sink in (each for each in self.program.calls(ops.gradient) if facts(each).phase == phase):
            sinks_at[self.timing.finished[ops.literal(sink)]].append(sink)
        for position in range(span.start, span.stop + 1):
            for sink in sinks_at[position]:
                self._write_gradient(sink)
            for action in actions_at[position]:
                getattr(self, f"_{action.verb}")(action.bucket)
            if position in span:
                node = self.timing.nodes[position]
                if node.target is not ops.gradient and not self._is_gathered(node):
                    self.builder.copy(node, self._lookup)

    def _is_gathered(self, node: fx.Node) -> bool:
        return self.timing.views_of.get(node) in self.weight_bucket

    def _lookup(self, node: fx.Node) -> fx.Node:
        """Views of a sharded weight are taken anew from each gather, so that none keeps an earlier one alive.

        If this trace needs a weight in backward before the agreed order brings it, that is the forward's gather.
        """
        if not self._is_gathered(node):
            return self.builder.copies[node]
        parameter = self.timing.views_of[node]
        flat = self.weights[self.weight_bucket[parameter]]
        if (node, flat) not in self.views:
            if node.op == "placeholder":
                known = replace(facts(node), phase=self.phase, origin=None)
                view = self.builder.call(
                    ops.weight, (flat, self.weight_bucket[parameter], parameter), known, name=node.name
                )
            else:
                view = self.builder.clone(node, self._lookup, phase=self.phase)
            self.views[node, flat] = view
        return self.views[node, flat]

    def _facts(self, bucket: Bucket, value: TensorType | None = None, layout: Layout = "split") -> Facts:
        return Facts(value, self.phase, self.program.module_of(bucket.parameters), layouts={"dp": layout})

    def _share(self, bucket: Bucket) -> TensorType:
        mesh = self.program.mesh
        return TensorType((len(bucket.share(*mesh.place("shard", self.program.rank))),), bucket.dtype)

    def _gather(self, index: int) -> None:
        bucket = self.schedule.weights[index]
        whole = TensorType((bucket.numel,), bucket.dtype)
        stored = self._share(bucket) if self.timing.partition.zero(bucket) == 3 else whole
        source = self.builder.call(ops.stored_weights, (index,), self._facts(bucket, stored))
        known = self._facts(bucket, None if stored == whole else whole)
        self.gathers[index] = self.builder.start(ops.start_gather, (source, index), bucket.shard_axis, known)

    def _gathered(self, index: int) -> None:
        bucket = self.schedule.weights[index]
        known = self._facts(bucket, TensorType((bucket.numel,), bucket.dtype), "replicated")
        self.weights[index] = self.builder.call(ops.wait, (self.gathers[index],), known)

    def _open_facts(self, bucket: Bucket) -> Facts:
        return self._facts(bucket, TensorType((bucket.numel,), bucket.dtype), "partial")

    def _opened(self, index: int) -> fx.Node:
        if index not in self.gradients:
            known = self._open_facts(self.schedule.gradients[index])
            self.gradients[index] = self.builder.call(ops.open_bucket, (index,), known)
        return self.gradients[index]

    def _write_gradient(self, sink: fx.Node) -> None:
        parameter = ops.literal(sink)
        index = self.gradient_bucket[parameter]
        source = product = ops.operand(sink)
        bucket, flip = self.schedule.gradients[index], False
        while _swaps_last_two(product) and len(product.users) == 1:
            product, flip = ops.operand(product), not flip
        is_grouped = product.target is GROUPED_PRODUCT and len(shape(product)) == 3
        if (product.target is aten.mm.default or is_grouped) and len(product.users) == 1:
            left, right, *offsets = map(self._lookup, product.args)  # type: ignore[arg-type]
            arguments = (self._opened(index), left, right, flip, parameter)
            self.builder.call(ops.write_product, arguments, facts(sink), {"offsets": offsets[0]} if offsets else None)
        elif _is_fresh(source) and facts(source).value.numel == bucket.numel:
            adopted = (self._lookup(source), index, parameter)
            self.gradients[index] = self.builder.call(ops.adopt_gradient, adopted, self._open_facts(bucket))
        else:
            self.builder.call(ops.write_gradient, (self._opened(index), self._lookup(source), parameter), facts(sink))

    def _reduce(self, index: int) -> None:
        flat, bucket = self._opened(index), self.schedule.gradients[index]
        known = self._facts(bucket, None if self._share(bucket) == facts(flat).value else self._share(bucket))
        self.gradients[index] = self.builder.start(ops.start_reduce, (flat, index), bucket.shard_axis, known)

    def _reduced(self, index: int) -> None:
        bucket = self.schedule.gradients[index]
        known = self._facts(bucket, self._share(bucket))
        self.gradients[index] = self.builder.call(ops.wait, (self.gradients[index],), known)

    def _sum_replicas(self, index: int) -> None:
        bucket = self.schedule.gradients[index]
        arguments = (self._opened(index), index)
        self.gradients[index] = self.builder.start(
            ops.start_replica_sum, arguments, bucket.replica_axis, self._facts(bucket)
        )

    _summed = _reduced

    def _keep(self, index: int) -> None:
        self.builder.call(ops.keep_gradients, (self._opened(index), index), self._facts(self.schedule.gradients[index]))

    def sum_shared_gradients(self) -> None:
        """A rank's first stage does this for all of them, so that all ranks go through the weights in one order."""
        program = self.program
        if program.cut is None or program.virtual_stage:
            return
        for index, parameter in enumerate(program.parameters):
            if parameter.trainable and program.holds(index) and len(program.holders(index)) > 1:
                self.builder.call(ops.sum_over_stages, (index,), Facts(None, "finish"), {"axis": "pp"})

    def exchange_weights(self, buckets: list[int]) -> None:
        self.phase = "update"
        for index in buckets:
            self._gather(index)
        for index in buckets:
            self._gathered(index)
            self.builder.call(ops.keep_weights, (self.weights[index], index), self._facts(self.schedule.weights[index]))
