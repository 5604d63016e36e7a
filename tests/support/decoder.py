"""Blocks, and a one-block decoder, in the variants that tensor parallelism must tell apart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.support.zoo import HIDDEN, MLP_WIDTH, VOCABULARY, Batch, Workload

HEAD_SIZE = 6
IGNORED = 5


class Attention(nn.Module):
    """`fused` lays Q, K and V out side by side, or `"by head"`, as GPT-NeoX does."""

    def __init__(
        self, heads: int = 4, key_heads: int = 0, fused: bool | str = False, per_head: bool = False, eager: bool = False
    ) -> None:
        super().__init__()
        self.heads, self.key_heads, self.fused, self.eager = heads, key_heads or heads, fused, eager
        self.widths = [each * HEAD_SIZE for each in (heads, self.key_heads, self.key_heads)]
        self.inputs = nn.ModuleList(nn.Linear(HIDDEN, each) for each in ([sum(self.widths)] if fused else self.widths))
        self.output = nn.Linear(self.widths[0], HIDDEN)
        self.query_norm = nn.LayerNorm(HEAD_SIZE) if per_head else nn.Identity()
        self.key_norm = nn.RMSNorm(HEAD_SIZE) if per_head else nn.Identity()
        self.slopes = nn.Parameter(torch.randn(heads)) if per_head else None
        self.gains = nn.Parameter(torch.randn(heads, HEAD_SIZE)) if per_head else None

    def forward(self, x: Tensor) -> Tensor:
        parts = [each(x) for each in self.inputs]
        if self.fused == "by head":
            parts = parts[0].unflatten(-1, (self.heads, -1)).chunk(3, -1)
        else:
            parts = parts[0].split(self.widths, -1) if self.fused else parts
            parts = [each.unflatten(-1, (-1, HEAD_SIZE)) for each in parts]
        q, k, v = (each.transpose(1, 2) for each in parts)
        q, k, bias = self.query_norm(q), self.key_norm(k), None
        if self.slopes is not None:
            positions = torch.arange(x.shape[1])
            bias = self.slopes[:, None, None] * (positions[:, None] - positions).abs()
            q = q * self.gains[:, None]
        if self.eager:
            k, v = (each.repeat_interleave(self.heads // self.key_heads, 1) for each in (k, v))
            scores = q @ k.mT / HEAD_SIZE**0.5
            attended = (scores if bias is None else scores + bias).softmax(-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=self.heads != self.key_heads)
        return self.output(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Pre-norm, with the gate and the up projection in one matrix."""

    def __init__(self, **attention: Any) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(HIDDEN), Attention(**attention)
        self.mlp_norm = nn.LayerNorm(HIDDEN)
        self.gate_and_up, self.down = nn.Linear(HIDDEN, 2 * MLP_WIDTH), nn.Linear(MLP_WIDTH, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class ResidualMlp(nn.Module):
    """Its norm is written out, so nothing stops a split of the hidden dimension."""

    def __init__(self, width: int, activation: Callable[[Tensor], Tensor] = F.gelu) -> None:
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(HIDDEN, width), nn.Linear(width, HIDDEN), activation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.activation(self.up(x * x.square().mean(-1, keepdim=True).rsqrt())))


class MergedRows(ResidualMlp):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return (rows + self.down(self.up(rows).relu()).tanh()).view(x.shape)


def many_activations(x: Tensor) -> Tensor:
    x = F.hardsigmoid(x) + F.mish(x) + F.softshrink(x) + F.celu(x) + F.threshold(x, 0.1, 0.0) + F.logsigmoid(x)
    x = torch.where(x > 0, 1 - x, 2**x) + x.clamp(-1, 1) + x % 3 + torch.div(x, 2, rounding_mode="floor")
    return (x.flip(1) + x.roll(1, 1) + x.repeat(2, 1, 1, 1).mean(0)).tanh()


class Decoder(nn.Module):
    """Returns the logits and a cross-entropy with the options in `loss`.

    `by_position` leaves the tokens unflattened and adds a z-loss.
    """

    def __init__(
        self,
        loss: dict[str, Any] | None = None,
        class_weights: bool = False,
        by_position: bool = False,
        **attention: Any,
    ) -> None:
        super().__init__()
        self.by_position = by_position
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN, padding_idx=VOCABULARY - 2)
        self.block = Block(**attention)
        self.head = nn.Linear(HIDDEN, VOCABULARY)
        self.options = {"ignore_index": IGNORED, **(loss or {})}
        self.register_buffer("class_weights", torch.rand(VOCABULARY) + 0.5 if class_weights else None)

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(self.block(self.embedding(tokens)))
        if self.by_position:
            loss = F.cross_entropy(logits.transpose(1, 2), labels, self.class_weights, **self.options)
            return logits, loss.mean() + 0.1 * logits.logsumexp(-1).square().mean()
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), self.class_weights, **self.options)
        return logits, losses.mean()


def labelled_tokens(size: int, length: int) -> Batch:
    """The first row has the padding token and an ignored label, and the last row the last of the vocabulary."""
    tokens, labels = torch.randint(VOCABULARY, (size, length)), torch.randint(VOCABULARY, (size, length))
    tokens[0, 0], labels[0, 0] = VOCABULARY - 2, IGNORED
    tokens[-1, -1] = labels[-1, -1] = VOCABULARY - 1
    return {"tokens": tokens, "labels": labels}


def decoder(**options: Any) -> Workload:
    return Workload(partial(Decoder, **options), labelled_tokens)


ATTENTIONS: dict[str, dict[str, Any]] = {
    "separate": {},
    "fused": {"fused": True},
    "fused by head": {"fused": "by head"},
    "fused unequal": {"heads": 8, "key_heads": 4, "fused": True},
    "two key heads": {"heads": 8, "key_heads": 2},
    "two key heads, eager": {"heads": 8, "key_heads": 2, "eager": True},
    "two key heads, fused": {"heads": 8, "key_heads": 2, "fused": True},
    "one key head": {"key_heads": 1},
    "one key head, fused": {"key_heads": 1, "fused": True},
    "per-head bias and norm": {"per_head": True},
    "per-head bias and norm, eager": {"per_head": True, "eager": True},
}
