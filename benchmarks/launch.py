"""Run a function on local gloo ranks of one thread each, under chosen allocator settings."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
import torch.multiprocessing

Result = TypeVar("Result")

MALLOC_SETTINGS = {
    # glibc keeps freed memory, so that a step does not fault its pages in again.
    "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 * 2**30)},
    "default": {},
}


def run_on_ranks(job: Callable[[], Result], *, ranks: int, malloc: str) -> list[Result]:
    """Return each rank's result of `job`, which must be picklable. If one rank fails, all stop."""
    saved = dict(os.environ)
    # glibc and OpenMP read these when a process starts, so the ranks have to inherit them.
    for name in MALLOC_SETTINGS["tuned"]:
        os.environ.pop(name, None)
    os.environ.update(MALLOC_SETTINGS[malloc], OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    try:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (ranks, job, Path(folder)), nprocs=ranks)
            return [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    finally:
        os.environ.clear()
        os.environ.update(saved)


def run_rank(rank: int, ranks: int, job: Callable[[], object], folder: Path) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps the peers' logs out of the report
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks, timeout=timedelta(minutes=5)
    )
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(job()))
    dist.barrier()
    dist.destroy_process_group()
