"""The CPU time of compiling a narrow, deep Llama and running its first step, here and in other checkouts.

The checkouts take turns, each in a fresh process that has compiled one layer already, so imports do not count.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def first_step_seconds(layers: int) -> float:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import autopar

    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=256, **sizes))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(256, (2, 32)))
    start = time.process_time()
    compiled = autopar.compile(model, example_inputs=batch)
    compiled(**batch).loss.backward()
    torch.optim.AdamW(compiled.parameters()).step()
    return time.process_time() - start


def in_checkout(checkout: Path, layers: int) -> float:
    command = [sys.executable, __file__, "--layers", str(layers), "--once"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The run in {checkout} failed:\n{done.stderr}")
    return float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="checkouts to compare with")
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        first_step_seconds(1)
        print(first_step_seconds(arguments.layers))
        return
    if missing := [each for each in arguments.others if not (each / "autopar" / "__init__.py").is_file()]:
        parser.error(f"{missing[0]} is not a checkout of autopar.")
    checkouts = [Path(__file__).resolve().parents[1], *(each.resolve() for each in arguments.others)]
    rounds = [[in_checkout(each, arguments.layers) for each in checkouts] for _ in range(arguments.rounds)]
    for position, checkout in enumerate(checkouts):
        seconds = statistics.median(each[position] for each in rounds)
        ratio = statistics.median(each[0] / each[position] for each in rounds)
        print(f"{checkout}: {seconds:.1f} s" + (f"; this checkout takes {ratio:.2f} of that" if position else ""))


if __name__ == "__main__":
    main()
