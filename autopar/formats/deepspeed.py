"""What a DeepSpeed config says, as the keywords of a `Strategy`, and what it says besides."""

import difflib
import fnmatch
import os
from collections.abc import Collection, Mapping
from typing import Any

from autopar.errors import StrategyError
from autopar.formats.documents import Entry, read_document

_ZERO = "zero_optimization"
_GRADIENT_BYTES = 4
"""Gradients travel in fp32, under `precision` too."""
_MOST_KEYS = 2000
_LONGEST_PATH = 200
_TIERS = {"none": None, "cpu": "cpu", "nvme": "disk"}
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_OTHER_NAMES = {"muadam": "adam", "muadamw": "adamw", "musgd": "sgd"}
_ADVICE = {
    "gradient_clipping": "Call torch.nn.utils.clip_grad_norm_ before the step, or set the Trainer's max_grad_norm.",
    "scheduler*": "Make a torch.optim.lr_scheduler, or set the Trainer's lr_scheduler_type and warmup_steps.",
    "train_*batch_size*": (
        "Size the batches in your loader: train_step takes the micro-batch size times micro_batches on each "
        "data-parallel rank. The Trainer has per_device_train_batch_size."
    ),
    "gradient_accumulation_steps": "Set micro_batches, or the Trainer's gradient_accumulation_steps.",
    "optimizer*": "Make the optimizer after compile, or set the Trainer's optim, learning_rate and weight_decay.",
    "*f*16.enabled": "Set precision, or the Trainer's bf16 or fp16.",
    "amp*": "Set precision, or the Trainer's bf16 or fp16.",
    "fp16.*": "Under fp16, scale the loss with a torch.amp.GradScaler. The Trainer makes its own.",
    f"{_ZERO}.*bucket_size": "One size, bucket_mb, serves all collectives.",
    f"{_ZERO}.*gather*_on_model_save": "full_state_dict and save_pretrained always give whole weights.",
    f"{_ZERO}.zero_hpz_partition_size": (
        "hpZ keeps a second copy of the weights in each group, which autopar does not. shard_size also keeps gathers "
        "inside groups, but each group then holds all model state."
    ),
    f"{_ZERO}.*offload*": "One tier, offload, serves all model state, and memory_budget says how much stays.",
    f"{_ZERO}.*": "The compiler schedules communication and memory itself.",
    "activation_checkpointing*": "Set recompute or memory_budget.",
    "*": "A Strategy has no counterpart.",
}
_SECTIONS = (
    *(_ZERO, "bf16", "bfloat16", "fp16", "amp", "torch_autocast", "optimizer", "scheduler", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "steps_per_print"),
    *("activation_checkpointing", "tensor_parallel", "pipeline", "wall_clock_breakdown"),
)


class _Config:
    """The values by their full paths. Whatever is not marked as applied gets reported."""

    def __init__(self, document: Entry) -> None:
        self.document = document
        self.values: dict[str, Entry] = {}
        self.applied: set[str] = set()
        self._asked: set[str] = set(_SECTIONS)
        pending = [("", document)]
        while pending:
            path, entry = pending.pop()
            if len(path) > _LONGEST_PATH:
                document.fail(f"the key {path[:40]!r}... is over {_LONGEST_PATH} characters long. Remove it.")
            if len(self.values) + len(pending) > _MOST_KEYS:
                document.fail(f"it has over {_MOST_KEYS} keys, far more than DeepSpeed knows. Check the path.")
            if not path or (entry.is_table and entry.value):
                for key, child in reversed(entry.table().items()):
                    inner = f"{path}{'.' if path else ''}{str(key).strip() or repr(key)}"
                    pending.append((inner, Entry(document.source, inner, child.value)))
            elif self.values.setdefault(path.lower(), entry) is not entry:
                document.fail(f"{path!r} is given twice. Keep one.")

    def get(self, path: str, *, applies: bool = True) -> Entry | None:
        """None where the file leaves the value open. Null asks for nothing, and so is not reported; `"auto"` is."""
        self._asked.add(path)
        for inner in (key for key in self.values if key.startswith(f"{path}.")):
            self.document.fail(f"{path} is a table with {inner!r} in it. Give a single value.")
        section = path
        while section := section.rpartition(".")[0]:
            if (outer := self.values.get(section)) is not None:
                if not (outer.is_table or outer.value is None or outer.value is False):
                    outer.refuse(f'a table, as in {{"{path[len(section) + 1 :].partition(".")[0]}": ...}}')
                self.applied.add(section)
        entry = self.values.get(path)
        if entry is None or entry.word == "auto":
            return None
        if applies or entry.value is None:
            self.applied.add(path)
        return None if entry.value is None else entry

    def is_auto(self, path: str) -> bool:
        """For a field that has an `"auto"` of its own."""
        found = path in self.values and self.values[path].word == "auto"
        if found:
            self.applied.add(path)
        return found

    def flag(self, path: str, *, applies: bool = True) -> bool:
        entry = self.get(path, applies=applies)
        return entry is not None and (entry.word == "1" or (entry.word != "0" and entry.flag(", or 'auto'")))

    def first(self, numbers: Mapping[str, int | None], default: int) -> int:
        """Of several keys for one field, the first that is set wins. The others apply only if they agree."""
        chosen = next((each for each in numbers.values() if each not in (None, default)), default)
        self.applied -= {path for path, each in numbers.items() if each not in (None, default, chosen)}
        return default if chosen is None else chosen

    def degree(self, *paths: str) -> int:
        """DeepSpeed writes 1, 0 or -1 for off."""
        entries = {path: self.get(path) for path in paths}
        return self.first({key: max(each.whole(-1), 1) if each else None for key, each in entries.items()}, 1)

    def report(self) -> str | None:
        groups: dict[str, list[str]] = {advice: [] for advice in _ADVICE.values()}
        for path, entry in self.values.items():
            if path not in self.applied:
                near = [] if path in self._asked else self._misspelt(path)
                advice = next(text for pattern, text in _ADVICE.items() if fnmatch.fnmatchcase(path, pattern))
                shown = entry.key if entry.key.isprintable() else repr(entry.key)
                groups[advice].append(f"{shown} (did you mean {near[0]}?)" if near else shown)
        lines = [f"  {', '.join(keys)}: {advice}" for advice, keys in groups.items() if keys]
        return "\n".join((f"{self.document.source}: these keys are not applied.", *lines)) if lines else None

    def _misspelt(self, path: str) -> list[str]:
        """The key that is read and differs from this one in a single, similar part."""
        parts, near = path.split("."), []
        for known in sorted(self._asked - self.values.keys()):
            pairs = zip(parts, known.split("."), strict=True) if known.count(".") == path.count(".") else ()
            different = [(ours, theirs) for ours, theirs in pairs if ours != theirs]
            if len(different) == 1 and difflib.SequenceMatcher(None, *different[0]).ratio() >= 0.8:
                near.append((difflib.SequenceMatcher(None, *different[0]).ratio(), known))
        return [known for _, known in sorted(near, reverse=True)]


def read_deepspeed(
    config: str | os.PathLike[str] | Mapping[str, Any], optimizers: Collection[str]
) -> tuple[dict[str, Any], str | None]:
    """The strategy's fields, and a report of the keys that went into none."""
    if isinstance(config, Mapping):
        document = Entry("DeepSpeed config", "", dict(config))
    elif isinstance(config, str | os.PathLike):
        document = read_document(config, "DeepSpeed config")
    else:
        raise StrategyError(f"A {type(config).__name__} is not a DeepSpeed config. Give a JSON file's path, or a dict.")
    values = _Config(document)
    if not any(path.partition(".")[0] in _SECTIONS for path in values.values):
        document.fail(f"it has none of DeepSpeed's keys, such as {_ZERO} or train_batch_size. Check the path.")
    zero = _stage(values)
    accumulation = values.get("gradient_accumulation_steps")
    fields = {
        "zero": zero,
        "tp": values.degree("tensor_parallel.autotp_size", "tensor_parallel.tp_size", "tensor_parallel.tp.tp_size"),
        "pp": _pipeline_stages(values),
        "shard_size": _shard_size(values, zero),
        "bucket_mb": _bucket_mb(values),
        "precision": _precision(values),
        "optimizer": _optimizer(values, optimizers),
        "micro_batches": accumulation.whole(alternative=", or 'auto'") if accumulation else 1,
    }
    return fields | _offload(values, zero) | _recompute(values, fields["tp"] != 1), values.report()


def _stage(config: _Config) -> int | str:
    if _ZERO in config.values and config.values[_ZERO].value is True:  # The form from before there were stages.
        config.applied.add(_ZERO)
        config.values[_ZERO] = Entry(config.document.source, _ZERO, {})
        return 1
    stage = config.get(f"{_ZERO}.stage")
    return stage.whole(0, 3, ", or 'auto'") if stage else "auto" if config.is_auto(f"{_ZERO}.stage") else 0


def _pipeline_stages(config: _Config) -> int:
    stages = config.get("pipeline.stages")
    return stages.whole(alternative=", or 'auto'") if stages else 1


def _shard_size(config: _Config, zero: int | str) -> int | None:
    """DeepSpeed reads these at stage 3 only. MiCS confines all state to a group; hpZ leaves it sharded over all."""
    if zero not in (3, "auto"):
        return None
    if config.degree(hpz := f"{_ZERO}.zero_hpz_partition_size") > 1:
        config.applied.remove(hpz)
    size = config.degree(f"{_ZERO}.mics_shard_size")
    return size if size > 1 else None


def _bucket_mb(config: _Config) -> float | str:
    elements: dict[str, int | None] = {}
    paths = (f"{_ZERO}.reduce_bucket_size", f"{_ZERO}.allgather_bucket_size")
    for path in paths:
        entry = config.get(path)
        elements[path] = entry.whole(0, 10**13, " (it counts elements), or 'auto'") if entry else None
    if (count := config.first(elements, -1)) >= 0:
        return count * _GRADIENT_BYTES / 2**20
    for path in paths:
        config.is_auto(path)
    return "auto"


def _precision(config: _Config) -> str | None:
    enabled = {_PRECISIONS[name] for name in ("bf16", "bfloat16", "fp16") if config.flag(f"{name}.enabled")}
    if config.flag("torch_autocast.enabled"):
        dtype = config.get("torch_autocast.dtype")
        if dtype is None:
            config.applied.remove("torch_autocast.enabled")
        elif name := _PRECISIONS.get(dtype.word.removeprefix("torch.")):
            enabled.add(name)
        else:
            dtype.refuse("'bfloat16' or 'float16'")
    if len(enabled) > 1:
        config.document.fail("both bf16 and fp16 are enabled. Turn one off.")
    return next(iter(enabled), None)


def _optimizer(config: _Config, known: Collection[str]) -> str | None:
    kind = config.get("optimizer.type", applies=False)
    written = kind.word.removeprefix("fused").removeprefix("cpu") if kind else ""
    if (name := _OTHER_NAMES.get(written, written)) not in known:
        return None
    config.applied.add("optimizer.type")
    momentum = config.values.get("optimizer.params.momentum")
    return "sgd-momentum" if name == "sgd" and momentum and momentum.value and momentum.quantity()[0] != 0 else name


def _offload(config: _Config, zero: int | str) -> dict[str, Any]:
    """DeepSpeed offloads the optimizer from stage 1 and weights at stage 3. Of two tiers, the roomier one wins."""
    tiers: dict[str, str] = {}
    for section, old_keys, stages in (
        ("offload_optimizer", ("cpu_offload",), (1, 2, 3, "auto")),
        ("offload_param", ("cpu_offload_param", "cpu_offload_params"), (3, "auto")),
    ):
        asked = {f"{_ZERO}.{key}": "cpu" for key in old_keys if config.flag(f"{_ZERO}.{key}")}
        if device := config.get(path := f"{_ZERO}.{section}.device"):
            if device.word not in _TIERS:
                device.refuse("'cpu', 'nvme' or 'none'")
            if tier := _TIERS[device.word]:
                asked[path] = tier
        config.applied -= asked.keys()
        tiers |= asked if zero in stages else {}
    chosen = "disk" if "disk" in tiers.values() else next(iter(tiers.values()), None)
    served = [path for path, tier in tiers.items() if tier == chosen]
    config.applied.update(served)
    folder = None
    for path in (each.replace(".device", ".nvme_path") for each in served if chosen == "disk"):
        if entry := config.get(path, applies=False):
            if not isinstance(entry.value, str) or not entry.value.strip() or "\0" in entry.value:
                entry.refuse("the path of a folder")
            folder = folder or entry.value
            config.applied.update([path] if entry.value == folder else [])
    return {"offload": chosen, "offload_dir": folder}


def _recompute(config: _Config, has_tp: bool) -> dict[str, Any]:
    """The section only tunes the model's own checkpoints, so an option that is on shows that the job has them."""
    section = "activation_checkpointing"
    if section in config.values and config.values[section].value is True:
        config.applied.add(section)
        return {"recompute": "full"}
    options = ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
    on = [each for each in options if config.flag(f"{section}.{each}", applies=False)]
    if config.get(f"{section}.enabled") and not config.flag(f"{section}.enabled"):
        return {}
    fields: dict[str, Any] = {"recompute": "full"} if on or config.flag(f"{section}.enabled") else {}
    if has_tp and "partition_activations" in on:
        config.applied.add(f"{section}.partition_activations")
        fields["sequence_parallel"] = True
    return fields
