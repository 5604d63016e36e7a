"""Notice when ranks that work on one batch together were given different ones."""

import zlib
from collections.abc import Sequence

import torch

from autopar.errors import OutOfStepError
from autopar.ir.mesh import Axis
from autopar.runtime.comm.world import World

_LONGEST_CHUNK = 2**16


def require_same_batch(
    world: World, axis: Axis, batch: Sequence[torch.Tensor], fingerprint: int, number: int = 0
) -> int:
    """`fingerprint` stands for what the ranks will do with it. Returns the largest `number`, which travels for free."""
    code = zlib.crc32(repr(([each.shape for each in batch], checksums(batch))).encode())
    both = fingerprint << 30 | code >> 2
    highest, lowest, number = world.roll_call("in forward", axis, numbers=(both, -both, number))
    if highest == -lowest:
        return number
    kind = "pipeline" if axis == "pp" else "context-parallel" if world.mesh.size("cp") > 1 else "tensor-parallel"
    ranks = f"The {kind} ranks {list(world.peers(axis))}"
    cause = "were given different batches"
    if highest >> 30 != -lowest >> 30:
        cause = "run different code: they were given different batches or settings, or the model reads its rank"
    raise OutOfStepError(
        f"{ranks} {cause}. They work on one batch together: shard the data by model.dp_rank and model.dp_size, not by "
        "rank, and seed random augmentation and masking by model.dp_rank too."
    )


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Computed where each tensor lies, with the same result on any device, so only one number a tensor travels."""
    sums = [_checksum(each) for each in tensors]
    numbers: dict[int, int] = {}
    for device in {each.device for each in sums}:
        here = [index for index, each in enumerate(sums) if each.device == device]
        numbers.update(zip(here, torch.stack([sums[index] for index in here]).tolist(), strict=True))
    return [numbers[index] for index in range(len(sums))]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A weighted sum of the tensor's bits, modulo 2**64."""
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    words = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(-1)
    if not words.numel():
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    weights = _weights(tensor.device, length := min(words.view(word).numel(), _LONGEST_CHUNK))
    total = weights.new_zeros(())
    for chunk in words.view(word).split(length):
        total = total * weights[-1] + (chunk * weights[: len(chunk)]).sum()
    return total


def _weights(device: torch.device, length: int) -> torch.Tensor:
    """A hash of each position. They are odd, so that no change of a single word goes unseen."""
    weights = torch.arange(1, length + 2, device=device).mul_(0x2545F4914F6CDD1D)
    return weights.bitwise_xor_(weights >> 31).mul_(0x5851F42D4C957F2D).bitwise_or_(1)
