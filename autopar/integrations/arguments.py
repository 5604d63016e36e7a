"""Reconcile `TrainingArguments` with a strategy: what they add to it, and what they cannot ask for beside it."""

import os
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from autopar.errors import StrategyError
from autopar.planner.degrees import with_degrees
from autopar.strategy import Strategy

_CONFLICTS = {
    "deepspeed": "Pass strategy=autopar.Strategy.from_deepspeed(path) instead.",
    "fsdp": "Pass strategy=autopar.Strategy(zero=3) instead.",
    "parallelism_config": "Set the strategy's dp, tp and shard_size instead.",
    "torch_compile": "autopar traces the model itself.",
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


def check_arguments(args: Any, strategy: Strategy) -> None:
    for name, advice in _CONFLICTS.items():
        _refuse(getattr(args, name, None), f"TrainingArguments' {name} conflicts with autopar. Leave it out. {advice}")
    for name in ("deepspeed", "fsdp", "megatron_lm", "parallelism_config"):
        _refuse(
            os.environ.get(variable := f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true", "yes"),
            f"{variable} is set, which conflicts with autopar. Launch with torchrun, and shard through the strategy.",
        )
    launched = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    _refuse(
        launched != args.world_size,
        f"The job has {launched} ranks, but TrainingArguments sees {args.world_size}. Launch with torchrun, and on "
        "CPUs pass use_cpu=True.",
    )
    _refuse(args.n_gpu > 1, f"This process sees {args.n_gpu} GPUs. Launch one per GPU with torchrun.")
    _refuse(strategy.pp > 1, f"The Trainer cannot run pp={strategy.pp}. Use pp=1, or your own loop with train_step.")
    with_degrees(strategy, launched)
    _refuse(
        strategy.micro_batches not in (1, args.gradient_accumulation_steps),
        f"The strategy has micro_batches={strategy.micro_batches}, but the Trainer accumulates by its own "
        f"gradient_accumulation_steps={args.gradient_accumulation_steps}. Make them equal, or use micro_batches=1.",
    )
    _refuse(
        "lomo" in (optimizer := _optimizer_name(args)) or optimizer.endswith("layerwise"),
        f"optim={optimizer!r} steps inside backward, which is a graph here. Use another, such as 'adamw_torch'.",
    )
    _refuse(
        "underflow_overflow" in args.debug,
        "debug='underflow_overflow' reads activations, which stay inside the graphs. Use it with the plain Trainer.",
    )
    _refuse(
        (getattr(args, "activation_checkpointing_kwargs", None) or {}).get("offload"),
        "Checkpointed activations cannot be offloaded from a graph. Leave offload out, and set memory_budget.",
    )
    _refuse(
        launched > 1 and getattr(args, "enable_jit_checkpoint", False),
        "enable_jit_checkpoint lets each rank save at its own step, but all must save together. Use save_steps.",
    )
    _refuse(
        strategy.tp > 1 and args.accelerator_config.dispatch_batches,
        "dispatch_batches gives each rank its own batch, but tensor-parallel ranks share one. Leave it out.",
    )
    _refuse(
        strategy.tp > 1 and getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
        "'batch_rebalance' gives each rank its own batch, but tensor-parallel ranks share one. Use 'group_by_length'.",
    )


def with_precision(strategy: Strategy, args: Any, is_compiled: bool) -> Strategy:
    asked = None if args.mixed_precision == "no" else args.mixed_precision
    _refuse(
        asked and strategy.precision != asked and (strategy.precision or is_compiled),
        f"TrainingArguments asks for {asked}, but the strategy has precision={strategy.precision!r}. Make them equal.",
    )
    return replace(strategy, precision=strategy.precision or asked)


def with_optimizer(strategy: Strategy, args: Any) -> Strategy:
    """Named, it is priced rightly."""
    return replace(strategy, optimizer=strategy.optimizer or _OPTIMIZERS.get(_optimizer_name(args)))


def _optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def _refuse(applies: object, message: str) -> None:
    if applies:
        raise StrategyError(message)
