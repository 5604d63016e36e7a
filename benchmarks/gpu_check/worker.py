"""One rank: runs the checks that it is sent.

It answers each twice, when it has loaded it and when it has run it, with an outcome and whether it can take another.
"""

import faulthandler
import gc
import os
import signal
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_check.checks import FOLDER_VARIABLE, Mismatch, Outcome, Run, Unsupported


def join(gpus: int) -> torch.device:
    device = torch.device("cpu")
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if gpus:
        device = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(device)
    if ranks > 1:
        store = Path(os.environ[FOLDER_VARIABLE], "store").as_uri()
        # On a GPU no backend is named, as in `init_device_mesh`, so that autopar has to find out which one it is.
        dist.init_process_group(None if gpus else "gloo", store, timedelta(minutes=2), ranks, rank)
    return device


def attempt(run: Run, device: torch.device) -> tuple[Outcome, bool]:
    try:
        return Outcome("passed", run(device)), True
    except Unsupported as reason:
        return Outcome("skipped", detail=str(reason)), True
    except Mismatch as mismatch:
        return Outcome("failed", mismatch.figures, str(mismatch)), True
    except Exception:
        # The other ranks may be left inside a collective.
        return Outcome("failed", detail=traceback.format_exc()), not dist.is_initialized()


def settle(device: torch.device) -> str | None:
    """Free what a check left, and return the error if a kernel has faulted. That breaks every later CUDA call."""
    gc.collect()
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:
            return str(error)
    return None


def serve(connection: Connection, gpus: int) -> None:
    # The stacks then show where a rank crashed, or where it hung until it was stopped.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    device = join(gpus)
    while True:
        run = connection.recv()
        connection.send((Outcome("passed"), True))
        outcome, is_reusable = attempt(run, device)
        if is_reusable and (fault := settle(device)):
            outcome, is_reusable = Outcome("failed", outcome.figures, f"{outcome.detail}\n{fault}".strip()), False
        connection.send((outcome, is_reusable))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
