"""Refuse a memory budget that cannot be met, with what would."""

from autopar.errors import StrategyError
from autopar.ir.listing import format_bytes
from autopar.ir.program import Program
from autopar.passes.sharding_partition import UNBALANCED
from autopar.strategy import Strategy


def refusal(
    strategy: Strategy, program: Program, budget_bytes: int, needed_bytes: int, accumulating: bool = False
) -> StrategyError:
    """`program` is the leanest that `strategy` allows, and `needed_bytes` its peak on the heaviest rank."""
    given = "the free memory of" if strategy.memory_budget is None else "the budget of"
    sizes = ", ".join(f"{each.symbol}={each.hint}" for each in program.symbols)
    if program.is_traced:
        need = f"{'This call' if not sizes else f'A call with {sizes}'} needs {format_bytes(needed_bytes)} per rank"
        smallest = f"The smallest that works is memory_budget={needed_bytes}."
    else:
        need = f"The model's state alone needs {format_bytes(needed_bytes)} per rank"
        smallest = (
            f"It takes memory_budget={needed_bytes} and room for activations; pass example_inputs for the exact figure."
        )
    dp = strategy.dp or 1
    is_resident = program.partition is not None and not all(each.offload for each in program.partition.segments)
    remedies = {
        "this batch as example_inputs, so that offload leaves room for it": strategy.offload and is_resident,
        "recompute='auto'": strategy.recompute != "auto" and program.trains,
        "zero_grad() before forward, not after": accumulating and strategy.micro_batches == 1,
        "zero=3": strategy.zero != 3 and dp > 1,
        f"shard_size={dp}": (strategy.shard_size or dp) < dp,
        "partition='even'": program.partition is not None and program.partition.imbalance > UNBALANCED,
        "sequence_parallel=True": strategy.tp > 1 and not strategy.sequence_parallel,
        "a smaller batch, or more micro_batches with train_step": program.is_traced,
        "precision='bf16'": strategy.precision is None and program.is_traced,
        "naming the optimizer (it is priced as Adam)": strategy.optimizer is None,
        "offload='cpu' or 'disk'": strategy.offload is None,
        "more ranks, with zero=3 or tp": True,
    }
    helps = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    return StrategyError(f"{need}, more than {given} {format_bytes(budget_bytes)}. {smallest} Also helps: {helps}.")
