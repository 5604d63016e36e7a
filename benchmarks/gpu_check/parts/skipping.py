"""The work that a padded or packed batch does not need: masked keys, rows without a label, padded positions."""

from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, MistralConfig, MistralForCausalLM

from autopar.passes import tiled_attention
from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check, Figures, require
from benchmarks.gpu_check.comparison import matches_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.models import HEADS, Batch, width_on
from benchmarks.gpu_check.training import Trial, compiled


def large_vocabulary(width: int, dropout: float) -> nn.Module:
    return LlamaForCausalLM(models.llama_config(2, width, width, HEADS, HEADS // 2, 64 * width, use_cache=False))


def windowed(width: int, dropout: float) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    return MistralForCausalLM(MistralConfig(**sizes, num_hidden_layers=2, vocab_size=512, sliding_window=4 * width))


def chat(tokens: Tensor) -> Batch:
    """Rows of unequal lengths, whose first halves have no labels."""
    rows, length = tokens.shape
    positions, lengths = torch.arange(length), length // torch.arange(1, rows + 1)[:, None]
    labels = tokens.masked_fill((positions < lengths // 2) | (positions >= lengths), -100)
    return {"input_ids": tokens, "attention_mask": (positions < lengths).long(), "labels": labels}


CASES = {
    "padding": ({}, models.llama, chat, "attention in blocks"),
    "packing": ({}, large_vocabulary, models.packed, "attention in blocks"),
    "a window": ({}, windowed, models.no_mask, "attention in blocks"),
    "rows without a label": ({}, large_vocabulary, chat, "of logits in chunks"),
    "skip_padding": ({"skip_padding": True}, large_vocabulary, chat, "padding: skipped"),
}


def skips_work(case: str, precision: str | None, device: torch.device) -> Figures:
    strategy, model, inputs, decision = CASES[case]
    trial = Trial(strategy | {"precision": precision}, model, inputs, (width_on(device) * 9 + 3, width_on(device) * 9))
    # A model small enough for a float64 reference would not repay the search for blocks.
    with mock.patch.multiple(tiled_attention, _LAUNCHES=0, _PASSES_OVER_MASK=0):
        figures = matches_reference(trial, device)
        explained = compiled(trial, trial.strategy, device).explain()
    require(decision in explained, f"explain() lacks {decision!r}.", figures)
    return figures


def checks(machine: Machine) -> list[Check]:
    kinds = [(case, precision) for case in CASES for precision in (None, "bf16")]
    return [Check(f"{case}, {precision or 'fp32'}", partial(skips_work, case, precision)) for case, precision in kinds]
