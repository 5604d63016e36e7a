"""Settings per block."""

import pytest

import autopar
from autopar.runtime.state.sharded_tensor import ShardedTensor
from tests.runtime.state.test_accumulation import accumulate
from tests.support.marks import sweep
from tests.support.reference import check_training, train
from tests.support.stack import Stack, repeated_ops
from tests.support.zoo import ZOO


def sharded_blocks(model):
    return [isinstance(block.up.weight, ShardedTensor) for block in model.blocks]


def accumulate_and_look(run):
    accumulate(run, defer=True, set_to_none=False)
    return run.is_parallel and sharded_blocks(run.model)


def train_and_look(run):
    train(run)
    return run.is_parallel and (sharded_blocks(run.model), repeated_ops(run.model, "tanh"))


MIXES = [(*pair, kind) for pair in [(0, 3), (3, 0), (1, 3), (2, 1), (0, 2)] for kind in ("construction", "even")]


@pytest.mark.parametrize(
    ("zero", "inner", "partition"), sweep(MIXES, [(0, 3, "even"), (3, 0, "construction"), (2, 1, "even")])
)
def test_stages_mix_under_no_sync(ranks, zero, inner, partition):
    strategy = {"zero": zero, "partition": partition, "overrides": {"blocks.[1-3]": {"zero": inner}}}
    assert ranks.run(2, check_training, Stack, strategy, accumulate_and_look) == [[zero == 3, inner == 3]] * 2


@pytest.mark.wide
def test_stages_mix_in_shard_groups(ranks):
    strategy = {"zero": 0, "shard_size": 2, "overrides": {"blocks.0": {"zero": 3}}}
    assert ranks.run(4, check_training, Stack, strategy, accumulate_and_look) == [[True, False]] * 4


@pytest.mark.parametrize(("outer", "inner"), sweep([("none", "full"), ("full", "none")], [("none", "full")]))
def test_one_block_recomputes(ranks, outer, inner):
    strategy = {"zero": 0, "recompute": outer, "overrides": {"blocks.0": {"recompute": inner, "zero": 3}}}
    assert ranks.run(2, check_training, Stack, strategy, train_and_look) == [([True, False], 1)] * 2


def test_the_last_match_wins_for_each_setting(ranks):
    overrides = {"blocks.*": {"zero": 3, "recompute": "full"}, "*.0": {"zero": 0}}
    assert ranks.run(2, check_training, Stack, {"overrides": overrides}, train_and_look) == [([False, True], 2)] * 2


@pytest.mark.parametrize("sequence_parallel", sweep([True, False], [True]))
def test_tp_1_keeps_a_block_whole(ranks, sequence_parallel):
    strategy = {"tp": 2, "zero": 0, "sequence_parallel": sequence_parallel, "overrides": {"blocks.0": {"tp": 1}}}
    assert ranks.run(2, check_training, Stack, strategy, train_and_look) == [([False, True], 0)] * 2


def unmatched():
    with pytest.raises(autopar.AutoparError, match=r"'block\.\[0-1\]'\] matches no module.*blocks\.[01]"):
        autopar.compile(Stack(), {"overrides": {"block.[0-1]": {"zero": 3}}})


def test_a_pattern_that_matches_nothing_shows_near_names(ranks):
    ranks.run(2, unmatched)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["blocks.0"], "a dict such as"),
        ({"blocks.0": 3}, "maps a pattern to a dict"),
        ({0: {"zero": 3}}, "maps a pattern to a dict"),
        ({"blocks.0": {"zeros": 3}}, "Did you mean 'zero'"),
        ({"blocks.0": {"precision": "bf16"}}, "cannot set 'precision'"),
        ({"blocks.0": {"zero": 4}}, "0, 1, 2, 3"),
        ({"blocks.0": {"zero": True}}, "0, 1, 2, 3"),
        ({"blocks.0": {"recompute": ["full"]}}, "'selective'"),
        ({"blocks.0": {"tp": 4}}, "one of 1, 2"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(autopar.AutoparError, match=message):
        autopar.Strategy(tp=2, overrides=overrides)


def test_override_on_one_name_of_a_tied_weight_is_refused():
    with pytest.raises(autopar.AutoparError, match=r"head\.weight, which is tied to embedding\.weight"):
        autopar.compile(ZOO["nanogpt"].model(), {"zero": 2, "overrides": {"head": {"zero": 3}}})
