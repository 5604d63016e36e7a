"""Take a model through capture, the passes, the agreement between ranks and emission, on this rank's fake GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from autopar import Cluster, Strategy
from autopar.capture.call import describe_call
from autopar.capture.trace import trace
from autopar.compiler.agreement import Agreement, Fitted
from autopar.compiler.traces import Traces
from autopar.cost_models.sizes import Sizes
from autopar.ir.facts import TensorType
from autopar.ir.program import Program
from autopar.kernels.masks import BLOCKS
from autopar.kernels.padding import pack, pack_tangent
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.resolve import resolve
from autopar.planner.workload import GivenTrace
from autopar.runtime.comm.batch_check import require_same_batch
from autopar.runtime.comm.world import World
from autopar.runtime.execute.emit import emit
from autopar.runtime.execute.step import Step
from autopar.torch_private import FakeTensorMode, TorchDispatchMode
from tests.gpu.fake_cuda import own_device


def captured(model: nn.Module, batch: dict[str, Any], autocast: torch.dtype | None = torch.bfloat16) -> Program:
    """The batch stays on the host, where a trace can test its values."""
    call = describe_call(model, (), batch)
    return trace(call, own_device(), autocast=autocast).program


def compiled(model: nn.Module, batch: dict[str, Any], **fields: Any) -> list[Fitted]:
    """This rank's stages, once the ranks that share a batch have found that they traced the same thing."""
    world = World(own_device(), 60)
    fields = {"zero": 0, "precision": "bf16", "sequence_parallel": False, "recompute": "none"} | fields
    strategy = with_degrees(Strategy(**fields), world.size)
    call = describe_call(model, (), batch)
    program = Traces(strategy, world).make(call).program
    cluster = Cluster.load(f"{world.size}xa100")
    resolution = resolve(strategy, Estimator(GivenTrace(program), cluster))
    world.arrange(resolution.mesh)
    trainable = tuple(each.requires_grad for each in model.parameters())
    stages = Agreement(resolution, world).fit(lambda: program, True, trainable, False)
    for axis in ("tp", "pp"):
        require_same_batch(world, axis, [], stages[0].program.fingerprint)
    return stages


@dataclass(frozen=True)
class Attention:
    """One call of a fused kernel."""

    kernel: str
    is_backward: bool
    is_causal: bool
    has_bias: bool
    query_heads: int
    key_heads: int


def run_emitted(program: Program) -> list[Attention]:
    """Run forward and backward as emitted for NCCL. Fails on a value of another type or device than was traced."""
    with FakeTensorMode(), Kernels() as kernels, torch.no_grad():
        saved: dict[Any, Any] = {}
        for phase, kind in (("forward", "tensor"), ("backward", "tangent")):
            run = _Run(emit(program, phase), program)
            given = {(kind, i): run.empty(each.meta["facts"].value) for i, each in program.placeholders(kind).items()}
            _, saved = run.run(None, saved | given)
    return kernels.calls


class _Run(fx.Interpreter):
    """The runtime's own ops give fresh dense tensors, as gathers, sums and messages do."""

    def __init__(self, module: fx.GraphModule, program: Program) -> None:
        super().__init__(module)
        self._program = program
        self._sizes = {each.symbol.name: each.hint for each in program.symbols}

    def _shape(self, value: TensorType) -> tuple[int, ...]:
        return tuple(Sizes(self._program.hints)(each) for each in value.shape)

    def empty(self, value: Any) -> Any:
        if isinstance(value, TensorType):
            return torch.empty(self._shape(value), dtype=value.dtype, device=own_device())
        return None

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        value = node.meta["facts"].value if "facts" in node.meta else None
        if node.target is Step.size:
            return self._sizes[args[1]] if args[1] in self._sizes else math.prod(self._program.hints.values())
        if node.target is Step.define_size:
            return len(args[2])
        if node.target is pack_tangent:
            return pack(*args)
        if node.target is Step.parameter:
            return self.empty(self._program.placeholders("parameter")[args[1]].meta["facts"].value)
        if node.target is Step.draw:
            return args[3](*args[4:], **kwargs)
        if any(node.target in vars(each).values() for each in Step.__mro__):
            return self.empty(value)
        result = super().run_node(node)
        if isinstance(value, TensorType):
            assert result.dtype == value.dtype, f"{node} is {result.dtype}, not {value}"
            assert result.numel() == torch.Size(self._shape(value)).numel(), f"{node} is {result.shape}, not {value}"
            assert result.device == own_device() or not result.ndim or node.target is BLOCKS, (
                f"{node} is on {result.device}"
            )
        return result


class Kernels(TorchDispatchMode):
    """Holds the fused attention ops to what their CUDA kernels check."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Attention] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "nonzero":  # Fake tensors have no values, so all count as set.
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        if name.startswith("_scaled_dot_product_"):
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
            kernel, bias = name.split("_")[4], given.get("attn_bias")
            assert all(given[each].stride(-1) == 1 for each in ("query", "key", "value"))
            if kernel == "efficient" and bias is not None:
                check_aligned(bias)
            heads = (given["query"].shape[1], given["key"].shape[1])
            is_causal = given.get("is_causal", False)
            self.calls.append(Attention(kernel, name.endswith("backward"), is_causal, bias is not None, *heads))
        return func(*args, **(kwargs or {}))


def check_aligned(bias: torch.Tensor) -> None:
    """The efficient kernel reads its bias 16 bytes at a time."""
    starts = (bias.storage_offset(), *bias.stride()[:-1])
    is_aligned = bias.stride(-1) == 1 and all(each * bias.element_size() % 16 == 0 for each in starts)
    assert is_aligned, f"attn_bias is not correctly aligned: {list(bias.shape)} has strides {bias.stride()}"
