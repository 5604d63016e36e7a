"""The global random generators of torch, Python and numpy."""

import hashlib
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Stream(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


def streams(device: torch.device) -> dict[str, Stream]:
    known = {
        "torch": Stream(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
        "python": Stream(_python_state, _set_python_state, random.seed),
        "numpy": Stream(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device)
        known[device.type] = Stream(
            lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device), module.manual_seed
        )
    return known


def derived_seed(fingerprint: str, replica: int) -> int:
    """For a replica that the saved run did not have, and that must not repeat another one's numbers."""
    return int.from_bytes(hashlib.blake2b(f"{fingerprint} {replica}".encode(), digest_size=4).digest())


def _python_state() -> Any:
    version, words, gaussian = random.getstate()
    return version, np.array(words, np.uint32), gaussian


def _set_python_state(state: Any) -> None:
    version, words, gaussian = state
    random.setstate((version, tuple(words.tolist()), gaussian))
