"""Make the gradients of a pipeline's stages look like those of one model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autopar.runtime.gradients import Gradients
from autopar.runtime.parcels import Delivery, Parcel


@contextmanager
def across_stages(gradients: Gradients) -> Iterator[None]:
    """Around backwards. Afterwards the copies of a tied weight have one gradient, and `None` means so everywhere."""
    weights, world = gradients.weights, gradients.world
    shared = [index for index, each in enumerate(weights.ownership) if each.is_here and len(each.holders) > 1]
    for index in shared:
        # What has accumulated so far is on all the holders, and must be counted once.
        if not weights.ownership[index].counts("pp"):
            weights.parameters[index].grad = None
    yield
    with torch.no_grad():
        for index in shared:
            _add_up(gradients, index)
    for index in world.union("finishing train_step", gradients.existing(), axis=None):
        parameter = weights.parameters[index]
        if parameter.grad is None and not weights.ownership[index].is_here:
            gradients.assign(index, torch.empty(0, dtype=parameter.dtype, device=world.device), False)


def _add_up(gradients: Gradients, index: int) -> None:
    """The first holder adds the terms and hands the sum back, so that all get the same bits."""
    world, (first, *others) = gradients.world, gradients.weights.ownership[index].holders
    own: Parcel = dict(zip(("term", "unreduced"), gradients.earlier(index) or (), strict=False))
    if own:
        own["term"] = own["term"].to(world.device)
    if world.index("pp") == first:
        terms = [each for each in (own, *Delivery(world, (), others).wait()) if each]
        total = terms[0] if terms else {}
        for each in terms[1:]:
            total["term"].add_(each["term"].view_as(total["term"]))
        Delivery(world, [(place, total) for place in others], ()).wait()
    else:
        Delivery(world, [(first, own)], ()).wait()
        (total,) = Delivery(world, (), (first,)).wait()
        if own:
            total["term"] = own["term"].copy_(total["term"])
    if total:
        gradients.assign(index, total["term"], total["unreduced"])
