"""The processes that checks run in, so that a crash or a hang costs one check and no more."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import cloudpickle
import psutil

from benchmarks.gpu_check.checks import FOLDER_VARIABLE, Check, Launch, Outcome

ROOT = Path(__file__).parents[2]
_START_SECONDS = 150
_GRACE_SECONDS = 3
"""How long the other ranks get to report once one has failed, and how long a rank gets to print its stacks."""
_LOG_CHARACTERS = 6000


class Ranks:
    """Live ranks of one launch. They are stopped, and `is_alive` is false, after a check that leaves them unfit."""

    def __init__(self, launch: Launch, gpus: int) -> None:
        self.launch, self.is_alive = launch, True
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-")
        self._logs = [Path(self._folder.name, f"{rank}.log") for rank in range(launch.ranks)]
        self._connections: list[Connection] = []
        self._processes: list[psutil.Popen] = []
        for rank, path in enumerate(self._logs):
            ours, theirs = Pipe()
            command = [sys.executable, "-u", "-m", "benchmarks.gpu_check.worker", str(theirs.fileno()), str(gpus)]
            with theirs, path.open("a") as log:
                process = psutil.Popen(
                    command,
                    cwd=ROOT,
                    env=self._environment(rank, gpus),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                )
            self._connections.append(ours)
            self._processes.append(process)

    def _environment(self, rank: int, gpus: int) -> dict[str, str]:
        added = {FOLDER_VARIABLE: self._folder.name, "HF_HUB_OFFLINE": "1", "KINETO_LOG_LEVEL": "6"}
        if not gpus:
            added |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        if self.launch.ranks > 1:
            added |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            added |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.launch.ranks))
            added |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
            added |= {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
        added |= {name: value.format(rank=rank) for name, value in self.launch.environment.items()}
        return os.environ | added

    def run(self, check: Check, deadline: float) -> Outcome:
        """`deadline` is a reading of `time.monotonic`."""
        for connection in self._connections:
            with suppress(ConnectionError):  # A rank that has died is found when its answer is read.
                connection.send_bytes(cloudpickle.dumps(check.run))
        # Starting and importing take long on a cold disk, so the check's own limit begins after them.
        outcome = self._collect(min(deadline, time.monotonic() + _START_SECONDS))
        if not outcome.is_failure:
            outcome = self._collect(min(deadline, time.monotonic() + check.limit_seconds))
        if self.is_alive:
            for log in self._logs:
                log.write_text("")
        return outcome

    def _collect(self, deadline: float) -> Outcome:
        """The first failure among the ranks, which is the likeliest cause of the others, or else rank 0's outcome."""
        outcomes: dict[int, Outcome] = {}
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        are_reusable = True
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    outcomes[rank], is_reusable = connection.recv()
                except (EOFError, ConnectionError):
                    outcomes[rank], is_reusable = Outcome("crashed", detail="The process ended."), False
                if not is_reusable:
                    are_reusable = False
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        for rank in waiting.values():
            outcomes[rank] = Outcome("timed out", detail="There was no answer in time.")
        if waiting:
            self._print_stacks()
        failures = [(rank, outcome) for rank, outcome in outcomes.items() if outcome.is_failure]
        if not failures:
            return outcomes[0]
        detail = "\n".join(self._account(rank, outcome) for rank, outcome in failures)
        if waiting or not are_reusable:
            self.stop()
        first = failures[0][1]
        return Outcome(first.status, first.figures, detail)

    def _account(self, rank: int, outcome: Outcome) -> str:
        name = f"Rank {rank}: " if self.launch.ranks > 1 else ""
        printed = self._logs[rank].read_text(errors="replace")[-_LOG_CHARACTERS:].strip()
        return name + outcome.detail.strip() + (f"\nIt printed:\n{printed}" if printed else "")

    def _family(self) -> list[psutil.Process]:
        """The ranks and what they have started, such as Inductor's compilers."""
        found: list[psutil.Process] = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                found += [process, *process.children(recursive=True)]
        return found

    def _print_stacks(self) -> None:
        family = self._family()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(self._processes, _GRACE_SECONDS)
        _kill(family)

    def stop(self) -> None:
        _kill(self._family())
        psutil.wait_procs(self._processes, _GRACE_SECONDS)
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()
        self.is_alive = False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
