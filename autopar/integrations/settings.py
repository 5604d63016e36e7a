"""Settings that every library has in some form, as fields of a strategy."""

import os
from dataclasses import replace

import torch.distributed as dist

from autopar.errors import StrategyError
from autopar.strategy import Strategy


def refuse(applies: object, message: str) -> None:
    if applies:
        raise StrategyError(message)


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def check_environment() -> None:
    """`accelerate launch` passes its config on in these variables."""
    for name in ("deepspeed", "fsdp", "megatron_lm", "parallelism_config"):
        refuse(
            os.environ.get(variable := f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true", "yes"),
            f"{variable} is set, which conflicts with autopar. Launch with torchrun, and shard through the strategy.",
        )


def with_precision(strategy: Strategy, asked: str | None, asker: str, is_compiled: bool = False) -> Strategy:
    asked = None if asked == "no" else asked
    refuse(asked not in (None, "bf16", "fp16"), f"{asker} asks for {asked}, which autopar lacks. Use bf16 or fp16.")
    refuse(
        asked and strategy.precision != asked and (strategy.precision or is_compiled),
        f"{asker} asks for {asked}, but the strategy has precision={strategy.precision!r}. Make them equal.",
    )
    return replace(strategy, precision=strategy.precision or asked)


def with_compiler(strategy: Strategy, backend: str | None, mode: str | None, is_compiled: bool = False) -> Strategy:
    """For a request for `torch.compile`."""
    if backend in (None, "no"):
        return strategy
    refuse(
        backend != "inductor" or mode not in (None, "default"),
        f"autopar hands its graphs to Inductor in its default mode, and not to {backend!r} in mode {mode!r}. Leave the "
        "backend and the mode out.",
    )
    refuse(
        is_compiled and strategy.compiler != "inductor",
        "This model is compiled already, without Inductor. Give its strategy compiler='inductor'.",
    )
    return replace(strategy, compiler="inductor")


def with_accumulation(strategy: Strategy, steps: int, setting: str) -> Strategy:
    """The library accumulates by itself. In a pipeline, its batches are the micro-batches."""
    refuse(
        strategy.micro_batches not in (1, steps),
        f"The strategy has micro_batches={strategy.micro_batches}, but the Trainer accumulates by its own "
        f"{setting}={steps}. Make them equal, or use micro_batches=1.",
    )
    return replace(strategy, micro_batches=steps if strategy.pp > 1 else 1)
