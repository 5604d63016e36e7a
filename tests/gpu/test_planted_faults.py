"""The checks in this folder can fail: each test plants in autopar a fault that gloo and CPU tensors may let pass."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autopar.compiler import common_graph
from autopar.runtime.comm.transport import Transfer, Transport
from autopar.runtime.execute.strides import DEMANDS, dense
from tests.gpu.compiling import compiled, run_emitted
from tests.gpu.fake_cuda import own_device
from tests.gpu.nccl_rules import BrokenRule
from tests.module.test_pipeline import pipelined
from tests.support.pool import RankFailure
from tests.support.reference import check_training
from tests.support.zoo import ZOO

EVEN = {"zero": 2, "partition": "even", "bucket_mb": 0.002}
REDUCE_SCATTER, ALL_REDUCE = Transport.reduce_scatter, Transport.all_reduce


def reads_before_the_wait(*args):
    transfer = REDUCE_SCATTER(*args)
    early = transfer.result.clone()
    return replace(transfer, finish=lambda result: early)


def clears_its_input_in_flight(transport, flat):
    transfer = REDUCE_SCATTER(transport, flat)
    flat.zero_()
    return transfer


def sums_two_parts_in_an_order_of_its_own(transport, flat):
    parts = flat.tensor_split([1])[:: -1 if dist.get_rank() else 1]
    return Transfer([work for each in parts for work in ALL_REDUCE(transport, each).works], flat)


def train_with(name, fault, strategy):
    with mock.patch.object(Transport, name, fault):
        check_training("mlp", strategy)


@pytest.mark.parametrize(
    ("name", "fault", "strategy", "message"),
    [
        ("reduce_scatter", reads_before_the_wait, EVEN, r"(?s)differs from the reference.*nan"),
        ("reduce_scatter", clears_its_input_in_flight, EVEN, "changed while it was in flight"),
        ("all_reduce", sums_two_parts_in_an_order_of_its_own, {"zero": 0}, r"is in all_reduce\(1 x .* where rank 1"),
    ],
)
def test_a_broken_rule_fails_training(ranks, name, fault, strategy, message):
    with pytest.raises(RankFailure, match=message):
        ranks.run(2, train_with, name, fault, strategy)


def train_with_unbatched_messages():
    def one_by_one(transfers):
        return [getattr(dist, each.op.__name__)(each.tensor, each.peer, each.group) for each in transfers]

    with mock.patch.object(dist, "batch_isend_irecv", one_by_one):
        check_training("mlp", {"pp": 2, "micro_batches": 4}, pipelined, count=4, compile_options={"timeout": 5})


@pytest.mark.wide
def test_stages_that_send_to_each_other_at_once_hang(ranks):
    with pytest.raises(RankFailure, match="OutOfStepError"):
        ranks.run(2, train_with_unbatched_messages)


def refusals():
    group, rank = dist.new_group(backend="nccl"), dist.get_rank()
    peer = (rank + 1) % dist.get_world_size()
    calls = {
        "no tags": lambda: dist.isend(torch.ones(2), peer, group, 7),
        "first call": lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(2), peer, group)]),
        "strides": lambda: dist.all_reduce(torch.ones(2, 3).t(), group=group),
        "int16": lambda: dist.all_reduce(torch.ones(2, dtype=torch.int16), group=group),
        "bitwise": lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.BOR, group),
    }
    for message, call in calls.items():
        with pytest.raises(BrokenRule, match=message):
            call()


def test_what_nccl_lacks_is_refused(ranks):
    ranks.run(3, refusals)


def compile_with_the_device_in_the_checksum():
    digests = common_graph.digests

    def by_device(graph):
        return tuple(f"{each} {own_device()}" for each in digests(graph))

    with mock.patch.object(common_graph, "digests", by_device):
        compiled(ZOO["mlp"].model().float(), {"x": ZOO["mlp"].batch()["x"].float()}, tp=2)


def test_a_device_index_in_the_checksum_fails_the_agreement(gpus):
    with pytest.raises(RankFailure, match="OutOfStepError"):
        gpus.run(2, compile_with_the_device_in_the_checksum)


def run_with_a_dense_bias():
    workload = ZOO["bert"]
    (stage,) = compiled(workload.model().float(), workload.batch())
    demands = DEMANDS["_scaled_dot_product_efficient_attention"]
    with mock.patch.dict(demands, {3: dense}), pytest.raises(AssertionError, match="correctly aligned"):
        run_emitted(stage.program)


def test_a_dense_copy_of_attentions_bias_fails_the_kernels_check(gpus):
    gpus.run(1, run_with_a_dense_bias, kernel="efficient")
