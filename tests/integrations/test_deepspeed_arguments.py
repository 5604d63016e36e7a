"""`TrainingArguments(deepspeed=...)`. The arguments cannot be made so without DeepSpeed, so the config is set later."""

import json

import pytest
import torch
import transformers

import autopar
from autopar.integrations.deepspeed import DeepSpeedConfig
from tests.integrations.jobs import TOLERANCE, as_under_torchrun, llama
from tests.integrations.test_trainer import arguments, run
from tests.support.reference import assert_close

AUTO = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"},
    },
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": 2,
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": "auto",
}
SETTINGS = {"max_steps": 4, "weight_decay": 0.1, "learning_rate": 0.01, "adam_epsilon": 1e-4}


def with_config(folder):
    with as_under_torchrun():
        args = arguments(folder, 2, **SETTINGS)
        args.deepspeed = str(folder / "ds.json")
        return run(autopar.integrations.Trainer, args, build=(model := llama()).train), type(
            model.lm_head.weight
        ).__name__


@pytest.mark.wide
def test_the_config_gives_the_stage_the_optimizer_and_the_scheduler(ranks, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(AUTO))
    optimizer = torch.optim.AdamW((model := llama()).parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 2))
    expected = run(
        transformers.Trainer, arguments(tmp_path, **SETTINGS), build=model.train, optimizers=(optimizer, scheduler)
    )
    for results, kind in ranks.run(2, with_config, tmp_path):
        assert_close(results, expected, tolerance=TOLERANCE)
        assert kind == "ShardedParameter"


# The rates of the classes in DeepSpeed 0.20.4, for seven steps.
@pytest.mark.parametrize(
    ("kind", "settings", "rates"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.02, "warmup_max_lr": 0.1}, [0.02, 0.02, 0.0704743803, 0.1, 0.1, 0.1, 0.1]),
        (
            "WarmupDecayLR",
            {"warmup_max_lr": 0.1, "warmup_type": "linear", "total_num_steps": 7},
            [0.0, 0.0, 0.0333333333, 0.0666666667, 0.1, 0.075, 0.05],
        ),
        (
            "WarmupCosineLR",
            {"warmup_min_ratio": 0.1, "total_num_steps": 7},
            [0.0, 0.01, 0.0667836778, 0.1, 0.0853568035, 0.050005, 0.0146531965],
        ),
    ],
)
def test_schedulers_give_the_rates_that_deepspeeds_do(tmp_path, kind, settings, rates):
    config = DeepSpeedConfig({"scheduler": {"type": kind, "params": settings | {"warmup_num_steps": "auto"}}})
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler, found = config.scheduler(arguments(tmp_path, warmup_steps=3), optimizer, 7), []
    for _ in rates:
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert found == pytest.approx(rates, abs=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_clipping": 5.0}, "max_grad_norm is 1.2"),
        ({"train_batch_size": 64}, "global batch is 8"),
        ({"optimizer": {"type": "OneBitAdam"}}, "Remove that section"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "optimizer.params.amsgrad"),
        ({"scheduler": {"type": "OneCycle"}}, "Remove that section"),
    ],
)
def test_what_would_change_the_training_is_refused(tmp_path, change, message):
    args = arguments(tmp_path)
    args.deepspeed = AUTO | change
    with pytest.raises(autopar.AutoparError, match=message):
        autopar.integrations.Trainer(llama(), args)
