"""Predict five runs with experts, context parallelism and LoRA that no constant was fitted to.

python -m benchmarks.published.recent

They are from NVIDIA NeMo Automodel's docs/performance-summary.mdx: H100s, bf16, FSDP2, Transformer Engine and even
routing. The stock transformers model is priced as near to that software as it goes: under the published degrees, with
weights, gradients and optimizer state in bf16, and with pointwise ops fused.
"""

import gc
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from autopar.cli.models import load_model, with_adapters
from autopar.cost_models.hardware import Cluster
from autopar.planner.estimator import Estimate, Estimator
from autopar.planner.search import search
from autopar.planner.workload import Workload

from .emulation import with_fused_pointwise

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_LORA_RANK = 16
"""Assumed. It changes little."""


class Run(NamedTuple):
    title: str
    model: str | dict[str, Any]
    gpus: int
    global_batch: int
    length: int
    degrees: dict[str, int]
    tokens_per_second_per_gpu: int
    has_adapters: bool = False


RUNS = (
    Run("DeepSeek V3 671B", {"model_type": "deepseek_v3"}, 256, 512, 4096, {"pp": 4, "ep": 64}, 1002),
    Run("Qwen3 30B-A3B", QWEN3_30B, 8, 512, 4096, {"ep": 8}, 12040),
    Run("Llama 3 70B", "llama-70b", 64, 128, 8192, {"cp": 2}, 867),
    Run("Llama 3 8B, LoRA", "llama-8b", 1, 32, 4096, {}, 12473, has_adapters=True),
    Run("Llama 3 70B, LoRA", "llama-70b", 8, 32, 4096, {"tp": 2}, 1092, has_adapters=True),
)


def best_plan(run: Run) -> Estimate:
    """Under the run's degrees, with all else searched."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(run.model))
        model, inputs = load_model(
            run.model if isinstance(run.model, str) else folder, 1, run.length, with_weights=False
        )
    model = (with_adapters(model, _LORA_RANK, None) if run.has_adapters else model).bfloat16()
    fixed = dict.fromkeys(("tp", "pp", "cp", "ep"), 1) | run.degrees
    estimator = Estimator(Workload(model, inputs, on_gpu=True), Cluster.load(f"{run.gpus}xh100"))
    return search(estimator, run.global_batch, fixed | {"optimizer": "adamw-fused", "offload": None}).ranked[0]


def main() -> None:
    gc.set_threshold(10**6)
    print("| Run | GPUs | Degrees | Published | Predicted | Error | Unfused | Plan |")
    print("| --- | --: | --- | --: | --: | --: | --: | --- |")
    for run in RUNS:
        plan, theirs = best_plan(run), run.tokens_per_second_per_gpu
        unfused, degrees = plan.tokens_per_second_per_device, ", ".join(f"{k} {v}" for k, v in run.degrees.items())
        ours = unfused * plan.step_seconds / with_fused_pointwise(plan.prediction).step_seconds
        rates = (f"{theirs:,}", f"{ours:,.0f}", f"{ours / theirs - 1:+.0%}", f"{unfused:,.0f}")
        chosen = f"stage {plan.strategy.zero}, recompute {plan.strategy.recompute}, {plan.peak_bytes / 2**30:.0f} GiB"
        cells = (run.title, str(run.gpus), degrees, *rates, chosen + ("" if plan.fits else ", which does not fit"))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
