"""Reconcile `TrainingArguments` with a strategy: what they add to it, and what they cannot ask for beside it."""

from dataclasses import replace
from typing import Any

from autopar.integrations.replicas import Replicas
from autopar.integrations.settings import (
    check_environment,
    launched_ranks,
    refuse,
    with_accumulation,
    with_compiler,
    with_precision,
)
from autopar.strategy import Strategy

_CONFLICTS = {
    "fsdp": "Pass strategy=autopar.Strategy(zero=3) instead.",
    "parallelism_config": "Set the strategy's dp, tp and shard_size instead.",
    "use_liger_kernel": "Its kernels cannot be traced.",
    "auto_find_batch_size": "Ranks cannot retry alone; set the strategy's memory_budget instead.",
    "bf16_full_eval": "A compiled model keeps its dtype; use bf16=True instead.",
    "fp16_full_eval": "A compiled model keeps its dtype; use fp16=True instead.",
    "ddp_bucket_cap_mb": "Set the strategy's bucket_mb instead.",
    "ddp_broadcast_buffers": "Each data-parallel rank keeps its own buffers.",
    "save_on_each_node": "All ranks write one checkpoint, so output_dir must be a shared folder.",
}
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw-fused"} | {
    name: name for name in ("sgd", "adafactor", "adagrad", "rmsprop")
}


def reconciled(strategy: Strategy, args: Any, is_compiled: bool) -> Strategy:
    strategy = with_precision(strategy, args.mixed_precision, "TrainingArguments", is_compiled)
    if args.torch_compile:
        backend = args.torch_compile_backend or "inductor"
        strategy = with_compiler(strategy, backend, args.torch_compile_mode, is_compiled)
    _check(args, strategy)
    return with_accumulation(strategy, args.gradient_accumulation_steps, "gradient_accumulation_steps")


def _check(args: Any, strategy: Strategy) -> None:
    for name, advice in _CONFLICTS.items():
        refuse(getattr(args, name, None), f"TrainingArguments' {name} conflicts with autopar. Leave it out. {advice}")
    check_environment()
    launched = launched_ranks()
    refuse(
        launched != args.world_size,
        f"The job has {launched} ranks, but TrainingArguments sees {args.world_size}. Launch with torchrun, and on "
        "CPUs pass use_cpu=True.",
    )
    refuse(args.n_gpu > 1, f"This process sees {args.n_gpu} GPUs. Launch one per GPU with torchrun.")
    refuse(
        "lomo" in (optimizer := _optimizer_name(args)) or optimizer.endswith("layerwise"),
        f"optim={optimizer!r} steps inside backward, which is a graph here. Use another, such as 'adamw_torch'.",
    )
    refuse(
        "underflow_overflow" in args.debug,
        "debug='underflow_overflow' reads activations, which stay inside the graphs. Use it with the plain Trainer.",
    )
    refuse(
        (getattr(args, "activation_checkpointing_kwargs", None) or {}).get("offload"),
        "Checkpointed activations cannot be offloaded from a graph. Leave offload out, and set memory_budget.",
    )
    refuse(
        launched > 1 and getattr(args, "enable_jit_checkpoint", False),
        "enable_jit_checkpoint lets each rank save at its own step, but all must save together. Use save_steps.",
    )
    refuse(
        Replicas(strategy, 0, launched).ranks_each > 1
        and getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
        "'batch_rebalance' gives each rank its own batch, but the ranks of a replica share one. Use 'group_by_length'.",
    )
    refuse(
        getattr(args, "activation_offloading", False),
        "TRL's activation_offloading cannot reach into a graph. Leave it out, and set memory_budget.",
    )


def with_optimizer(strategy: Strategy, args: Any) -> Strategy:
    """Named, it is priced rightly."""
    return replace(strategy, optimizer=strategy.optimizer or _OPTIMIZERS.get(_optimizer_name(args)))


def _optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))
