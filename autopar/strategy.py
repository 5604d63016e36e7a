"""What the user asks for. Every field is checked here, before anything is traced."""

import difflib
import fnmatch
import math
import numbers
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, Self

import torch

from autopar.cost_models.optimizers import OPTIMIZERS
from autopar.errors import StrategyError
from autopar.formats.deepspeed import read_deepspeed
from autopar.formats.documents import looks_like_path
from autopar.formats.plan import read_fields
from autopar.ir.pipeline import Timetable
from autopar.units import parse_bytes

PARTITIONS = ("auto", "construction", "use", "greedy", "even")
RECOMPUTE = ("auto", "none", "selective", "full")
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
COMPILERS = ("eager", "inductor")
CAPTURES = ("auto", "graph", "eager")
SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero_bubble")
OFFLOAD = ("cpu", "disk")
_OVERRIDABLE: dict[str, Collection[Any]] = {
    "zero": range(4),
    "recompute": RECOMPUTE,
    "offload": (None, *OFFLOAD),
    "tp": (1,),
}


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to parallelise. A field left at `"auto"` is chosen by the cost model."""

    dp: int | None = None
    """Data-parallel degree. By default, all the ranks left over."""
    tp: int = 1
    """Tensor-parallel degree. These ranks are neighbours, and take the same batch."""
    pp: int = 1
    """Pipeline degree, the outermost mesh axis. The ranks of one pipeline take the same batch."""
    cp: int = 1
    """Context-parallel degree. These ranks take the same batch and split its sequence."""
    ep: int = 1
    """Expert-parallel degree. It divides `dp`, and changes neither the number of ranks nor the batch."""
    zero: int | Literal["auto"] = "auto"
    """0 shards nothing, 1 optimizer state, 2 also gradients, 3 also weights."""
    shard_size: int | None = None
    """Shard inside groups of this many ranks and replicate across the groups. By default `dp` times `cp`."""
    partition: str = "auto"
    """`"construction"`, `"use"` and `"greedy"` keep tensors whole; `"even"` cuts them."""
    optimizer: str | None = None
    """What the cost model and the partition may assume, such as `"adamw"`. Unnamed, it is priced as Adam."""
    bucket_mb: float | Literal["auto"] = "auto"
    """MiB per collective. 0 is one collective per tensor."""
    sequence_parallel: bool | Literal["auto"] = "auto"
    """Whether norms, dropout and residuals run on a slice of the sequence. It is off where `tp` is 1."""
    recompute: str = "auto"
    """`"none"`; `"selective"` drops what is large and cheap; `"full"` keeps only block inputs; `"auto"` is the least
    that meets the budget."""
    memory_budget: int | str | None = None
    """Bytes per rank, or text such as `"40GiB"`. By default the device's free memory less a tenth."""
    precision: str | None = None
    """`"bf16"` or `"fp16"`, with fp32 master weights and gradient sums. By default the model's own."""
    offload: str | None = None
    """`"cpu"` or `"disk"`: where model state goes that `memory_budget` has no room for. Without a budget, all of it."""
    offload_dir: str | os.PathLike[str] | None = None
    """The folder for the files of `offload="disk"`. By default the system's temporary one."""
    micro_batches: int = 1
    """The pieces into which `train_step` cuts a batch."""
    schedule: str = "1f1b"
    """The order of the micro-batches in a pipeline: `"1f1b"`, `"gpipe"`, `"interleaved"` or `"zero_bubble"`."""
    virtual_stages: int | None = None
    """Stages per rank under the interleaved schedule, by default 2."""
    compiler: str = "eager"
    """`"inductor"` fuses what lies between the matrix products and the collectives."""
    capture: str = "auto"
    """`"auto"` runs a call eagerly where no graph can stand for it, `"graph"` refuses it, `"eager"` never traces."""
    skip_padding: bool = False
    """Whether to do no work for the positions that attention's mask hides. Outputs there are then zero."""
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """From an `fnmatch` pattern on module names to that module's `zero`, `recompute`, `offload` or `tp`. The last
    match wins."""

    def __new__(cls, *positional: Any, **given: Any) -> Self:
        if positional:
            raise StrategyError("Strategy takes keywords only, as in Strategy(zero=2).")
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            raise StrategyError(f"Strategy has no field {name!r}. {suggestion(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("dp", "shard_size", "virtual_stages"):
            value = getattr(self, name)
            self._require(name, value is None or (_is_integer(value) and value >= 1), "a whole number, 1 or more")
        self._require(
            "zero", self.zero == "auto" or (_is_integer(self.zero) and self.zero in range(4)), "0, 1, 2, 3 or 'auto'"
        )
        for name in ("tp", "pp", "cp", "ep", "micro_batches"):
            self._require(name, _is_integer(value := getattr(self, name)) and value >= 1, "a whole number, 1 or more")
        flag = self.sequence_parallel
        self._require("sequence_parallel", flag == "auto" or isinstance(flag, bool), "True, False or 'auto'")
        self._require("skip_padding", isinstance(self.skip_padding, bool), "True or False")
        self._require_one_of("partition", PARTITIONS)
        self._require_one_of("schedule", SCHEDULES)
        self._require_one_of("compiler", COMPILERS)
        if self.schedule != "interleaved":
            self._require("virtual_stages", self.virtual_stages in (None, 1), "it with schedule='interleaved'")
        if self.optimizer is not None:
            self._require_one_of("optimizer", OPTIMIZERS)
        size = self.bucket_mb
        is_size = isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < math.inf
        self._require("bucket_mb", size == "auto" or is_size, "a size in MiB, 0 or more, or 'auto'")
        self._require_one_of("recompute", RECOMPUTE)
        if self.precision is not None:
            self._require_one_of("precision", PRECISIONS)
        if self.memory_budget is not None:
            object.__setattr__(self, "memory_budget", parse_bytes(self.memory_budget, "memory_budget"))
        self._require("overrides", isinstance(self.overrides, Mapping), "a dict such as {'layers.0': {'zero': 3}}")
        object.__setattr__(
            self, "overrides", {key: self._override(key, value) for key, value in self.overrides.items()}
        )
        if self.offload is not None:
            self._require_one_of("offload", OFFLOAD)
        if self.offload_dir is not None:
            folder = os.fspath(self.offload_dir) if isinstance(self.offload_dir, os.PathLike) else self.offload_dir
            self._require("offload_dir", isinstance(folder, str) and folder != "" and "\0" not in folder, "a path")
            self._require("offload_dir", "disk" in offload_tiers(self), "it with offload='disk'")
            object.__setattr__(self, "offload_dir", folder)
        self._require_one_of("capture", CAPTURES)
        if self.capture == "eager":
            recomputes = {self.recompute, *(each.get("recompute", "auto") for each in self.overrides.values())}
            of_graphs = {"recompute": not recomputes <= {"auto", "none"}, "compiler": self.compiler != "eager"}
            of_graphs["skip_padding"] = self.skip_padding
            for name in [*_splitting_fields(self), *(name for name, is_set in of_graphs.items() if is_set)]:
                raise StrategyError(f"{name} works on a graph, and capture='eager' makes none. Leave out one of them.")

    @classmethod
    def from_deepspeed(cls, path: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """The strategy in a DeepSpeed JSON config, or in its dict. One warning names every key that is not applied."""
        given, report = read_deepspeed(path, OPTIMIZERS)
        strategy = cls(**given)
        if report:
            warnings.warn(report, stacklevel=2)
        return strategy

    def _override(self, pattern: Any, settings: Any) -> dict[str, Any]:
        if not isinstance(pattern, str) or not isinstance(settings, Mapping):
            raise StrategyError(
                f"overrides maps a pattern to a dict such as {{'zero': 3}}, not {pattern!r} to {settings!r}."
            )
        for name, value in settings.items():
            if name not in _OVERRIDABLE:
                raise StrategyError(
                    f"overrides[{pattern!r}] cannot set {name!r}. {suggestion(str(name), _OVERRIDABLE)}"
                )
            allowed = dict.fromkeys((*_OVERRIDABLE[name], *([self.tp] if name == "tp" else [])))
            if not (_is_integer(value) or isinstance(value, str | None)) or value not in allowed:
                raise StrategyError(
                    f"overrides[{pattern!r}] has {name}={value!r}. Use one of {', '.join(map(repr, allowed))}."
                )
        return dict(settings)

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise StrategyError(f"{name}={getattr(self, name)!r} is not valid. Use {expected}.")

    def _require_one_of(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        if not isinstance(value, str) or value.lower() not in choices:
            raise StrategyError(f"{name}={value!r} is not valid. {suggestion(str(value), choices)}")
        object.__setattr__(self, name, value.lower())

    def __repr__(self) -> str:
        given = (each for each in fields(self) if getattr(self, each.name) != getattr(_DEFAULT, each.name))
        return f"Strategy({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in given)})"


class Planned(Protocol):
    """A plan, or anything else that carries a strategy."""

    @property
    def strategy(self) -> Strategy: ...


def _splitting_fields(strategy: Strategy) -> list[str]:
    degrees = [name for name in ("tp", "pp", "cp", "ep") if getattr(strategy, name) > 1]
    return degrees + ["partition"] * (strategy.partition == "use")


def graph_needed_by(strategy: Strategy) -> str:
    """Why no call may run eagerly, as a sentence. Empty if one may."""
    for name in (*_splitting_fields(strategy), *(["capture"] if strategy.capture == "graph" else [])):
        return f"{name}={getattr(strategy, name)!r} needs a graph. Without that setting, such a call runs eagerly."
    return ""


def compute_dtype(strategy: Strategy) -> torch.dtype | None:
    return PRECISIONS.get(strategy.precision or "")


def offload_tiers(strategy: Strategy) -> set[str]:
    """Those that the strategy or any of its overrides names."""
    named = (strategy.offload, *(each.get("offload") for each in strategy.overrides.values()))
    return {each for each in named if each}


def timetable(strategy: Strategy, micro_batches: int | None = None) -> Timetable:
    turns = (strategy.virtual_stages or 2) if strategy.schedule == "interleaved" and strategy.pp > 1 else 1
    kind = strategy.schedule if strategy.pp > 1 else "1f1b"
    return Timetable(kind, strategy.pp, turns, micro_batches or strategy.micro_batches)


def setting(strategy: Strategy, name: str, module: str) -> tuple[Any, str | None]:
    """A field's value inside `module`, and the outermost module that an override gives that value to, if any."""
    if not strategy.overrides:
        return getattr(strategy, name), None
    parts = module.split(".")
    scopes = [".".join(parts[: count + 1]) for count in range(len(parts) if module else 0)]
    for pattern, settings in reversed(list(strategy.overrides.items())):
        if name in settings and (pattern in scopes or "*" in pattern or "?" in pattern or "[" in pattern):
            for scope in scopes:
                if fnmatch.fnmatchcase(scope, pattern):
                    return settings[name], scope
    return getattr(strategy, name), None


def check_overrides(strategy: Strategy, model: torch.nn.Module) -> None:
    modules = [name for name, _ in model.named_modules()]
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name:
            for key in ("zero", "tp", "offload"):
                value, scope = setting(strategy, key, name.rpartition(".")[0])
                if scope is not None and value != setting(strategy, key, first.rpartition(".")[0])[0]:
                    raise StrategyError(
                        f"overrides set {key}={value} for {name}, which is tied to {first}. Set it for both."
                    )
    for pattern in strategy.overrides:
        if not any(name and fnmatch.fnmatchcase(name, pattern) for name in modules):
            near = difflib.get_close_matches(pattern, [name for name in modules if name], n=4, cutoff=0)
            raise StrategyError(f"overrides[{pattern!r}] matches no module. The nearest names are: {', '.join(near)}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def suggestion(given: str, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(given.lower(), choices, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from {', '.join(choices)}."


def read_strategy(path: str | os.PathLike[str]) -> Strategy:
    """The strategy in a plan file."""
    given = read_fields(path, [each.name for each in fields(Strategy)], _OVERRIDABLE)
    try:
        return Strategy(**given)
    except StrategyError as error:
        raise StrategyError(f"Plan file {os.fspath(path)!r}: {error}") from None


def as_strategy(strategy: Any) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if isinstance(strategy, Mapping):
        return Strategy(**{str(name): value for name, value in strategy.items()})
    if isinstance(strategy, str) and strategy == "auto":
        return Strategy()
    if looks_like_path(strategy) or (isinstance(strategy, str) and os.path.isfile(strategy)):
        return read_strategy(strategy)
    if isinstance(planned := getattr(strategy, "strategy", None), Strategy):
        return planned
    raise StrategyError(
        f"{strategy!r} is not a strategy. Give 'auto', an autopar.Strategy, a dict of its fields, a plan or the path "
        "of a plan file."
    )


_DEFAULT = Strategy()
