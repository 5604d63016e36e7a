"""Plot step time against peak memory: autopar's budgets, checkpointing every k-th block, and torch.compile's budgets.

python benchmarks/recompute.py
python benchmarks/recompute.py --layers 32 --skip-compile

It trains the race's Llama on 2 x 256 tokens, in one process of one thread. The report goes to standard output and
progress to standard error. The exit status is 1 if the losses disagree or autopar exceeds a budget that it accepted.
All contenders are in memory together: about 0.4 GiB each at 8 layers and 1.2 GiB at 32.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from launch import MALLOC_SETTINGS, run_on_ranks
from recomputing.report import failures, plot, results_table, verdicts
from recomputing.turns import SHAPE, Settings, take_turns


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=count, default=8, help="blocks of the Llama (default: 8)")
    parser.add_argument("--rounds", type=count, default=3, help="timed steps each (default: 3)")
    parser.add_argument("--every", nargs="+", type=count, default=[4, 2], metavar="K", help="beside 1 (default: 4 2)")
    parser.add_argument("--skip-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--skip-autopar", action="store_true", help="run the peers only")
    parser.add_argument(
        "--backend",
        choices=("aot_eager", "inductor"),
        default="aot_eager",
        help="torch.compile's; the default, aot_eager, runs the same kernels as the others",
    )
    parser.add_argument("--malloc", choices=MALLOC_SETTINGS, default="tuned", help="glibc's settings (default: tuned)")
    parser.add_argument("--plot", type=Path, default="recompute.png", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    arguments = parser.parse_args()
    for path in filter(None, (arguments.plot, arguments.json)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(
        layers=arguments.layers,
        rounds=arguments.rounds,
        intervals=sorted({1, *(k for k in arguments.every if k <= arguments.layers)}, reverse=True),
        backend=None if arguments.skip_compile else arguments.backend,
        with_autopar=not arguments.skip_autopar,
    )
    title = f"Llama of {settings.layers} layers, {SHAPE} tokens"
    setup = (
        f"{title}; one thread on {os.cpu_count()} {platform.machine()} cores, {arguments.malloc} malloc; "
        f"torch {version('torch')}, transformers {version('transformers')}; timed steps: {settings.rounds}"
    )
    print(setup, flush=True)

    (points,) = run_on_ranks(partial(take_turns, settings), ranks=1, malloc=arguments.malloc)
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, "points": list(map(asdict, points))}, indent=2) + "\n")
    print("\n" + "\n\n".join([results_table(points), *(verdicts(points) if settings.with_autopar else ())]))
    plot(points, title, arguments.plot)
    if wrong := failures(points):
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
