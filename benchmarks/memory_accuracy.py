"""Compare autopar's predicted peak memory with the measured peak of live tensor bytes in a steady step.

python benchmarks/memory_accuracy.py
python benchmarks/memory_accuracy.py --models t5 resnet

The models are small, with batches large enough that activations dominate. The cases cover each ZeRO stage, tensor and
sequence parallelism, recompute mode and optimizer, though not every combination. The exit status is 1 if a prediction
is below the measured peak or more than 5% above it.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from launch import run_on_ranks
from peak_memory import measure_peak_bytes
from torch import Tensor, nn

import autopar

TOLERANCE = 0.05
VOCABULARY, WIDTH, HEADS, LAYERS = 512, 64, 4, 2
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
}


def gpt2() -> nn.Module:
    sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_positions": 128}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def llama() -> nn.Module:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 176, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=HEADS, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def t5() -> nn.Module:
    sizes = {"d_model": WIDTH, "d_ff": 4 * WIDTH, "d_kv": WIDTH // HEADS, "num_layers": LAYERS, "num_heads": HEADS}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def resnet() -> nn.Module:
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=10)
    return transformers.ResNetForImageClassification(config)


def tokens() -> dict[str, Tensor]:
    return {"input_ids": torch.randint(VOCABULARY, (6, 96)), "labels": torch.randint(VOCABULARY, (6, 96))}


def images() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(6, 3, 96, 96), "labels": torch.randint(10, (6,))}


MODELS = {"gpt2": (gpt2, tokens), "llama": (llama, tokens), "t5": (t5, tokens), "resnet": (resnet, images)}


@dataclass(frozen=True)
class Case:
    model: str
    ranks: int
    recompute: str
    optimizer: str
    zero: int = 0
    tp: int = 1
    sequence_parallel: bool = False

    @property
    def strategy(self) -> autopar.Strategy:
        return autopar.Strategy(**{key: value for key, value in vars(self).items() if key not in ("model", "ranks")})

    def __str__(self) -> str:
        layout = f"tp={self.tp}{' + sequence' * self.sequence_parallel}" if self.tp > 1 else f"zero={self.zero}"
        return f"{self.model:8}{layout if self.ranks > 1 else 'one rank':17}{self.recompute:11}{self.optimizer:12}"


CASES = [
    Case("gpt2", 1, "full", "adamw"),
    Case("gpt2", 2, "none", "sgd", zero=1),
    Case("gpt2", 2, "selective", "adamw-fused", tp=2, sequence_parallel=True),
    Case("llama", 1, "none", "adamw-fused"),
    Case("llama", 2, "selective", "adamw", zero=3),
    Case("llama", 2, "none", "sgd", tp=2),
    Case("llama", 2, "full", "adamw", tp=2, sequence_parallel=True),
    Case("t5", 1, "selective", "sgd"),
    Case("t5", 2, "none", "adamw", zero=2),
    Case("t5", 2, "full", "adamw-fused", tp=2, sequence_parallel=True),
    Case("resnet", 1, "none", "adamw"),
    Case("resnet", 2, "selective", "adamw-fused", zero=0),
    Case("resnet", 2, "full", "sgd", zero=3),
]


def predict_and_measure(case: Case) -> tuple[int, int]:
    construct, make_batch = MODELS[case.model]

    def step(state: Any) -> None:
        model, optimizer, batch = state
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def build() -> Any:
        torch.manual_seed(0)
        batch = make_batch()
        model = autopar.compile(construct().train(), case.strategy, example_inputs=batch)
        step(state := (model, OPTIMIZERS[case.optimizer](model.parameters(), lr=1e-3), batch))
        return state

    (model, _, _), measured_bytes = measure_peak_bytes(build, step)
    ((fitted, _),) = model._engine._compiled[0].variants[0]
    return fitted.profile.peak_bytes, measured_bytes


def run_cases(cases: list[Case]) -> list[tuple[int, int]]:
    return list(map(predict_and_measure, cases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    models = parser.parse_args().models
    cases = [each for each in CASES if each.model in models]
    peaks: dict[Case, tuple[tuple[int, int], ...]] = {}
    for ranks in sorted({each.ranks for each in cases}):
        group = [each for each in cases if each.ranks == ranks]
        by_rank = run_on_ranks(partial(run_cases, group), ranks=ranks, malloc="tuned")
        peaks.update(zip(group, zip(*by_rank, strict=True), strict=True))

    print(f"{'model':8}{'layout':17}{'recompute':11}{'optimizer':12}{'predicted':>13}{'measured':>13}  error by rank")
    wrong = 0
    for case in cases:
        errors = [predicted / measured - 1 for predicted, measured in peaks[case]]
        wrong += not all(0 <= each <= TOLERANCE for each in errors)
        heaviest = "".join(f"{max(column) / 2**20:9.2f} MiB" for column in zip(*peaks[case], strict=True))
        print(f"{case}{heaviest}  {' '.join(f'{each:+.2%}' for each in errors)}")
    if wrong:
        sys.exit(f"{wrong} of {len(cases)} predictions are too low, or over {TOLERANCE:.0%} too high.")


if __name__ == "__main__":
    main()
