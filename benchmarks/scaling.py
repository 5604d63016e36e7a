"""What grows with depth, and what must not grow with time.

python benchmarks/scaling.py depth    # time to the first step at 8, 32 and 80 layers
python benchmarks/scaling.py steps    # memory and traces over a thousand steps of changing lengths
python benchmarks/scaling.py alone    # one rank against eager
"""

import argparse
import gc
import random
import statistics
import time
from functools import partial

import psutil
import torch
import torch.distributed as dist
from contenders import with_autopar, without_communication
from launch import run_on_ranks
from peak_memory import counting_on_all_threads, live_bytes
from report import markdown_table
from transformers import LlamaConfig, LlamaForCausalLM
from workload import Shape, build_batch, build_llama

import autopar

DEPTHS = (8, 32, 80)


def first_step(layers: int) -> list[str]:
    """Forward and backward are prepared when they first run, so a later pass over the same batch is taken off."""
    model, batch = build_llama(layers), build_batch(Shape(1, 128), dist.get_rank())
    dist.barrier()
    began = time.perf_counter()
    model = autopar.compile(model, autopar.Strategy(zero=2))
    model(**batch).loss.backward()
    first = time.perf_counter() - began
    model(**batch).loss.backward()
    compiling = 2 * first - (time.perf_counter() - began)
    return [str(layers), f"{first:.1f}", f"{compiling:.1f}", f"{compiling / layers:.2f}"]


def many_steps(count: int) -> list[list[str]]:
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "vocab_size": 256}
    rows, lengths = [], random.Random(dist.get_rank())
    with counting_on_all_threads():
        trainer = with_autopar(LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)), zero=2)
        for step in range(1, count + 1):
            trainer.step(torch.randint(256, (lengths.randint(2, 4), lengths.randint(8, 100))))
            if step % (count // 5) == 0:
                trainer.finish()
                gc.collect()
                figures = (live_bytes() / 2**20, psutil.Process().memory_info().rss / 2**20)
                rows.append(
                    [str(step), *(f"{each:.2f}" for each in figures), str(len(trainer.model._engine._compiled))]
                )
    return rows


def alone(rounds: int) -> list[list[str]]:
    rows = []
    for shape in (Shape(1, 128), Shape(2, 256)):
        trainers, batch = (without_communication(build_llama()), with_autopar(build_llama())), build_batch(shape, 0)
        seconds: tuple[list[float], ...] = ([], [])
        for number in range(rounds + 2):
            for side in (number % 2, 1 - number % 2):
                began = time.perf_counter()
                trainers[side].step(batch)
                seconds[side].append(time.perf_counter() - began)
        eager, ours = (statistics.median(each[2:]) for each in seconds)
        rows.append([str(shape), f"{eager * 1000:.0f}", f"{ours * 1000:.0f}", f"{eager / ours:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("depth", "steps", "alone"))
    what = parser.parse_args().what
    if what == "depth":
        header = ["Layers", "Until the first backward has run, s", "Of which compiling, s", "Per layer, s"]
        rows = [run_on_ranks(partial(first_step, each), ranks=2, malloc="tuned")[0] for each in DEPTHS]
    elif what == "steps":
        header = ["Step", "Live tensors, MiB", "Resident, MiB", "Traces"]
        rows = run_on_ranks(partial(many_steps, 1000), ranks=2, malloc="default")[0]
    else:
        header = ["Tokens", "Eager, ms", "autopar, ms", "Times as fast"]
        rows = run_on_ranks(partial(alone, 11), ranks=1, malloc="tuned")[0]
    print(markdown_table(header, rows, text_columns=1))


if __name__ == "__main__":
    main()
