"""What published training runs say about GPUs, and how far the predictions for them are off.

`benchmarks/score_runs.py --refit` prints both. docs/cost-model.md has the method.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    product_efficiency: float
    """The share of its best measured matrix rate that an A100 keeps up through a training run."""
    throttling: float
    """A GPU that misses its data sheet by more in a burst is nearer its power limit, and misses it by more again in
    a long run. `product_efficiency` is multiplied by its burst's share, over the A100's, to this power."""
    ampere_attention: float
    """The share of the best measured matrix rate that FlashAttention-2 reaches on the GPUs that it was written for."""
    hopper_attention: float
    """The same on later ones, whose asynchronous units it does not use."""
    streaming_efficiency: float
    """The share of a plain copy's rate that the other memory-bound kernels reach."""
    launch_seconds: float
    """The host's time per kernel."""
    collective_launch_seconds: float
    """The host's time per collective."""
    stolen_share: float
    """The share of a collective's time that it takes from the kernels beside it, whose multiprocessors it uses."""
    rank_spread: float
    """The standard deviation of a rank's speed. The slowest rank sets the pace of all."""


FITTED = Constants(
    product_efficiency=0.869,
    throttling=2.91,
    ampere_attention=0.70,
    hopper_attention=0.443,
    streaming_efficiency=0.871,
    launch_seconds=25.7e-6,
    collective_launch_seconds=230e-6,
    stolen_share=0.237,
    rank_spread=0.0103,
)
LIKELY_RANGE = (0.91, 1.11)
"""Four in five measured steps lie between these multiples of a prediction that was made without their source."""
TIE_SHARE = 0.066
"""Between two strategies for one job, the predicted ratio of the steps is off by more than this half of the time."""
TIGHT_SHARE = 0.05
"""The most by which a peak of allocated bytes was above its prediction."""
