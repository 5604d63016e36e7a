import json
import warnings
from pathlib import Path

import pytest

from autopar import AutoparError, Strategy

SAMPLE = Path(__file__).parents[1] / "files" / "deepspeed_zero3.json"
HPZ = "zero_optimization.zero_hpz_partition_size"


def read(config):
    """The strategy, and the keys that the warning names."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strategy = Strategy.from_deepspeed(config)
    lines = [line for each in caught for line in str(each.message).splitlines()[1:]]
    return strategy, {key for line in lines for key in line.strip().partition(": ")[0].split(", ")}


def zero(**settings):
    return {"zero_optimization": settings}


def test_every_key_is_applied_or_named():
    strategy, left = read(SAMPLE)
    assert strategy == Strategy(
        zero=3,
        tp=2,
        bucket_mb=5e8 * 4 / 2**20,
        precision="bf16",
        optimizer="adamw",
        micro_batches=4,
        offload="disk",
        offload_dir="/local_nvme",
        recompute="full",
        sequence_parallel=True,
    )
    inner = ("offload_optimizer.pin_memory", "offload_param.device", "allgather_bucket_size", "overlap_comm")
    inner += ("zero_hpz_partition_size",)
    assert left == {
        *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "fp16.loss_scale_window"),
        *("optimizer.params.lr", "optimizer.params.betas", "scheduler.type", "scheduler.params.warmup_num_steps"),
        *(f"zero_optimization.{each}" for each in inner),
    }
    with pytest.warns(UserWarning, match="gradient_clipping: Call torch.nn.utils.clip_grad_norm_"):
        Strategy.from_deepspeed(SAMPLE)


@pytest.mark.parametrize(
    ("config", "fields", "left"),
    [
        (zero(stage="auto", reduce_bucket_size="auto"), {"zero": "auto"}, []),
        (zero(stage="2", allgather_bucket_size="262144"), {"zero": 2, "bucket_mb": 1}, []),
        (zero(stage=2, cpu_offload=True, offload_param=None), {"zero": 2, "offload": "cpu"}, []),
        (zero(stage=2, offload_param={"device": "cpu"}), {"zero": 2}, ["zero_optimization.offload_param.device"]),
        (zero(stage=3, offload_param={"device": "none"}, mics_shard_size=-1), {"zero": 3}, []),
        (zero(stage=3, mics_shard_size="4.0", zero_hpz_partition_size=1), {"zero": 3, "shard_size": 4}, []),
        (zero(stage=3, zero_hpz_partition_size=8), {"zero": 3}, [HPZ]),
        (zero(stage=3, mics_shard_size=8, zero_hpz_partition_size=8), {"zero": 3, "shard_size": 8}, [HPZ]),
        (zero(stgae=3), {}, ["zero_optimization.stgae (did you mean zero_optimization.stage?)"]),
        ({"zero_optimization": True}, {"zero": 1}, []),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, {}, ["fp16.enabled", "bf16.enabled"]),
        ({"fp16": {"enabled": "true"}, "aio": {}}, {"precision": "fp16"}, ["aio"]),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"precision": "bf16"}, []),
        ({"gradient_accumulation_steps": "auto"}, {}, ["gradient_accumulation_steps"]),
        ({"optimizer": {"type": "OneBitLamb"}}, {}, ["optimizer.type"]),
        ({"pipeline": {"stages": 4}, "tensor_parallel": {"autotp_size": 0}}, {"pp": 4}, []),
    ],
)
def test_forms_that_people_write(config, fields, left, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    assert read(path) == read(config) == (Strategy(**{"zero": 0} | fields), set(left))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("[1]", "table"),
        ('{"zero_optimization": {', "not valid JSON"),
        ('{"hidden_size": 8}', "none of DeepSpeed's keys"),
        ('{"zero_optimization": 3}', "Use a table"),
        ('{"zero_optimization": {"stage": 4}}', "zero_optimization.stage = 4"),
        ('{"zero_optimization": {"stage": {"a": 1}}}', "single value"),
        ('{"zero_optimization": {"stage": 1, "stage": 2}}', "twice"),
        ('{"zero_optimization": {"reduce_bucket_size": "500MB"}}', "counts elements"),
        ('{"zero_optimization": {"offload_param": {"device": "gpu"}}}', "'nvme'"),
        ('{"bf16": {"enabled": true}, "fp16": {"enabled": true}}', "both"),
        ('{"gradient_accumulation_steps": 0}', "whole number"),
        pytest.param(json.dumps(zero(**{f"k{each}": 1 for each in range(50_000)})), "over 2000 keys", id="many keys"),
        pytest.param(json.dumps(zero(**{"k" * 10**5: 1})), "over 200 characters", id="long key"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(text, message, tmp_path):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(AutoparError, match=message) as refusal:
        Strategy.from_deepspeed(path)
    assert "ds.json" in str(refusal.value) and "\n" not in str(refusal.value)
