"""Fit the cost model's constants to measured steps, in the logarithms of both."""

from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from autopar.cost_models.constants import FITTED, Constants

PRIOR = Constants(
    product_efficiency=0.9,
    throttling=2.0,
    ampere_attention=0.7,
    hopper_attention=0.45,
    streaming_efficiency=0.9,
    launch_seconds=20e-6,
    collective_launch_seconds=150e-6,
    stolen_share=0.2,
    rank_spread=0.01,
)
"""What a constant stays at when no run depends on it."""
_PRIOR_SPREAD = np.array(astuple(Constants(0.1, 0.5, 0.2, 0.2, 0.15, 0.5, 0.5, 0.5, 0.5)))
"""Of each one's logarithm."""
_OUTLIER = 0.05
"""Errors beyond this count for less and less."""
_NUDGE = 0.05
_PRESENT = np.array(astuple(FITTED))


def slopes_of(seconds: Callable[[Constants], float], present_seconds: float) -> list[float]:
    """How the logarithm of one run's step changes with that of each constant."""
    nudged = (Constants(*(_PRESENT * np.exp(each)).tolist()) for each in _NUDGE * np.eye(len(_PRESENT)))
    return [np.log(seconds(each) / present_seconds) / _NUDGE for each in nudged]


def weights_of(sources: np.ndarray) -> np.ndarray:
    """A source weighs as the square root of its number of runs, whose errors are far from independent."""
    return np.array([np.sum(sources == each) for each in sources]) ** -0.5


def fit(errors: np.ndarray, slopes: np.ndarray, sources: np.ndarray) -> Constants:
    """Least squares under a Cauchy loss, starting from the prior. `errors` are those of the present constants."""
    prior, pull, shares = np.log(np.array(astuple(PRIOR)) / _PRESENT), _PRIOR_SPREAD**-2, weights_of(sources)
    change = prior
    for _ in range(200):
        weights = shares / (_OUTLIER**2 + (errors + slopes @ change) ** 2)
        normal = slopes.T @ (slopes * weights[:, None]) + np.diag(pull)
        change = np.linalg.solve(normal, pull * prior - slopes.T @ (weights * errors))
    return Constants(*(_PRESENT * np.exp(change)).tolist())
