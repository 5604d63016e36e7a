"""Check autopar on this machine's GPUs. The exit status is 1 if training differs from eager.

python benchmarks/gpu_check.py
python benchmarks/gpu_check.py --cpu    # the same steps at toy sizes over gloo, to check the check

First a small Llama trains under each strategy, over NCCL on up to two GPUs, beside eager. Then one GPU plays rank 0 of
a Llama 8B on 64 under torch's fake process group, where collectives return at once.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peak_memory import measure_peak_bytes
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import autopar
from autopar.ir.listing import format_bytes, format_seconds

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 512}
LARGE = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "vocab_size": 128256}
TOLERANCE = 1e-4
LARGE_WORLD = 64


def strategies(ranks: int, on_gpu: bool) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{"zero": zero} for zero in range(4 if ranks > 1 else 1)]
    found += [{"zero": 3, "offload": "cpu"}, {"zero": 3, "partition": "even", "recompute": "full"}]
    found += [{"zero": 2, "compiler": "inductor"}] if on_gpu else []
    if ranks > 1:
        found += [{"tp": 2, "sequence_parallel": each} for each in (False, True)]
        found += [{"pp": 2, "schedule": each} for each in ("1f1b", "interleaved")]
    return [{**each, "micro_batches": 2} for each in found]


def difference_from_eager(strategy: dict[str, Any], device: torch.device) -> float:
    def batch(step: int, replica: int) -> dict[str, torch.Tensor]:
        tokens = torch.randint(512, (4, 33 + step), generator=torch.Generator().manual_seed(100 * step + replica))
        return {"input_ids": tokens.to(device), "labels": tokens.to(device)}

    torch.manual_seed(0)
    eager = LlamaForCausalLM(LlamaConfig(**SMALL)).to(device)
    model = autopar.compile(copy.deepcopy(eager), strategy, example_inputs=batch(0, 0))
    optimizers = [torch.optim.SGD(each.parameters(), 0.5, momentum=0.9) for each in (eager, model)]
    gaps = []
    for step in range(3):
        losses = [eager(**batch(step, replica)).loss for replica in range(model.dp_size)]
        (sum(losses) / len(losses)).backward()
        gaps.append(model.train_step(batch(step, model.dp_rank)).item() - losses[model.dp_rank].item())
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 1e9).item() for each in (eager, model)]
        gaps.append(norms[1] / norms[0] - 1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    trained = autopar.full_state_dict(model)
    gaps += [(trained[name] - each.cpu()).abs().max().item() for name, each in eager.state_dict().items()]
    return torch.tensor(gaps).abs().max().item()


def compare(rank: int, ranks: int, on_gpu: bool, store: str) -> None:
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", store, world_size=ranks, rank=rank)
    is_right = True
    for strategy in strategies(ranks, on_gpu):
        gap = difference_from_eager(strategy, device)
        is_right &= gap <= TOLERANCE
        if rank == 0 or not gap <= TOLERANCE:
            print(f"{'ok' if gap <= TOLERANCE else 'DIFFERS':8}{gap:.1e}  rank {rank}  {strategy}", flush=True)
    dist.destroy_process_group()
    sys.exit(not is_right)


def rehearse(cluster: str, on_gpu: bool) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=LARGE_WORLD)
    config, length = (LlamaConfig(**LARGE), 2048) if on_gpu else (LlamaConfig(**SMALL), 64)
    tokens = torch.randint(config.vocab_size, (1, length), device="cuda" if on_gpu else "cpu")
    batch = {"input_ids": tokens, "labels": tokens}
    with torch.device("meta"):
        shell = LlamaForCausalLM(config)
    fields = {"zero": 3, "optimizer": "adamw", "recompute": "selective", "precision": "bf16" if on_gpu else None}
    plan = autopar.estimate(shell, fields, {name: each.cpu() for name, each in batch.items()}, cluster=cluster)

    def step(model: Any, optimizer: torch.optim.Optimizer) -> float:
        began = time.perf_counter()
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def build() -> tuple[Any, torch.optim.Optimizer]:
        model = autopar.compile(shell, plan, example_inputs=batch, cluster=cluster)
        step(model, optimizer := torch.optim.AdamW(model.parameters()))
        return model, optimizer

    if on_gpu:
        state = build()
        torch.cuda.reset_peak_memory_stats()
        step(*state)
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        state, peak_bytes = measure_peak_bytes(build, lambda state: step(*state))
    seconds = statistics.median(step(*state) for _ in range(5))
    print(f"rank 0 of {cluster}, {plan.strategy}")
    print(f"peak     predicted {format_bytes(plan.peak_bytes)}, measured {format_bytes(peak_bytes)}")
    print(f"compute  predicted {format_seconds(plan._estimate.compute_seconds)}, measured {format_seconds(seconds)}")
    dist.destroy_process_group()


def preset_of_this_gpu() -> str | None:
    found = torch.cuda.get_device_properties(0)
    name = next((each for each in ("v100", "a100", "h100", "h200", "b200") if each in found.name.lower()), None)
    return "a100-40gb" if name == "a100" and found.total_memory < 50e9 else name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run without a GPU")
    parser.add_argument("--cluster", help=f"a preset or file with {LARGE_WORLD} of this GPU (default: by its name)")
    arguments = parser.parse_args()
    on_gpu = not arguments.cpu
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU. Install a CUDA build of torch, or pass --cpu")
    preset = preset_of_this_gpu() if on_gpu else "cpu"
    if not (preset or arguments.cluster):
        parser.error("this GPU has no preset. Pass --cluster with a file from `autopar calibrate`")
    ranks = min(2, torch.cuda.device_count()) if on_gpu else 2
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(compare, (ranks, on_gpu, Path(folder, "store").as_uri()), nprocs=ranks)
    rehearse(arguments.cluster or f"{LARGE_WORLD}x{preset}", on_gpu)


if __name__ == "__main__":
    main()
