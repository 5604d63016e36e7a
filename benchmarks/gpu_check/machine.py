"""The machine under test, and how several ranks run on it."""

import platform
from dataclasses import dataclass

import torch
import transformers

from benchmarks.gpu_check.checks import Launch

# NCCL refuses two ranks with the same host and the same GPU. From 2.30 on, a flag lifts that rule. Any version can be
# told that each rank is on a host of its own, and then sends through sockets.
_BY_FLAG = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
_BY_HOST_ID = {"NCCL_HOSTID": "gpu-check-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
_FIRST_WITH_FLAG = (2, 30)


@dataclass(frozen=True)
class Machine:
    device: str
    gpus: int
    """0 in the CPU form."""
    python: str
    torch: str
    transformers: str
    cuda: str | None = None
    nccl: str | None = None

    def launches(self, ranks: int) -> dict[str, Launch]:
        """By name, the ways to run this many ranks here, with the best first."""
        if self.nccl is None:
            return {"gloo": Launch(ranks)}
        if self.gpus >= ranks:
            return {"a GPU each": Launch(ranks)}
        by_host_id = {"GPU shared by host id": Launch(ranks, _BY_HOST_ID)}
        if tuple(map(int, self.nccl.split(".")[:2])) < _FIRST_WITH_FLAG:
            return by_host_id
        return {"GPU shared by flag": Launch(ranks, _BY_FLAG)} | by_host_id

    def launch(self, ranks: int) -> Launch:
        return next(iter(self.launches(ranks).values()))


def this_machine(on_gpu: bool) -> Machine:
    versions = (platform.python_version(), str(torch.__version__), transformers.__version__)
    if not on_gpu:
        return Machine("cpu", 0, *versions)
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return Machine(torch.cuda.get_device_name(0), torch.cuda.device_count(), *versions, torch.version.cuda, nccl)
