"""The models that the checks train, and their batches. None needs a download."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

VOCABULARY = 512
HEADS = 4
ROWS = 4
Batch = dict[str, Any]


def width_on(device: torch.device) -> int:
    """On a GPU a head has 64 features, so that the kernels are those of real models."""
    return 256 if device.type == "cuda" else 32


def llama_config(layers: int, width: int, mlp: int, heads: int, key_heads: int, vocabulary: int, **others: Any) -> Any:
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        **others,
    )


def llama(width: int, dropout: float, key_heads: int = HEADS // 2) -> nn.Module:
    # With the default initial weights attention is almost uniform, and a wrong mask or scale would barely show.
    options = {"attention_dropout": dropout, "initializer_range": width**-0.5}
    return LlamaForCausalLM(llama_config(2, width, 3 * width, HEADS, key_heads, VOCABULARY, **options))


def ungrouped_llama(width: int, dropout: float) -> nn.Module:
    return llama(width, dropout, HEADS)


def mixtral(width: int, dropout: float) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    options = {"num_hidden_layers": 2, "num_local_experts": 4, "initializer_range": width**-0.5}
    # Torch's grouped product has no float64 kernel, which the reference needs.
    model = MixtralForCausalLM(MixtralConfig(**sizes, **options, vocab_size=VOCABULARY, attention_dropout=dropout))
    model.register_forward_pre_hook(_loop_over_experts_in_float64)
    return model


def _loop_over_experts_in_float64(model: Any, arguments: Any) -> None:
    if model.dtype is torch.float64:
        model.set_experts_implementation("eager")


def t5(width: int, dropout: float) -> nn.Module:
    sizes = {"d_model": width, "d_kv": width // HEADS, "d_ff": 2 * width, "num_heads": HEADS, "num_layers": 1}
    return T5ForConditionalGeneration(
        T5Config(vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=0, **sizes)
    )


class BiasedAttention(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.dropout = dropout

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        query, key, value = (
            layer(hidden).unflatten(2, (HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, bias[None].to(query.dtype), self.dropout)
        return hidden + self.out(mixed.transpose(1, 2).flatten(2))


class BiasedDecoder(nn.Module):
    """Gives the attention kernel a fixed bias per head, as ALiBi does, and then a learned one, as T5 does.

    Nothing here depends on an input's values, so its trace has no guards on them.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(BiasedAttention(width, dropout) for _ in range(2))
        self.register_buffer("fixed_slopes", 0.5 ** torch.arange(1.0, HEADS + 1))
        self.learned_slopes = nn.Parameter(torch.full((HEADS,), 0.1))

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        offsets = positions[None] - positions[:, None]
        hidden = self.embedding(input_ids)
        for block, slopes in zip(self.blocks, (self.fixed_slopes, self.learned_slopes), strict=True):
            hidden = block(hidden, (slopes[:, None, None] * offsets).masked_fill(offsets > 0, -torch.inf))
        return F.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten())


class Confident(nn.Module):
    """Its loss is near zero, where bf16 arithmetic would lose it, and it leaves the loss's dtype to autocast."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        directions = F.normalize(torch.randn(8 * VOCABULARY, width), dim=1)
        self.embedding = nn.Embedding.from_pretrained(12 * directions[:VOCABULARY], freeze=False)
        self.head = nn.Linear(width, 8 * VOCABULARY, bias=False)
        self.head.weight = nn.Parameter(directions)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.embedding(input_ids.flatten())), labels.flatten())


class EitherOrder(nn.Module):
    """Computes two values in an order that differs between ranks, as a loop over a set of strings does."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, VOCABULARY))
        self.functions = ("cos", "sin") if dist.is_initialized() and dist.get_rank() % 2 else ("sin", "cos")

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = self.embedding(input_ids)
        waves = {name: getattr(hidden, name)() for name in self.functions}
        return F.cross_entropy(self.layers(waves["sin"] + 2 * waves["cos"]).flatten(0, 1), labels.flatten())


def tokens_only(tokens: Tensor) -> Batch:
    return {"input_ids": tokens, "labels": tokens}


def no_mask(tokens: Tensor) -> Batch:
    return tokens_only(tokens) | {"use_cache": False}


def full_mask(tokens: Tensor) -> Batch:
    return no_mask(tokens) | {"attention_mask": torch.ones_like(tokens)}


def padded(tokens: Tensor) -> Batch:
    rows, length = tokens.shape
    is_token = torch.arange(length) < length - 2 * torch.arange(rows)[:, None]
    return no_mask(tokens) | {"attention_mask": is_token.long(), "labels": tokens.masked_fill(~is_token, -100)}


def packed(tokens: Tensor) -> Batch:
    """Transformers starts a new document wherever the positions start again."""
    rows, length = tokens.shape
    return no_mask(tokens) | {"position_ids": torch.arange(length) % (length // 2 - torch.arange(rows)[:, None])}


def source_and_target(tokens: Tensor) -> Batch:
    return padded(tokens) | {"labels": tokens[:, 2:].contiguous()}


def moved(batch: Batch, device: torch.device) -> Batch:
    return {name: each.to(device) if isinstance(each, Tensor) else each for name, each in batch.items()}


def loss_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output.loss
