"""Make the gradients of a pipeline's stages look like those of one model."""

from collections.abc import Collection

import torch

from autopar.runtime.comm.messages import Delivery, Payload
from autopar.runtime.state.gradients import Gradients


def forget_copies(gradients: Gradients, tied: Collection[int]) -> None:
    """What has accumulated so far for a tied weight is on all its holders, and must be counted once."""
    for index in tied:
        if not gradients.weights.ownership[index].counts("pp"):
            gradients.weights.parameters[index].grad = None


def mark_those_elsewhere(gradients: Gradients) -> None:
    """Give an empty gradient to each parameter that has one on another stage, so that `None` means so everywhere."""
    weights, world = gradients.weights, gradients.world
    for index in world.union("finishing train_step", gradients.existing(), axis=None):
        parameter = weights.parameters[index]
        if parameter.grad is None and not weights.ownership[index].is_here:
            gradients.assign(index, torch.empty(0, dtype=parameter.dtype, device=world.device), False)


def sum_over_stages(gradients: Gradients, index: int) -> None:
    """The first holder adds the terms and hands the sum back, so that all get the same bits."""
    world, (first, *others) = gradients.world, gradients.weights.ownership[index].holders
    own: Payload = dict(zip(("term", "unreduced"), gradients.earlier(index) or (), strict=False))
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
