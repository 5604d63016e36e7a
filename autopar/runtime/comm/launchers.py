"""Read from the environment which launcher started this process, and where the process stands in the job."""

import math
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from autopar.errors import AutoparError

_PORTS = range(20_000, 30_000)
"""Below those that Linux hands out by itself."""
_LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""SLURM numbers the batch script and salloc's shell from here on, or with the same bits as negative numbers."""


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    world_size: int
    local_rank: int | None
    local_ranks: int | None
    """How many ranks this node has."""
    host: str | None = None
    """Where rank 0 runs, if the launcher says."""
    job: str = ""
    """Tells this job from others on its nodes."""

    def init_method(self, environment: Mapping[str, str] = os.environ) -> str:
        """Where the ranks meet, as `init_process_group` takes it."""
        host = environment.get("MASTER_ADDR") or self.host
        if self.launcher == "torchrun":
            if not host or not environment.get("MASTER_PORT"):
                raise AutoparError(
                    "RANK and WORLD_SIZE are set, but not both of MASTER_ADDR and MASTER_PORT. Set them to rank 0's "
                    "host and a free port, start the job with torchrun, or unset RANK to train in one process."
                )
            return "env://"
        if not host:
            raise AutoparError(
                f"{self.launcher} started {self.world_size} ranks, but does not say on which host rank 0 runs. Set "
                "MASTER_ADDR to that host on every rank."
            )
        port = _number(environment, "MASTER_PORT") or _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]
        return f"tcp://[{host.strip('[]')}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def find_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None for a process on its own. The innermost launcher counts: srun may start mpirun, and either torchrun."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return _read(environment, "torchrun", ("RANK", "WORLD_SIZE", "LOCAL_RANK"), "LOCAL_WORLD_SIZE")
    launch = _open_mpi(environment) if "OMPI_COMM_WORLD_SIZE" in environment else _slurm(environment)
    return launch if launch and launch.world_size > 1 else None


def stated_local_ranks(environment: Mapping[str, str] = os.environ) -> int | None:
    """A script that makes its own process group can say it too, by setting LOCAL_WORLD_SIZE."""
    launch = find_launch(environment)
    return _number(environment, "LOCAL_WORLD_SIZE") or (launch.local_ranks if launch else None)


def _open_mpi(environment: Mapping[str, str]) -> Launch:
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    launch = _read(environment, "mpirun", names, "OMPI_COMM_WORLD_LOCAL_SIZE")
    is_one_node = launch.local_ranks == launch.world_size
    host = _LOOPBACK if is_one_node else first_host(environment.get("SLURM_JOB_NODELIST", ""))
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    return replace(launch, host=host, job=job)


def _slurm(environment: Mapping[str, str]) -> Launch | None:
    """A batch script has SLURM_NTASKS and SLURM_PROCID too, but runs once. Only a step's tasks are ranks."""
    step = _number(environment, "SLURM_STEP_ID" if "SLURM_STEP_ID" in environment else "SLURM_STEPID")
    if step is None or not 0 <= step < _FIRST_SPECIAL_STEP or "SLURM_PROCID" not in environment:
        return None
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
    launch = _read(environment, "srun", ("SLURM_PROCID", size, "SLURM_LOCALID"), "")
    nodes = _number(environment, "SLURM_STEP_NUM_NODES") or _number(environment, "SLURM_NNODES")
    listed = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    tasks = _tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number(environment, "SLURM_NODEID") or 0
    if node < len(tasks):
        launch = replace(launch, local_ranks=tasks[node])
    elif nodes:
        launch = replace(launch, local_ranks=math.ceil(launch.world_size / nodes))
    host = _LOOPBACK if nodes == 1 else first_host(listed)
    return replace(launch, host=host, job=f"{environment.get('SLURM_JOB_ID')}.{step}")


def first_host(node_list: str) -> str | None:
    """Of a list such as `gpu[07-09,12],cpu3`, which gives gpu07."""
    return re.sub(r"\[([^,\]-]*)[^\]]*\]", r"\1", node_list).partition(",")[0].strip() or None


def _tasks_per_node(text: str) -> list[int]:
    """`8(x2),4` stands for 8, 8 and 4."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def _read(environment: Mapping[str, str], launcher: str, names: tuple[str, str, str], local_size: str) -> Launch:
    rank, world_size, local_rank = (_number(environment, name) for name in names)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise AutoparError(
            f"{names[0]}={rank} and {names[1]}={world_size} name no rank. The first counts from 0 and is below the "
            "second. Correct them, or unset them to train in one process."
        )
    return Launch(launcher, rank, world_size, local_rank, _number(environment, local_size))


def _number(environment: Mapping[str, str], name: str) -> int | None:
    try:
        return int(environment[name]) if environment.get(name) else None
    except ValueError:
        raise AutoparError(f"{name}={environment[name]!r} is not a whole number. Correct it, or unset it.") from None
