"""What every contender trains: one small Llama, one optimizer, one batch per rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 8192
LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Shape:
    """One rank's batch."""

    sequences: int
    length: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length}"


def build_llama(layers: int = 8) -> LlamaForCausalLM:
    """Build the model in fp32, with the same weights on every call and every rank."""
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=512,
        intermediate_size=1408,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=VOCABULARY,
    )
    return LlamaForCausalLM(config)


def build_optimizer(parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


def build_batch(shape: Shape, rank: int) -> Tensor:
    """Draw this rank's tokens. Every step reuses them, so the loss falls fast and shows a wrong update."""
    return torch.randint(VOCABULARY, (shape.sequences, shape.length), generator=torch.Generator().manual_seed(rank))
