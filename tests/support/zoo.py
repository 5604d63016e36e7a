"""Tiny models of many architectures, with seeded batches.

All sizes differ from each other, so that a mixed-up dimension cannot pass, and widths and heads divide by four.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 101
FEATURES = 12
HIDDEN = 32
MLP_WIDTH = 80
HEADS = 4
LAYERS = 2
MAX_LENGTH = 40
CLASSES = 5
IMAGE_SIDE = 18

EXACT = 1e-9
CASTS_TO_FLOAT32 = 1e-5
FLOAT32 = 1e-4

Batch = dict[str, Any]


def features(size: int, length: int) -> Batch:
    return {"x": torch.randn(size, length, FEATURES, dtype=torch.float64)}


def padding_mask(size: int, length: int) -> Tensor:
    """Ones on the real tokens. The last row is always padded, if it is long enough."""
    lengths = torch.randint(min(2, length), length + 1, (size,))
    lengths[-1] = max(min(2, length), length - 2)
    return (torch.arange(length) < lengths[:, None]).long()


def tokens(size: int, length: int) -> Batch:
    input_ids = torch.randint(1, VOCABULARY, (size, length))
    return {"input_ids": input_ids, "labels": input_ids.clone()}


def padded_tokens(size: int, length: int) -> Batch:
    batch, mask = tokens(size, length), padding_mask(size, length)
    return {**batch, "attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def token_pairs(size: int, length: int) -> Batch:
    return {**padded_tokens(size, length), "labels": torch.randint(1, VOCABULARY, (size, length + 2))}


def next_tokens(size: int, length: int) -> Batch:
    text = torch.randint(VOCABULARY, (size, length + 1))
    return {"tokens": text[:, :-1].contiguous(), "targets": text[:, 1:].contiguous()}


def images(size: int, length: int) -> Batch:
    pixels = torch.randn(size, 3, IMAGE_SIDE, IMAGE_SIDE, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (size,))}


def padded_embeddings(size: int, length: int) -> Batch:
    source = torch.randn(size, length, HIDDEN, dtype=torch.float64)
    return {"src": source, "src_key_padding_mask": padding_mask(size, length) == 0}


def loss_of(output: Any) -> Tensor:
    """The model's own loss if it has one, and otherwise a loss computed outside it."""
    if isinstance(output, Tensor):
        return (output - 0.5).square().mean()
    return output[-1] if isinstance(output, tuple) else output.loss


@dataclass(frozen=True)
class Workload:
    """A model with its batches. Neither `model` nor `batch` disturbs the global random state."""

    construct: Callable[..., nn.Module]
    inputs: Callable[[int, int], Batch] = features
    loss: Callable[[Any], Tensor] = loss_of
    tolerance: float = EXACT
    dtype: torch.dtype | None = torch.float64  # None keeps the dtypes that `construct` chose.

    def model(self, seed: int = 0, **options: Any) -> nn.Module:
        """The options go to `construct`; every model of the zoo takes `dropout`, which is 0 by default."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = self.construct(**options).train()
            if self.dtype is not None:
                model.to(self.dtype)
            with torch.no_grad():
                for parameter in model.parameters():
                    # Biases of zero, norm weights of one and LoRA's zero B would hide a term added twice or never.
                    if parameter.numel() and parameter.min() == parameter.max():
                        parameter.add_(0.1 * torch.randn_like(parameter))
        return model

    def batch(self, seed: int = 0, size: int = 3, length: int = 7) -> Batch:
        """Keyword arguments for the model."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.inputs(size, length)


class Mlp(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, 20)
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(20, 16)
        self.head = nn.Linear(16, 4)

    def hidden(self, x: Tensor) -> Tensor:
        return self.second(self.dropout(self.first(x).tanh())).tanh()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x))


class GptBlock(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.projection = nn.Linear(HIDDEN, HIDDEN)
        self.mlp_norm = nn.LayerNorm(HIDDEN)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, MLP_WIDTH), nn.GELU(), nn.Linear(MLP_WIDTH, HIDDEN))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        size, length, _ = x.shape
        q, k, v = (
            part.view(size, length, HEADS, HIDDEN // HEADS).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).split(HIDDEN, dim=2)
        )
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.projection(attended.transpose(1, 2).contiguous().view(size, length, HIDDEN)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class NanoGpt(nn.Module):
    """Fused QKV, a head tied to the embedding, and a tuple of logits and loss."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.positions = nn.Embedding(MAX_LENGTH, HIDDEN)
        self.blocks = nn.ModuleList(GptBlock(dropout) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return logits, None if targets is None else F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))


def transformer_encoder(dropout: float = 0.0) -> nn.Module:
    layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, MLP_WIDTH, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)


# transformers is imported where it is used: collecting the tests should not pay for it.

SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
TEXT_SIZES = {**SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": MAX_LENGTH}
GROUPED_QUERY_SIZES = {**TEXT_SIZES, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 6}


def gpt2(dropout: float = 0.0) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": HIDDEN, "n_inner": MLP_WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_positions": MAX_LENGTH}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes, **dropouts))


def llama(dropout: float = 0.0) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**GROUPED_QUERY_SIZES, attention_dropout=dropout))


def lora_llama(dropout: float = 0.0) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "down_proj"]
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, lora_dropout=dropout)
    return get_peft_model(llama(dropout), config)


def mixtral(dropout: float = 0.0) -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    return MixtralForCausalLM(MixtralConfig(**GROUPED_QUERY_SIZES, num_local_experts=4, attention_dropout=dropout))


def t5(dropout: float = 0.0) -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": HIDDEN, "d_ff": MLP_WIDTH, "d_kv": 6, "num_layers": LAYERS, "num_heads": HEADS}
    buckets = {"relative_attention_num_buckets": 16}
    config = T5Config(vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=0, **sizes, **buckets)
    return T5ForConditionalGeneration(config)


def bert(dropout: float = 0.0) -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(**TEXT_SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout))


def vit(dropout: float = 0.0) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = ViTConfig(**SIZES, **dropouts, image_size=IMAGE_SIDE, patch_size=6, num_labels=CLASSES)
    return ViTForImageClassification(config)


def resnet(dropout: float = 0.0) -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=8, hidden_sizes=[12, 16], depths=[1, 1], layer_type="basic", num_labels=CLASSES
    )
    model = ResNetForImageClassification(config)
    if dropout:  # The architecture has none of its own.
        model.classifier[0] = nn.Sequential(nn.Flatten(), nn.Dropout(dropout))
    return model


ZOO = {
    "gpt2": Workload(gpt2, tokens, tolerance=CASTS_TO_FLOAT32),
    "llama": Workload(llama, padded_tokens, tolerance=CASTS_TO_FLOAT32),
    "t5": Workload(t5, token_pairs, tolerance=CASTS_TO_FLOAT32),
    "bert": Workload(bert, padded_tokens),
    "vit": Workload(vit, images),
    "resnet": Workload(resnet, images),
    # The experts' grouped matrix product has no float64 kernel.
    "mixtral": Workload(mixtral, tokens, tolerance=FLOAT32, dtype=torch.float32),
    "lora_llama": Workload(lora_llama, tokens, tolerance=CASTS_TO_FLOAT32),
    "transformer_encoder": Workload(transformer_encoder, padded_embeddings),
    "nanogpt": Workload(NanoGpt, next_tokens),
    "mlp": Workload(Mlp),
}
