"""Fake CUDA tensors on any build of torch, with or without a GPU. They have types, strides and devices, but no values.

Torch's own autocast, autograd and `scaled_dot_product_attention` run on them as they would on a GPU.
"""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend

from tests.gpu.nccl_rules import nccl_rules
from tests.support.pool import RankPool

_SOURCE = Path(__file__).with_suffix(".cpp")
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def build(compiler: str, folder: Path) -> Path:
    """The compiled shim for this torch, which `folder` keeps between runs."""
    root = Path(torch.__file__).parent
    command = [compiler, "-std=c++20", "-shared", "-fPIC", str(_SOURCE), f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    command += ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root / 'lib'}"]
    digest = hashlib.sha256(f"{command} {torch.__version__} {_SOURCE.read_text()}".encode()).hexdigest()
    library = folder / f"{digest[:16]}.so"
    if not library.exists():
        draft = folder / f"draft-{os.getpid()}.so"
        subprocess.run([*command, "-o", str(draft)], check=True)
        draft.replace(library)
    return library


class FakeGpus:
    """Ranks that each have a fake GPU of their own. The shim cannot be unloaded, so they serve nothing else."""

    def __init__(self, library: Path) -> None:
        self._library, self.pool = library, RankPool()

    def run(self, world_size: int, function: Callable, /, *args: Any, kernel: str = "flash", **kwargs: Any) -> list:
        """Like `ranks.run`. Attention runs as `kernel` where that takes the arguments."""
        __tracebackhide__ = True
        return self.pool.run(world_size, _on_fake_gpu, self._library, kernel, function, args, kwargs)


def own_device() -> torch.device:
    return torch.device("cuda", dist.get_rank())


def _on_fake_gpu(library: Path, kernel: str, function: Callable, args: Any, kwargs: Any) -> Any:
    _install(library).prefer_attention(KERNELS[kernel].value)
    with nccl_rules():
        return function(*args, **kwargs)


@cache
def _install(library: Path) -> ctypes.CDLL:
    # A GPU that is really there stays out of it, so that the tests mean the same on every machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.is_available = lambda: False
    torch.cuda._lazy_init = lambda: None
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    shim = ctypes.CDLL(str(library))
    shim.install(own_device().index)
    return shim
