"""Race autopar against data- and tensor-parallel systems on a small Llama, on two CPU ranks of one thread.

python benchmarks/race.py
python benchmarks/race.py --only local fsdp2 autopar-2 --workload short --rounds 20

The tables go to standard output and progress to standard error. The exit status is 1 if the losses disagree.
All contenders of a workload are in memory together, about 1 GiB each. Use --only on a smaller machine.
"""

import argparse
import json
import os
import platform
import re
import sys
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from contenders import BASELINE, CONTENDERS
from launch import MALLOC_SETTINGS, run_on_ranks
from report import diverged, results_table, speedup_table
from turns import WARMUP_STEPS, Measurement, merge_ranks, take_turns
from workload import WORKLOADS, Shape, Workload

RANKS = 2
SHARED_BATCH = " At tp=2 both ranks work on one such batch, so a step has half the tokens and another loss."


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(r"([1-9]\d*) *x *(\d+)", text)
    if not match or int(match[2]) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not SEQUENCESxLENGTH with a length of 2 or more, such as 1x128")
    return Shape(int(match[1]), int(match[2]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="any of: %(choices)s")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, help="(default: all)")
    parser.add_argument("--shape", nargs="+", type=parse_shape, help="other batches per rank, such as 1x128")
    parser.add_argument("--rounds", type=int, help="timed steps each (default: 5, or 3 above 128 tokens)")
    parser.add_argument("--malloc", choices=MALLOC_SETTINGS, default="tuned", help="glibc's settings (default: tuned)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    if not arguments.shape:
        return [WORKLOADS[name] for name in arguments.workload or WORKLOADS]
    named = [WORKLOADS[name] for name in arguments.workload or ["short"]]
    return [replace(workload, shape=shape, lengths=(), documents=()) for workload in named for shape in arguments.shape]


def race(names: list[str], workload: Workload, rounds: int, malloc: str) -> dict[str, Measurement]:
    per_rank = run_on_ranks(partial(take_turns, names, workload, rounds), ranks=RANKS, malloc=malloc)
    return {name: merge_ranks([results[name] for results in per_rank]) for name in names}


def describe_setup(names: list[str], malloc: str) -> str:
    packages = dict.fromkeys(["torch", "transformers", *(CONTENDERS[name].package for name in names)])
    return (
        f"{RANKS} gloo ranks of one thread on {os.cpu_count()} {platform.machine()} cores, {malloc} malloc; "
        + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def main() -> None:
    arguments = parse_arguments()
    names = [name for name in CONTENDERS if not arguments.only or name in arguments.only]
    installed = [name for name in names if CONTENDERS[name].installed]
    setup = describe_setup(installed, arguments.malloc)
    print(setup, flush=True)

    races, wrong = {}, []
    for workload in chosen_workloads(arguments):
        shape = workload.shape
        rounds = arguments.rounds or (5 if shape.sequences * shape.length <= 128 else 3)
        starters = [name for name in installed if CONTENDERS[name].takes(workload)]
        results = race(starters, workload, rounds, arguments.malloc) if starters else {}
        wrong += [f"{name} at {workload}" for name in diverged(results)]
        sections = [
            f"### {workload}",
            results_table([name for name in names if CONTENDERS[name].takes(workload)], results),
            f"Timed steps: {rounds}. The loss is that of step {WARMUP_STEPS + rounds}."
            + (" Without communication the ranks train apart, so that loss is its own." * (BASELINE.name in results))
            + SHARED_BATCH * any(CONTENDERS[name].tensor_parallel for name in results),
            speedup_table(results),
        ]
        print("\n" + "\n\n".join(filter(None, sections)), flush=True)

        if arguments.json:
            races[str(workload)] = {
                name: {"median_seconds": result.median_seconds, "loss": result.loss, **asdict(result)}
                for name, result in results.items()
            }
            skipped = [name for name in names if name not in installed]
            arguments.json.write_text(json.dumps({"setup": setup, "skipped": skipped, "races": races}, indent=2) + "\n")

    if wrong:
        sys.exit(f"These did not reach the same loss as the others: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
