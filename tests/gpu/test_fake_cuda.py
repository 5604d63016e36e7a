"""Capture, the passes, agreement and emission on fake CUDA tensors, each rank with another device index."""

from itertools import product

import pytest

from tests.gpu.compiling import compiled, run_emitted
from tests.gpu.fake_cuda import KERNELS
from tests.support.marks import sweep
from tests.support.zoo import ZOO

STRATEGIES = {
    "zero3": (2, {"zero": 3}),
    "tp": (2, {"tp": 2}),
    "sequence": (2, {"tp": 2, "sequence_parallel": True, "recompute": "full"}),
    "pp": (2, {"pp": 2}),
    "tp pp fp16": (4, {"tp": 2, "pp": 2, "precision": "fp16"}),
}


def attention_calls(name, fields):
    workload = ZOO[name]
    stages = compiled(workload.model(dropout=0.1).float(), workload.batch(), **fields)
    return [call for each in stages for call in run_emitted(each.program)]


CASES = list(product(("nanogpt", "llama", "t5", "bert"), STRATEGIES, KERNELS))
QUICK = [
    ("nanogpt", "sequence", "flash"),
    ("nanogpt", "zero3", "efficient"),
    ("llama", "tp", "cudnn"),
    ("llama", "pp", "efficient"),
    ("t5", "tp", "efficient"),
]


@pytest.mark.parametrize(("name", "strategy", "kernel"), sweep(CASES, QUICK))
def test_ranks_on_different_gpus_agree_and_their_graphs_run(gpus, name, strategy, kernel):
    world_size, fields = STRATEGIES[strategy]
    calls = [call for each in gpus.run(world_size, attention_calls, name, fields, kernel=kernel) for call in each]
    # Flash takes no mask, and cuDNN none that is trained, as T5's is.
    falls_back = (kernel == "flash" and name != "nanogpt") or name == "t5"
    for is_backward in (False, True):
        assert ("efficient" if falls_back else kernel) in {
            each.kernel for each in calls if each.is_backward == is_backward
        }
