"""Move torch's CPU generator past a large draw without making it.

The generator is a Mersenne Twister, whose state is a linear function of an earlier one. With `jump = t^n` modulo the
characteristic polynomial, the state `n` words ahead is the sum of the next 19,937 states that `jump` selects.
Polynomials are Python integers, with a bit per coefficient.
"""

from functools import cache

import numpy as np
import torch

_WORDS, _MIDDLE, _MATRIX, _DEGREE = 624, 397, 0x9908B0DF, 19937
_STATE_WORDS = slice(3, 3 + _WORDS)
"""In `Generator.get_state()`, read as 64-bit integers: after the seed and the position."""


def skip_draw(generator: torch.Generator, method: str, dtype: torch.dtype, numel: int) -> bool:
    """Leave `generator` as `normal_` or `uniform_` on a contiguous tensor would. False if that is not known."""
    words = _words_per_element(method, dtype)
    if words:
        _skip(generator, method, dtype, numel, words)
    return bool(words)


def _skip(generator: torch.Generator, method: str, dtype: torch.dtype, numel: int, words: int) -> None:
    # The tail is drawn, since kernels treat the last elements in a way of their own.
    blocks = numel // _WORDS - 1
    state = generator.get_state()
    key = state.numpy().view(np.uint64)[_STATE_WORDS]
    key[:] = _ahead(key.astype(np.uint32), blocks * _WORDS * words)
    generator.set_state(state)
    _draw(generator, method, dtype, numel - blocks * _WORDS)


def _draw(generator: torch.Generator, method: str, dtype: torch.dtype, numel: int) -> torch.Tensor:
    return getattr(torch.empty(numel, dtype=dtype, device="cpu"), method)(generator=generator)


@cache
def _words_per_element(method: str, dtype: torch.dtype) -> int | None:
    """Torch does not promise this, so it is measured against a real draw."""
    numel = 9 * _WORDS + 5
    for words in (1, 2):
        drawn, skipped = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
        _draw(drawn, method, dtype, numel)
        _skip(skipped, method, dtype, numel, words)
        if torch.equal(*(_draw(each, "normal_", torch.float64, 8) for each in (drawn, skipped))):
            return words
    return None


def _ahead(key: np.ndarray, words: int) -> np.ndarray:
    twister, keys = np.random.MT19937(0), [key]
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _WORDS}}
    for _ in range(_DEGREE // _WORDS + 1):
        twister.random_raw(_WORDS)
        keys.append(twister.state["state"]["key"])
    states = np.lib.stride_tricks.sliding_window_view(np.concatenate(keys), _WORDS)
    total = np.zeros(_WORDS, np.uint32)
    for powers in np.array_split(_jump(words), 64):  # In parts that fit the cache.
        total ^= np.bitwise_xor.reduce(states[powers])
    return total


@cache
def _jump(words: int) -> np.ndarray:
    """The powers of t in `t^words` modulo the characteristic polynomial."""
    lower_terms = _powers(_characteristic())[:-1]
    jump = 1
    for bit in f"{words:b}":
        jump = int(f"{jump:b}", 4) << int(bit)  # Squaring spreads the bits out.
        while excess := jump >> _DEGREE:
            jump ^= excess << _DEGREE
            for power in lower_terms:
                jump ^= excess << power
    return np.array(_powers(jump))


@cache
def _characteristic() -> int:
    polynomial = 1
    for bit in range(32):
        lower = bit < 31
        polynomial = (polynomial << _WORDS - lower) ^ (polynomial << _MIDDLE - lower) ^ (_MATRIX >> bit & 1)
    return polynomial


def _powers(polynomial: int) -> list[int]:
    return [power for power, bit in enumerate(reversed(f"{polynomial:b}")) if bit == "1"]
