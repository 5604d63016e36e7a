"""A 16-bit transformer with the kernels of the software that published runs used. It is only ever traced."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from autopar.cost_models.compute import work
from autopar.cost_models.hardware import Cluster
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.ir.op_table import is_attention
from autopar.ir.program import Program
from autopar.planner.estimator import Estimator
from autopar.planner.stacks import KEPT, Stack
from autopar.planner.workload import Traced, Workload

from .emulation import Emulator, ExecutionProfile


@dataclass(frozen=True)
class Shape:
    """All that a trace depends on. Depth, batch and sequence length are not among it."""

    arch: str
    """`gpt` has biases and dropout, `mpt` neither, and `llama` a gated MLP, rotary positions and an untied head."""
    hidden: int
    heads: int
    kv_heads: int
    ffn_hidden: int
    vocab: int
    flash: bool
    plain: bool = False
    """Whether norms and rotary positions are chains of fp32 ops rather than one kernel each."""
    reentrant: bool = False
    """Whether recomputing a block runs all of it, and not only as much as backward reads."""
    fused_qkv: bool = False
    """Whether one product makes the queries, keys and values, with each key head beside its queries."""


def _dropout(x: Tensor, shape: Shape) -> Tensor:
    """The GPU's kernel, whose mask is one byte an element."""
    return torch.native_dropout(x, 0.1, True)[0] if shape.arch == "gpt" else x


class Norm(nn.LayerNorm):
    """A fused RMS norm moves and keeps the same bytes as a layer norm."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape.hidden, bias=shape.arch == "gpt")
        self.plain = shape.plain

    def forward(self, x: Tensor) -> Tensor:
        if not self.plain:
            return super().forward(x)
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight


class Core(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.shape.flash:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        # The softmax kernel also scales and masks.
        return _dropout((q @ k.transpose(2, 3)).softmax(-1), self.shape) @ v


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.width = shape, shape.hidden // shape.heads
        hidden, kv, bias = shape.hidden, shape.kv_heads * self.width, shape.arch == "gpt"
        self.attention_norm = Norm(shape)
        widths = [hidden + 2 * kv] if shape.fused_qkv else [hidden, kv, kv]
        self.qkv = nn.ModuleList(nn.Linear(hidden, each, bias) for each in widths)
        self.core, self.out = Core(shape), nn.Linear(hidden, hidden, bias)
        self.mlp_norm = Norm(shape)
        self.gate = nn.Linear(hidden, shape.ffn_hidden, bias) if shape.arch == "llama" else None
        self.up, self.down = nn.Linear(hidden, shape.ffn_hidden, bias), nn.Linear(shape.ffn_hidden, hidden, bias)

    def _rotated(self, x: Tensor) -> Tensor:
        """The traffic of rotary positions, without their arithmetic."""
        if self.shape.arch != "llama":
            return x
        return (x.float() * 0.5).to(x.dtype) if self.shape.plain else x * 0.5

    def _heads(self, x: Tensor) -> list[Tensor]:
        if not self.shape.fused_qkv:
            return [each(x).unflatten(2, (-1, self.width)) for each in self.qkv]
        group = self.shape.heads // self.shape.kv_heads
        parts = self.qkv[0](x).unflatten(2, (-1, group + 2, self.width)).split([group, 1, 1], 3)
        return [each.flatten(2, 3) for each in parts]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in self._heads(self.attention_norm(x)))
        mixed = self.core(self._rotated(q), self._rotated(k), v).transpose(1, 2).flatten(2)
        x = x + _dropout(self.out(mixed), self.shape)
        normed = self.mlp_norm(x)
        inner = F.silu(self.gate(normed)) * self.up(normed) if self.gate else F.gelu(self.up(normed))
        update = _dropout(self.down(inner), self.shape)
        # Backward reads the result of this cheap op, so the last product is repeated too.
        return x + (update.relu() if self.shape.reentrant else update)


class Transformer(nn.Module):
    def __init__(self, shape: Shape, layers: int) -> None:
        super().__init__()
        self.has_wide_loss = shape.plain or not shape.flash
        self.embedding = nn.Embedding(shape.vocab, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(layers))
        self.norm, self.head = Norm(shape), nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.arch != "llama":
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        return F.cross_entropy(logits.float() if self.has_wide_loss else logits, targets.flatten())


class Resized(Workload):
    """Another workload's trace, at any sequence length and any depth from two on."""

    def __init__(self, source: Workload, layers: int, length: int) -> None:
        self.model, self.samples, self.tokens_per_sample = source.model, source.samples, length
        self._source, self._layers = source, layers

    def at(self, samples: int, dtype: torch.dtype | None, whole: bool = False) -> Traced:
        traced = self._source.at(samples, dtype)
        program, (stack,) = traced.program, traced.stacks
        assert not whole and sorted(each.dim for each in program.symbols) == [0, 1], program.symbols
        symbols = tuple(replace(each, hint=self.tokens_per_sample) if each.dim else each for each in program.symbols)
        block = [each for each in traced.parameters if stack.index_of(each.name) == 0]
        blocks = (
            replace(each, name=each.name.replace(stack.block(0), stack.block(index)))
            for index in range(self._layers)
            for each in block
        )
        embedding, *rest = (each for each in traced.parameters if stack.index_of(each.name) is None)
        return Traced(
            replace(program, symbols=symbols),
            [Stack(stack.path, *2 * [(0,) * self._layers])],
            (embedding, *blocks, *rest),
        )


def workload_of(shape: Shape, layers: int, length: int) -> Workload:
    with torch.device("meta"):
        model = Transformer(shape, layers).bfloat16()
        inputs = {name: torch.zeros(2, length, dtype=torch.long) for name in ("tokens", "targets")}
    return Workload(model, inputs, on_gpu=True)


@cache
def _first_estimator(shape: Shape) -> Estimator:
    return Estimator(workload_of(shape, KEPT + 1, 2048), Cluster.load("a100"))


def estimator_of(
    shape: Shape, layers: int, length: int, cluster: Cluster, software: ExecutionProfile | None = None
) -> Estimator:
    """Each shape is traced once. Without `software`, it prices what `compile` emits."""
    first = _first_estimator(shape)
    estimator = Estimator(Resized(first.workload, layers, length), cluster, first.memo)
    return Emulator(estimator, software) if software else estimator


def _insides(program: Program, depth: int) -> list[list[fx.Node]]:
    """Per module at `depth` in the blocks, its nodes of forward other than those that hold its result."""
    scopes: dict[str, list[fx.Node]] = defaultdict(list)
    for node in program.phase("forward"):
        path = facts(node).module.split(".")
        if node.op != "placeholder" and facts(node).value is not None and path[0] == "blocks" and len(path) >= depth:
            scopes[".".join(path[:depth])].append(node)
    insides = []
    for nodes in scopes.values():
        own = set(nodes)
        read = (node for node in nodes for user in node.users if facts(user).phase == "forward" and user not in own)
        results = {ops.view_base(node) for node in read}
        insides.append([node for node in nodes if ops.view_base(node) not in results])
    return insides


def equal_layers(is_block: Sequence[bool], stages: int) -> list[int]:
    """Megatron's cut. Where the layers do not divide, the embedding and the head each take a layer's slot."""
    layers = sum(is_block)
    if layers % stages or not layers:
        return [index * stages // len(is_block) for index in range(len(is_block))]
    return [max(0, passed - 1) * stages // layers for passed in accumulate(is_block)]


def whole_blocks(program: Program) -> set[str]:
    return {node.name for nodes in _insides(program, 2) for node in nodes}


def attention_cores(program: Program) -> set[str]:
    """Megatron's selective recompute."""
    return {node.name for nodes in _insides(program, 3) for node in nodes if facts(node).module.endswith(".core")}


def every_second_product(program: Program) -> set[str]:
    """Torchtitan's selective recompute, which keeps the other products, attention and reduce-scatters."""
    names = set()
    for nodes in _insides(program, 2):
        products = [node for node in nodes if work(node).flops != 0 and not is_attention(node)]
        scattered = [node for node in nodes if node.target is ops.start_reduce_scatter]
        kept = {*products[::2], *filter(is_attention, nodes), *scattered}
        kept.update(user for node in scattered for user in node.users)
        names |= {node.name for node in nodes if ops.view_base(node) not in kept}
    return names
