import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar


class ReadsAddresses(TorchDispatchMode):
    """As torch's CUDA sanitizer does."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.addresses |= {each.data_ptr() for each in args if isinstance(each, torch.Tensor)}
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_around_the_model_sees_the_graph_run_and_not_the_trace():
    x = torch.randn(3, 4)
    with ReadsAddresses() as mode:
        autopar.compile(nn.Linear(4, 2))(x).sum().backward()
    assert x.data_ptr() in mode.addresses
