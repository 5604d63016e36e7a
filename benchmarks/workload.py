"""What every contender trains: one small Llama, one optimizer, one batch per rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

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
    is_tied: bool = False
    use_cache: bool = True
    lora_rank: int = 0
    """Of adapters on all the blocks' products. The other weights are then frozen."""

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
            tie_word_embeddings=self.is_tied,
            use_cache=self.use_cache,
        )
        model = LlamaForCausalLM(config)
        if self.lora_rank:
            from peft import LoraConfig

            model.add_adapter(LoraConfig(r=self.lora_rank, target_modules="all-linear"))
        return model


@dataclass(frozen=True)
class Mixture:
    vocabulary: int = 2048
    lora_rank = 0

    def build(self) -> Qwen3MoeForCausalLM:
        torch.manual_seed(0)
        experts = {"num_experts": 32, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
        sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
        return Qwen3MoeForCausalLM(Qwen3MoeConfig(**experts, **sizes, vocab_size=self.vocabulary, use_cache=False))


@dataclass(frozen=True)
class Workload:
    model: Llama | Mixture
    shape: Shape
    has_mask: bool = False
    """Whether the batch has a tokenizer's mask, all ones."""
    lengths: tuple[int, ...] = ()
    """Of the rows, which are padded on the right and have no labels in their first half."""
    documents: tuple[int, ...] = ()
    """The lengths of the documents that are packed into each row."""
    clips: bool = False

    def __str__(self) -> str:
        notes = {
            "a full mask": self.has_mask,
            "padding": self.lengths,
            "packing": self.documents,
            "clipping": self.clips,
            "experts": isinstance(self.model, Mixture),
            "LoRA": self.model.lora_rank,
        }
        named = " and ".join(note for note, applies in notes.items() if applies)
        return f"{self.shape} tokens per rank" + (f", with {named}" if named else "")

    def batch(self, rank: int) -> Batch:
        batch = build_batch(self.shape, rank, self.model.vocabulary)
        if self.lengths:
            lengths, positions = torch.tensor(self.lengths)[:, None], torch.arange(self.shape.length)
            labels = batch["labels"].masked_fill((positions < lengths // 2) | (positions >= lengths), -100)
            return batch | {"attention_mask": (positions < lengths).long(), "labels": labels}
        if self.documents:
            positions = torch.cat([torch.arange(each) for each in self.documents])
            return batch | {"position_ids": positions.expand_as(batch["input_ids"])}
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])} if self.has_mask else batch


WORKLOADS = {
    "short": Workload(Llama(), Shape(1, 128)),
    "medium": Workload(Llama(), Shape(2, 256)),
    "long": Workload(Llama(layers=2, hidden=256, mlp=768, heads=4, vocabulary=2048), Shape(1, 4096), has_mask=True),
    "chat": Workload(
        Llama(layers=6, hidden=384, mlp=1152, heads=6, vocabulary=24576, is_tied=True, use_cache=False),
        Shape(6, 256),
        lengths=(256, 190, 140, 110, 85, 64),
        clips=True,
    ),
    "packed": Workload(
        Llama(layers=2, hidden=256, mlp=768, heads=4, vocabulary=2048, use_cache=False),
        Shape(1, 4096),
        documents=(1100, 300, 700, 150, 900, 446, 500),
        clips=True,
    ),
    "experts": Workload(Mixture(), Shape(2, 128)),
    "host-bound": Workload(
        Llama(layers=32, hidden=32, mlp=96, heads=4, vocabulary=64, use_cache=False), Shape(1, 8), clips=True
    ),
}
WORKLOADS["chat-lora"] = replace(WORKLOADS["chat"], model=replace(WORKLOADS["chat"].model, lora_rank=16))


def build_llama(layers: int = 8) -> LlamaForCausalLM:
    return Llama(layers).build()


def build_optimizer(parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


def build_batch(shape: Shape, rank: int, vocabulary: int = VOCABULARY) -> Batch:
    """Draw this rank's tokens. Every step reuses them, so the loss falls fast and shows a wrong update."""
    ids = torch.randint(vocabulary, (shape.sequences, shape.length), generator=torch.Generator().manual_seed(rank))
    return {"input_ids": ids, "labels": ids}
