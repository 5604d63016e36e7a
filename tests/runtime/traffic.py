"""Count what a rank hands to `torch.distributed`."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from unittest import mock

import torch.distributed as dist

# Per call: its name in the counts, and the position of the whole buffer among its arguments.
_CALLS = {
    "isend": ("isend", 0),
    "all_reduce": ("all_reduce", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "all_gather_single": ("all_gather", 0),
    "all_gather_into_tensor": ("all_gather", 0),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_tensor": ("reduce_scatter", 1),
}


@contextmanager
def sent_bytes(model) -> Iterator[Counter]:
    """Bytes sent on the model's data groups, by call. A collective counts as a rank's mean share of a ring."""
    sent: Counter = Counter()

    def counting(function, name, position):
        def call(*args, **kwargs):
            group = inspect.signature(function).bind(*args, **kwargs).arguments.get("group")
            if group is not model._engine.world._host:
                ranks = dist.get_world_size(group)
                share = 1 if name == "isend" else Fraction(ranks - 1, ranks) * (2 if name == "all_reduce" else 1)
                sent[name] += share * args[position].nbytes
            return function(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for attribute, counted_as in _CALLS.items():
            if function := getattr(dist, attribute, None):
                patches.enter_context(mock.patch.object(dist, attribute, counting(function, *counted_as)))
        yield sent


@contextmanager
def nccl_lowering() -> Iterator[None]:
    """Use the backend's own collectives, as under NCCL, although the backend is gloo."""
    with mock.patch("autopar.runtime.comm.transport.pairs_up", return_value=False):
        yield
