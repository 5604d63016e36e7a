"""Check autopar on this machine's GPUs. Run it from the top of a checkout, which need not be installed.

    python -m benchmarks.gpu_check                  # every part
    python -m benchmarks.gpu_check attention race   # some parts
    python -m benchmarks.gpu_check --cpu            # the same steps at toy sizes, to check the check

The exit status is 1 if a check did not pass, and 2 if none could start.
"""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu_check import results
from benchmarks.gpu_check.checks import Check, Outcome
from benchmarks.gpu_check.machine import Machine, this_machine
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.runner import PART_SECONDS, run_part

_DETAIL_LINES = 6


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names contain this")
    parser.add_argument("--list", action="store_true", help="print the checks' names and run none")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--deadline", type=float, default=PART_SECONDS, help="seconds per part (default: %(default)s)")
    return parser


def show(check: Check, outcome: Outcome, seconds: float) -> None:
    figures = ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in outcome.figures.items()
    )
    print(f"  {outcome.status.upper() if outcome.is_failure else outcome.status:10}{seconds:4.0f} s  {check.name}")
    lines = [figures, *outcome.detail.partition("\nIt printed:")[0].splitlines()[-_DETAIL_LINES:]]
    if text := "\n".join(filter(None, lines)):
        print(textwrap.indent(text, " " * 22))
    sys.stdout.flush()


def run(parts: dict[str, list[Check]], machine: Machine, path: Path, limit_seconds: float) -> int:
    print(machine)
    counts: Counter[str] = Counter()
    failures = []
    for part, checks in parts.items():
        print(part, flush=True)
        for check, outcome, seconds in run_part(checks, machine.gpus, limit_seconds):
            results.record(path, machine, part, check.name, outcome, seconds)
            show(check, outcome, seconds)
            counts[outcome.status] += 1
            if outcome.is_failure:
                failures.append(f"{outcome.status.upper()}  {part}: {check.name}")
    print(*failures, sep="\n")
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())}. The results are in {path}.")
    if not machine.gpus:
        print("This was the CPU form: nothing ran on a GPU.")
    return 1 if failures else 0


def main(command_line: Sequence[str] | None = None) -> int:
    parser = argument_parser()
    arguments = parser.parse_args(command_line)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if not arguments.cpu and not torch.cuda.is_available():
        parser.exit(
            2,
            f"torch {torch.__version__} sees no CUDA GPU, so nothing was checked. Use a machine with a GPU and a CUDA "
            "build of torch, or pass --cpu to run the same steps at toy sizes.\n",
        )
    machine = this_machine(not arguments.cpu)
    parts = {}
    for name in arguments.parts or PARTS:
        if checks := [check for check in PARTS[name](machine) if arguments.only in check.name]:
            parts[name] = checks
    if not parts:
        parser.error(f"no check has {arguments.only!r} in its name. --list prints the names.")
    if arguments.list:
        print(*(f"{part}: {check.name}" for part, checks in parts.items() for check in checks), sep="\n")
        return 0
    try:
        results.read(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return run(parts, machine, arguments.results, arguments.deadline)


if __name__ == "__main__":
    sys.exit(main())
