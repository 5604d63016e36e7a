"""The process that `launch` starts. It imports torch and loads the call once, and then forks the ranks."""

import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar.errors import AutoparError, OutOfStepError


def main(folder: Path, world_size: int, deadline_seconds: int) -> int:
    try:
        (function, arguments), dtype = torch.load(folder / "call", map_location="cpu", weights_only=False)
    except Exception as error:
        _report(folder, AutoparError(f"The ranks cannot load the model: {type(error).__name__}: {error}"))
        return 1
    torch.set_default_dtype(dtype)
    running = set()
    for rank in range(world_size):
        if (pid := os.fork()) == 0:
            signal.alarm(deadline_seconds)  # In case the caller is killed before it can end the ranks.
            os._exit(_run_rank(folder, rank, world_size, lambda: function(*arguments)))
        running.add(pid)
    while running:
        pid, status = os.wait()
        running.remove(pid)
        if status:
            for other in running:
                os.kill(other, signal.SIGKILL)
                os.waitpid(other, 0)
            return 1
    return 0


def _run_rank(folder: Path, rank: int, world_size: int, call: Callable[[], Any]) -> int:
    try:
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        result = call()
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        dist.barrier()
    except BaseException as error:
        if isinstance(error, OutOfStepError) and (folder / "error").exists():
            return 1
        refusal = AutoparError(f"Rank {rank} failed: {type(error).__name__}: {error}")
        refusal.add_note(traceback.format_exc())
        _report(folder, error if isinstance(error, AutoparError) else refusal)
        return 1
    return 0


def _report(folder: Path, error: AutoparError) -> None:
    """The file appears whole or not at all, though its writer may be killed."""
    draft = folder / f"error-{os.getpid()}"
    draft.write_bytes(pickle.dumps(error))
    draft.replace(folder / "error")


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), int(sys.argv[2]), math.ceil(float(sys.argv[3]))))
