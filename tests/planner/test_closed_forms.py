"""Published closed forms for memory come out of the traced graph."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from autopar.cost_models.hardware import Cluster
from autopar.planner.search.bounds import Totals
from autopar.strategy import Strategy

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from published.emulation import ExecutionProfile
from published.model import Shape, attention_cores, estimator_of, whole_blocks

HIDDEN, HEADS, LENGTH, BATCH = 4096, 32, 2048, 4
GPT = Shape("gpt", HIDDEN, HEADS, HEADS, 4 * HIDDEN, 51200, flash=False)
SBH = LENGTH * BATCH * HIDDEN
SCORES = 5 * HEADS * LENGTH // HIDDEN
PLAIN = Strategy(dp=1, shard_size=1, zero=0, recompute="none", sequence_parallel=False, partition="even")


@pytest.mark.parametrize(
    ("stage", "per_parameter", "published_gb"),
    [(0, 16, 120), (1, 4 + 12 / 64, 31.4), (2, 2 + 14 / 64, 16.6), (3, 16 / 64, 1.9)],
)
def test_model_state_is_that_of_the_zero_paper(stage, per_parameter, published_gb):
    """Rajbhandari et al.: 7.5B parameters on 64 ranks, with 2 + 2 + 12 bytes each."""
    estimator = estimator_of(GPT, 36, LENGTH, Cluster.load("64xa100"), ExecutionProfile(optimizer_bytes=12))
    found = estimator.estimate(replace(PLAIN, dp=64, shard_size=64, zero=stage, bucket_mb=1), 1).prediction.heaviest
    parameters = sum(each.numel for each in found.program.parameters)
    memory = found.profile.by_kind
    # The paper's stage 1 keeps whole gradients, as ours does only while it puts their reduction off.
    share = memory["gradients"][-1]
    whole_buckets = found.profile.lifetimes(accumulating=True).live_bytes(found.costs.sizes, "gradients")[0] - share
    gradients = whole_buckets if stage == 1 else share
    state = memory["weights"][-1] + memory["optimizer"][-1] + gradients
    assert state == pytest.approx(parameters * per_parameter, rel=1e-4)
    assert state / 1e9 == pytest.approx(published_gb, rel=0.02)


def kept_bytes(tp=1, sequence_parallel=False, recomputed=None):
    def saved(layers):
        estimator = estimator_of(
            GPT, layers, LENGTH, Cluster.load(f"{tp}xa100"), ExecutionProfile(recomputed=recomputed)
        )
        stage = estimator.estimate(
            replace(PLAIN, tp=tp, sequence_parallel=sequence_parallel), BATCH
        ).prediction.heaviest
        return stage.costs.sizes(Totals(stage).saved_bytes)

    return saved(9) - saved(8)


# Korthikanti et al. leave out the mean and deviation that each of a block's two norms keeps per token.
STATISTICS = 2 * 2 * 2 * LENGTH * BATCH


def test_a_block_keeps_34_sbh_and_its_scores():
    assert kept_bytes() == SBH * (34 + SCORES) + STATISTICS


def test_tensor_parallelism_divides_all_but_10_sbh():
    assert kept_bytes(tp=8) == SBH * (10 + (24 + SCORES) // 8) + STATISTICS


def test_sequence_parallelism_divides_everything():
    assert kept_bytes(8, True) == (SBH * (34 + SCORES) + STATISTICS) // 8


def test_selective_recompute_with_sequence_parallelism_leaves_34_sbh_over_t():
    assert kept_bytes(8, True, attention_cores) == (34 * SBH + STATISTICS) // 8


def test_full_recompute_keeps_a_blocks_input_only():
    assert kept_bytes(recomputed=whole_blocks) == 2 * SBH
