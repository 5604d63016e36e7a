"""`TrainingArguments(deepspeed=...)`: the config's strategy, optimizer and scheduler, without DeepSpeed's engine."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from autopar.formats.documents import read_document
from autopar.integrations.replicas import Replicas
from autopar.integrations.settings import refuse
from autopar.strategy import Strategy
from autopar.transformers_private import choose_devices_again

_SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
_OF_THE_LOOP = (
    *("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_batch_size", "train_micro_batch_size_per_gpu"),
)


def without_deepspeed(args: Any) -> Any:
    """A copy, so that the user's arguments can serve another Trainer."""
    args = copy.copy(args)
    was_set_up = args.deepspeed_plugin is not None
    args.deepspeed = args.deepspeed_plugin = None
    vars(args).pop("hf_deepspeed_config", None)
    if was_set_up:
        unset_hf_deepspeed_config()  # Otherwise `from_pretrained` hands each new model to DeepSpeed.
        choose_devices_again(args)
    return args


@dataclass(frozen=True)
class DeepSpeedConfig:
    values: Mapping[str, Any]

    @classmethod
    def read(cls, config: Any) -> "DeepSpeedConfig":
        if isinstance(config, Mapping):
            return cls(config)
        entries = read_document(config, "DeepSpeed config").table()
        return cls({key: each.value for key, each in entries.items()})

    def strategy(self, args: Any) -> Strategy:
        """Checks the loop's keys as the plain Trainer does: each is `"auto"`, or agrees with the arguments."""
        rest = {key: value for key, value in self.values.items() if key not in _OF_THE_LOOP}
        for name in ("bf16", "fp16"):
            if isinstance(rest.get(name), Mapping) and rest[name].get("enabled") == "auto":
                rest[name] = {**rest[name], "enabled": bool(getattr(args, name))}
        strategy = Strategy.from_deepspeed({"zero_optimization": {}} | rest)
        batch, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
        for key, name, value in (
            ("gradient_clipping", "max_grad_norm", args.max_grad_norm),
            ("gradient_accumulation_steps", "gradient_accumulation_steps", steps),
            ("train_micro_batch_size_per_gpu", "per_device_train_batch_size", batch),
            ("train_batch_size", "global batch", batch * steps * Replicas(strategy, 0, args.world_size).dp_size),
        ):
            _agreed(self.values, key, name, value)
        if "optimizer" in self.values:
            self.optimizer(args, [torch.zeros(1, requires_grad=True)])
        if "scheduler" in self.values:
            self._kind("scheduler", _SCHEDULERS)
        return strategy

    def _kind(self, section: str, known: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
        given = self.values[section]
        kind = str(given.get("type") if isinstance(given, Mapping) else given).lower()
        refuse(
            kind not in map(str.lower, known) or not isinstance(given, Mapping),
            f"The DeepSpeed config's {section} is {kind!r}, and autopar makes {', '.join(known)}. Remove that section, "
            f"and choose the {section} in TrainingArguments.",
        )
        return kind, dict(given.get("params") or {})

    def optimizer(self, args: Any, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        """As under DeepSpeed, the weight decay is the same for all parameters."""
        kind, given = self._kind("optimizer", ("Adam", "AdamW"))
        own = {
            "lr": ("learning_rate", args.learning_rate, 1e-3),
            "betas": ("adam_beta1 and adam_beta2", [args.adam_beta1, args.adam_beta2], (0.9, 0.999)),
            "eps": ("adam_epsilon", args.adam_epsilon, 1e-8),
            "weight_decay": ("weight_decay", args.weight_decay, 0.0),
        }
        _refuse_others("optimizer", given, (*own, "adam_w_mode", "torch_adam"))
        settings = {key: _agreed(given, key, *each) for key, each in own.items()}
        is_decoupled = kind == "adamw" or given.get("adam_w_mode", True)
        return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(parameters, **settings)

    def scheduler(self, args: Any, optimizer: torch.optim.Optimizer, total_steps: int) -> LambdaLR:
        kind, given = self._kind("scheduler", _SCHEDULERS)
        is_cosine = kind == "warmupcosinelr"
        limits = ("warmup_min_ratio", "cos_min_ratio") if is_cosine else ("warmup_min_lr", "warmup_max_lr")
        _refuse_others("scheduler", given, (*limits, "warmup_num_steps", "warmup_type", "total_num_steps"))
        _agreed(given, "total_num_steps", "number of steps", total_steps)
        warmup = max(1, args.get_warmup_steps(total_steps))
        warmup = max(2, _agreed(given, "warmup_num_steps", "warmup_steps", warmup, 1000))
        rate = optimizer.defaults["lr"]
        if is_cosine:
            low, high = given.get("warmup_min_ratio", 0.0), 1.0
        else:
            least = given.get("warmup_min_lr", 0.0)
            most = _agreed(
                given, "warmup_max_lr", "learning_rate", args.learning_rate, rate if kind == "warmuplr" else 1e-3
            )
            low, high = (0.0 if least == "auto" else least) / rate, most / rate

        def factor(steps_taken: int) -> float:
            step = steps_taken - 1  # DeepSpeed starts to count after the first step.
            if step < 0:
                return 0.0 if is_cosine else low
            if step < warmup:
                share = step / warmup if given.get("warmup_type") == "linear" else math.log(step + 1, warmup)
            elif is_cosine:
                progress = min(1.0, (step - warmup + 1) / max(1, total_steps - warmup))
                floor = given.get("cos_min_ratio", 1e-4)
                return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
            else:
                share = 1.0 if kind == "warmuplr" else max(0.0, (total_steps - step) / max(1, total_steps - warmup))
            return low + (high - low) * share

        return LambdaLR(optimizer, factor)


def _agreed(section: Mapping[str, Any], key: str, name: str, value: Any, default: Any = None) -> Any:
    given = section.get(key, "auto")
    refuse(
        given != "auto" and (list(given) if isinstance(given, tuple) else given) != value,
        f"The DeepSpeed config has {key}={given!r}, but the Trainer's {name} is {value!r}. Make them equal, or write "
        "'auto' in the config.",
    )
    return value if key in section else default


def _refuse_others(section: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    for key in sorted(given.keys() - set(known)):
        refuse(True, f"autopar cannot apply the DeepSpeed config's {section}.params.{key}. Remove it.")
