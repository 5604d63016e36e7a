"""Give every anchored node of forward and backward its stage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import fx

from autopar.errors import CaptureError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.program import Program
from autopar.kernels import split as split_kernels
from autopar.passes.pipeline_split.dataflow import Dataflow


class Assignment:
    """Values flow only to later stages in forward, and only to earlier ones in backward."""

    def __init__(
        self,
        program: Program,
        flow: Dataflow,
        placed: Mapping[fx.Node, int],
        count: int,
        homes: Sequence[frozenset[int]] | None = None,
    ) -> None:
        """`placed` has the stages of forward's own work. Without `homes`, parameters live where they are read."""
        self.program, self.flow, self.count = program, flow, count
        self.stages: dict[fx.Node, int] = {}
        self.terms: dict[fx.Node, dict[int, list[fx.Node]]] = {}
        """Per gradient, what each stage adds to it."""
        self._readers: dict[fx.Node, set[int]] = defaultdict(set)
        self._modules: dict[str, set[int]] = defaultdict(set)
        self._forward(placed)
        self.homes = tuple(homes or self._where_read())
        for node in program.phase("backward"):
            if node.target is ops.gradient:
                self._divide(node)
            elif node not in flow.floating:
                self.stages[node] = self._in_backward(node)

    def _forward(self, placed: Mapping[fx.Node, int]) -> None:
        flow, current = self.flow, 0
        for node in self.program.phase("forward"):
            current = placed.get(node, current)
            if node in flow.floating:
                if node.op != "placeholder":
                    self._modules[facts(node).module].add(current)
                continue
            if node.target in ops.RESULTS:
                stage = self.count - 1
            else:
                stage = max(self.stages[each] for each in flow.roots[node]) if flow.follows(node) else current
                self._modules[facts(node).module].add(stage)
            self.stages[node] = stage
            for each in (node, *flow.roots[node], *flow.state[node]):
                self._readers[each].add(stage)
        # Backward may read the slice of a value where forward read the whole.
        for node in self.stages:
            if flow.follows(node) and node.target is split_kernels.take:
                self._readers[node].update(*(self._readers[root] for root in flow.roots[node]))
        # A reshape that ends one stage is differentiated there, and one that begins a stage is met a little early.
        for node in flow.floating:
            if node.op != "placeholder" and facts(node).phase == "forward":
                self._modules[facts(node).module].update(
                    self.stages[each] for each in node.users if each in self.stages
                )

    def _where_read(self) -> list[frozenset[int]]:
        """A parameter that the example does not read stays with the one built before it."""
        homes: list[frozenset[int]] = []
        placeholders = self.program.placeholders("parameter")
        for index in range(len(self.program.parameters)):
            read = self._readers.get(placeholders[index]) if index in placeholders else None
            homes.append(frozenset(read or {max(homes[-1]) if homes else 0}))
        return homes

    def _latest(self, node: fx.Node) -> int:
        sources = (self.stages[each] for each in self.flow.roots[node] if facts(each).phase == "backward")
        return min(sources, default=self.count - 1)

    def _in_backward(self, node: fx.Node) -> int:
        """The last stage that is not past its gradients and that has what it reads, and the module that it is of."""
        flow, latest = self.flow, self._latest(node)
        if node.op == "placeholder" or flow.follows(node):
            return latest
        saved = [each for each in flow.roots[node] if facts(each).phase == "forward"]
        options = set(range(max((self.stages[each] for each in saved), default=0), latest + 1))
        for each in flow.state[node]:
            options &= self.homes[flow.parameters[each]] if each in flow.parameters else self._readers[each]
        if not options:
            raise CaptureError(
                f"The backward of {facts(node).module or 'the model'} ({facts(node).source}) reads a value of another "
                "pipeline stage, as a hook or a checkpoint around several blocks may. Remove that, or use pp=1."
            )
        for preferred in (*(self._readers[each] for each in saved), self._modules[facts(node).module]):
            options = options & preferred or options
        return max(options)

    def _divide(self, sink: fx.Node) -> None:
        """The stages that share a weight keep their own terms of its gradient, and add them up once per step."""
        homes, pending = self.homes[ops.literal(sink)], [ops.operand(sink)]
        self.terms[sink] = defaultdict(list)
        while pending:
            term = pending.pop()
            if len(homes) > 1 and _is_private_sum(term):
                self.stages.pop(term, None)
                pending += [ops.operand(term, 1), ops.operand(term)]
                continue
            latest = self.stages[term] if term in self.stages else self._latest(term)
            stage = max((each for each in homes if each <= latest), default=None)
            if stage is None:
                raise misplaced(self.program, ops.literal(sink))
            self.terms[sink][stage].append(term)

    @cached_property
    def reads(self) -> list[tuple[int, fx.Node]]:
        """Each value that an anchored node reads, after the reader's stage."""
        reads = [(stage, source) for node, stage in self.stages.items() for source in node.all_input_nodes]
        return reads + [(stage, term) for terms in self.terms.values() for stage in terms for term in terms[stage]]

    @cached_property
    def routes(self) -> dict[fx.Node, range]:
        """The stages that send each value. Those that it skips relay it, so a rank talks to its neighbours only."""
        routes: dict[fx.Node, range] = {}
        for reader, source in self.reads:
            for root in self.flow.roots[source] if source in self.flow.floating else (source,):
                route = range(self.stages[root], reader, 1 if facts(root).phase == "forward" else -1)
                routes[root] = max(route, routes.get(root, route), key=len)
        return routes

    def check(self) -> None:
        for node, stage in self.stages.items():
            for index in self.flow.weights(node):
                if stage not in self.homes[index]:
                    raise misplaced(self.program, index)
        for buffer in self.flow.written:
            if len(self._readers[buffer]) > 1:
                raise CaptureError(
                    f"The model updates {buffer.name} in its forward, and several pipeline stages use it, which would "
                    "see the micro-batches in another order. Give each block its own, or use pp=1."
                )


def _is_private_sum(node: fx.Node) -> bool:
    return ops.is_plain_sum(node) and len(node.all_input_nodes) == 2 and len(node.users) == 1


def misplaced(program: Program, parameter: int) -> CaptureError:
    return CaptureError(
        f"This call reads {program.parameters[parameter].name} at another point than example_inputs did, on a pipeline "
        "stage that does not hold it. Compile with example_inputs that take the same path through the model."
    )
