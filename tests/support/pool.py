"""A pool of live rank processes. Importing torch costs seconds, so tests share the processes but not the group."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

MAX_RANKS = 8
# Once a rank has failed, its peers are probably waiting for it in a collective.
GRACE_SECONDS = 2.0
TEARDOWN_SECONDS = 5.0
PRELOADS = [
    "torch",
    "torch._dynamo",
    "torch.distributed.tensor",
    "pytest",
    "peft",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "mixtral", "t5", "vit")),
    "autopar",
    "autopar.checkpoint.loading",
]


class RankFailure(AssertionError):
    """A rank raised, died or missed the deadline."""


@dataclass(frozen=True)
class Rank:
    process: BaseProcess
    pipe: Connection
    stack_file: Path

    def stack(self) -> str:
        """Where the process is now, even if it is blocked in native code."""
        if self.process.is_alive() and self.stack_file.exists():
            os.kill(self.process.pid, signal.SIGUSR1)
            time.sleep(0.2)
            return self.stack_file.read_text()
        return ""


class RankPool:
    """Starts ranks as they are needed, and starts afresh after any failure."""

    def __init__(self) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADS)
        self._folder = tempfile.TemporaryDirectory(prefix="autopar-ranks-")
        self._ranks: list[Rank] = []

    def run(self, world_size: int, function: Callable, /, *args: Any, deadline: float = 120, **kwargs: Any) -> list:
        """Call a module-level function on each rank of a fresh gloo group, and return the results in rank order."""
        __tracebackhide__ = True
        if not 1 <= world_size <= MAX_RANKS:
            raise ValueError(f"The pool has 1 to {MAX_RANKS} ranks, not {world_size}.")
        call = pickle.dumps((function, args, kwargs))
        while len(self._ranks) < world_size:
            self._ranks.append(self._start(len(self._ranks)))
        ranks = self._ranks[:world_size]
        with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
            try:
                for rank in ranks:
                    rank.pipe.send((world_size, f"{folder}/store", call))
                results, failures = _collect(ranks, deadline)
                if failures:
                    raise RankFailure("\n".join(failures))
                if not _release(ranks):
                    self.stop()
            except BaseException:
                self.stop()
                raise
        return results

    def stop(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join()
            rank.pipe.close()
            rank.stack_file.unlink(missing_ok=True)
        self._ranks.clear()

    def _start(self, index: int) -> Rank:
        ours, theirs = self._context.Pipe()
        stack_file = Path(self._folder.name, f"stack-{index}")
        process = self._context.Process(target=_serve, args=(index, theirs, stack_file), daemon=True)
        process.start()
        theirs.close()
        return Rank(process, ours, stack_file)


def _collect(ranks: list[Rank], deadline: float) -> tuple[list, list[str]]:
    """Each rank's result, and the failures in the order they happened."""
    results: list = [None] * len(ranks)
    failures = []
    running = {rank.pipe: index for index, rank in enumerate(ranks)}
    end = time.monotonic() + deadline
    while running and (ready := wait(list(running), max(0.0, end - time.monotonic()))):
        for pipe in ready:
            index = running.pop(pipe)
            try:
                failure, results[index] = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                ranks[index].process.join(GRACE_SECONDS)
                failure = f"died with exit code {ranks[index].process.exitcode}"
            if failure:
                failures.append(f"--- rank {index} {failure}")
                end = min(end, time.monotonic() + GRACE_SECONDS)
    when = "after that" if failures else f"after {deadline} s"
    failures += [f"--- rank {index} was still running {when}\n{ranks[index].stack()}" for index in running.values()]
    return results, failures


def _release(ranks: list[Rank]) -> bool:
    """Let the ranks destroy their group. False if one cannot, as after a collective that timed out."""
    try:
        for rank in ranks:
            rank.pipe.send(None)
        return all(rank.pipe.poll(TEARDOWN_SECONDS) and rank.pipe.recv() for rank in ranks)
    except (EOFError, ConnectionError):
        return False


def _serve(index: int, pipe: Connection, stack_file: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    gc.freeze()  # The collection after each run need not walk through the preloaded libraries.
    with stack_file.open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            while True:
                pipe.send_bytes(_call(index, *pipe.recv()))
                # Keep the sockets open until every rank has finished, or a slower one would see a lost peer.
                pipe.recv()
                if dist.is_initialized():
                    dist.destroy_process_group()
                gc.collect()
                pipe.send(True)
        except EOFError:
            return


def _call(index: int, world_size: int, store_path: str, call: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(call)
        dist.init_process_group("gloo", store=dist.FileStore(store_path, world_size), rank=index, world_size=world_size)
        torch.manual_seed(0)
        # Plain pickle copies tensors; the pipe's own would share them through file descriptors.
        return pickle.dumps((None, function(*args, **kwargs)))
    except BaseException:  # pytest's own outcomes, such as a `raises` that did not, are not Exceptions.
        return pickle.dumps((f"raised\n{traceback.format_exc()}", None))
