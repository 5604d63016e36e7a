"""Architectures that the passes were not written against: training is right, and the layout is Megatron's."""

from functools import cache, partial
from typing import Any

import pytest
import torch
from torch import nn

from autopar.ir.program import Program
from tests.passes.programs import traced
from tests.passes.test_tensor_parallel import activation_collectives, matrix_share, split
from tests.support import zoo
from tests.support.reference import check_training
from tests.support.zoo import HEADS, HIDDEN, LAYERS, MAX_LENGTH, MLP_WIDTH, TEXT_SIZES, VOCABULARY, Batch, Workload

pytestmark = pytest.mark.wide

MEL_BINS, FRAMES = 6, 22
GROUPED = {**TEXT_SIZES, "num_key_value_heads": 2}
PLAIN = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
TWO_STACKS = {"vocab_size": VOCABULARY, "d_model": HIDDEN, "decoder_start_token_id": 0} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", LAYERS), ("attention_heads", HEADS), ("ffn_dim", MLP_WIDTH))
}


def speech(size: int, length: int) -> Batch:
    spectrogram = torch.randn(size, MEL_BINS, FRAMES, dtype=torch.float64)
    return {"input_features": spectrogram, "labels": torch.randint(1, VOCABULARY, (size, length))}


ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2": ("Qwen2ForCausalLM", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", {**GROUPED, "head_dim": 6}),
    "phi3": ("Phi3ForCausalLM", GROUPED),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT_SIZES),
    "gptj": ("GPTJForCausalLM", {**PLAIN, "rotary_dim": 4, "n_positions": MAX_LENGTH}),
    "opt": ("OPTForCausalLM", {**PLAIN, "ffn_dim": MLP_WIDTH, "max_position_embeddings": MAX_LENGTH}),
    "bloom": ("BloomForCausalLM", PLAIN),
    "falcon": ("FalconForCausalLM", PLAIN),
    "falcon_grouped": ("FalconForCausalLM", {**PLAIN, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", {**PLAIN, "n_positions": MAX_LENGTH}),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "head_dim": 6, "sliding_window": 4}),
    "olmo2": ("Olmo2ForCausalLM", GROUPED),
    "bart": ("BartForConditionalGeneration", {**TWO_STACKS, "max_position_embeddings": MAX_LENGTH}),
    "distilbert": ("DistilBertForMaskedLM", {**PLAIN, "hidden_dim": MLP_WIDTH, "max_position_embeddings": MAX_LENGTH}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**TWO_STACKS, "num_mel_bins": MEL_BINS, "max_source_positions": FRAMES // 2, "max_target_positions": 12},
    ),
}
INPUTS = {"bart": zoo.token_pairs, "whisper": speech}
EAGER_ONLY = {"gptj", "bloom", "gemma2"}
CASES = [
    (name, kernel)
    for name in ARCHITECTURES
    for kernel in ("sdpa", "eager")
    if kernel == "eager" or name not in EAGER_ONLY
]


def construct(name: str, kernel: str) -> nn.Module:
    import transformers

    class_name, sizes = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(
        **sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2, attn_implementation=kernel
    )
    for field, value in config.to_dict().items():
        if "drop" in field and isinstance(value, float):
            setattr(config, field, 0.0)
    return model_class(config)


def workload(name: str, kernel: str) -> Workload:
    inputs = INPUTS.get(name, zoo.padded_tokens)
    return Workload(partial(construct, name, kernel), inputs, tolerance=zoo.CASTS_TO_FLOAT32)


@cache
def program(name: str, kernel: str) -> Program:
    return traced(workload(name, kernel).model(), **workload(name, kernel).batch())


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(("name", "kernel"), CASES)
def test_training_follows_the_reference(ranks, name, kernel, sequence_parallel):
    ranks.run(2, check_training, workload(name, kernel), {"tp": 2, "sequence_parallel": sequence_parallel})


# How many sums of activations the blocks need, forward and backward. Where attention and MLP run side by side, their
# outputs share a sum, and so do their input gradients if they also share a norm. An encoder's output adds one backward.
SUMS = dict.fromkeys(ARCHITECTURES, (2 * LAYERS, 2 * LAYERS))
SUMS |= dict.fromkeys(("gpt_neox", "falcon_grouped"), (LAYERS, 2 * LAYERS))
SUMS |= dict.fromkeys(("gptj", "falcon"), (LAYERS, LAYERS))
SUMS |= {"bart": (5 * LAYERS + 1, 5 * LAYERS + 1), "whisper": (5 * LAYERS, 5 * LAYERS + 1)}


@pytest.mark.parametrize(("name", "kernel"), CASES)
def test_the_layout_is_megatrons(name, kernel):
    original = program(name, kernel)
    plain, sliced = (split(original, 2, sequence_parallel=flag) for flag in (False, True))
    forward, backward = (
        count + 1 for count in SUMS[name]
    )  # The embedding adds one forward, and the head one backward.
    assert matrix_share(original, plain) <= 1.1 / 2
    assert activation_collectives(plain, "forward") == {"all_reduce": forward}
    assert activation_collectives(plain, "backward") == {"all_reduce": backward}
    pairs = activation_collectives(sliced, "forward")
    assert pairs.keys() == {"reduce_scatter", "all_gather"}
    assert pairs["reduce_scatter"] == forward
    assert pairs["all_gather"] <= max(forward, backward)
