"""What every contender trains: one small Llama, one optimizer, one batch per rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 8192
LEARNING_RATE = 1e-4
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Shape:
    """One rank's batch."""

    sequences: int
    length: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length}"


@dataclass(frozen=True)
class Llama:
    layers: int = 8
    hidden: int = 512
    mlp: int = 1408
    heads: int = 8
    vocabulary: int = VOCABULARY

    def build(self) -> LlamaForCausalLM:
        """Build the model in fp32, with the same weights on every call and every rank."""
        torch.manual_seed(0)
        config = LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 2,
            vocab_size=self.vocabulary,
        )
        return LlamaForCausalLM(config)


@dataclass(frozen=True)
class Workload:
    model: Llama
    shape: Shape
    has_mask: bool = False
    """Whether the batch has a tokenizer's mask, all ones."""

    def __str__(self) -> str:
        return f"{self.shape} tokens per rank" + (", with a full mask" if self.has_mask else "")

    def batch(self, rank: int) -> Batch:
        batch = build_batch(self.shape, rank, self.model.vocabulary)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])} if self.has_mask else batch


WORKLOADS = {
    "short": Workload(Llama(), Shape(1, 128)),
    "medium": Workload(Llama(), Shape(2, 256)),
    "long": Workload(Llama(layers=2, hidden=256, mlp=768, heads=4, vocabulary=2048), Shape(1, 4096), has_mask=True),
}


def build_llama(layers: int = 8) -> LlamaForCausalLM:
    return Llama(layers).build()


def build_optimizer(parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


def build_batch(shape: Shape, rank: int, vocabulary: int = VOCABULARY) -> Batch:
    """Draw this rank's tokens. Every step reuses them, so the loss falls fast and shows a wrong update."""
    ids = torch.randint(vocabulary, (shape.sequences, shape.length), generator=torch.Generator().manual_seed(rank))
    return {"input_ids": ids, "labels": ids}
