"""How much of the communication runs behind compute, between two network namespaces with a slow link.

sudo .venv/bin/python benchmarks/overlap.py [--delay-ms 2] [--gigabits 2]

Each stage runs as compiled, and with every transfer waited for as soon as it has started.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

from slow_link import INTERFACE, slow_link

STEPS_PER_TURN = 3
STAGES = (2, 3)


@contextmanager
def without_overlap(waits: list[float]) -> Iterator[None]:
    from autopar.runtime.comm import transport

    def blocking(start: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            began, transfer = time.perf_counter(), start(*args)
            for work in transfer.works:
                work.wait()
            transfer.works = ()
            waits.append(time.perf_counter() - began)
            return transfer

        return run

    originals = {name: getattr(transport, name) for name in ("reduce", "broadcast", "reduce_scatter", "all_gather")}
    vars(transport).update({name: blocking(each) for name, each in originals.items()})
    try:
        yield
    finally:
        vars(transport).update(originals)


def run_rank(rank: int, store: Path, rounds: int) -> None:
    import torch.distributed as dist
    from contenders import with_autopar
    from report import markdown_table
    from workload import Shape, build_batch, build_llama

    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=5), 2, rank)
    batch, trainers = (
        build_batch(Shape(1, 128), rank),
        {zero: with_autopar(build_llama(), zero=zero) for zero in STAGES},
    )
    seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
    for trainer in trainers.values():
        trainer.step(batch)
        trainer.finish()
    for zero, kind in [(zero, kind) for zero in STAGES for kind in ("overlapped", "blocking")] * rounds:
        waits: list[float] = []
        dist.barrier()
        began = time.perf_counter()
        with without_overlap(waits) if kind == "blocking" else nullcontext():
            for _ in range(STEPS_PER_TURN):
                trainers[zero].step(batch)
            trainers[zero].finish()
        dist.barrier()
        seconds[zero, kind].append((time.perf_counter() - began) / STEPS_PER_TURN)
        seconds[zero, "communication"] += [sum(waits) / STEPS_PER_TURN] if waits else []
    rows = []
    for zero in STAGES:
        times = [statistics.median(seconds[zero, kind]) for kind in ("blocking", "communication", "overlapped")]
        rows.append([str(zero), *(f"{each * 1000:.0f}" for each in times), f"{(times[0] - times[2]) / times[1]:.0%}"])
    if rank == 0:
        header = ["Stage", "Blocking, ms", "Of which communication, ms", "Overlapped, ms", "Communication hidden"]
        print(markdown_table(header, rows, text_columns=1))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay-ms", type=float, default=2.0, help="each way (default: 2)")
    parser.add_argument("--gigabits", type=float, default=2.0, help="per second, each way (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help=f"turns of {STEPS_PER_TURN} steps each (default: 3)")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return run_rank(int(arguments.as_rank[0]), Path(arguments.as_rank[1]), arguments.rounds)
    if os.geteuid():
        parser.error("making network namespaces needs root")
    from launch import MALLOC_SETTINGS

    environment = os.environ | MALLOC_SETTINGS["tuned"] | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": INTERFACE}
    with slow_link(arguments.delay_ms / 1000, arguments.gigabits) as names, tempfile.TemporaryDirectory() as folder:
        own = [sys.executable, __file__, "--rounds", str(arguments.rounds), "--as-rank"]
        ranks = [
            subprocess.Popen(["ip", "netns", "exec", name, *own, str(rank), f"{folder}/store"], env=environment)
            for rank, name in enumerate(names)
        ]
        statuses = [each.wait() for each in ranks]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
