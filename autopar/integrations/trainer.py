"""Any Trainer of transformers on a compiled model.

As with DDP, `model` stays the original module and `model_wrapped` is what runs. The loop is the Trainer's own.
An adapted class has two more bases: `_Outermost` sees what the user passes, and `_Innermost` what the subclass has made
of it.

    adapt(SFTTrainer) -> _Outermost -> SFTTrainer -> _Innermost -> transformers.Trainer
"""

import fnmatch
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from autopar.errors import AutoparError
from autopar.integrations.accelerator import AcceleratedModule, Accelerator
from autopar.integrations.arguments import reconciled, with_optimizer
from autopar.integrations.deepspeed import DeepSpeedConfig, without_deepspeed
from autopar.integrations.replicas import same_randomness_afterwards
from autopar.integrations.routes import Route
from autopar.integrations.settings import refuse
from autopar.integrations.trainer_files import TrainerFiles
from autopar.module.parallel_module import ParallelModule
from autopar.strategy import Strategy, as_strategy
from autopar.transformers_private import same_checkpointing_afterwards


@cache
def adapt(cls: Any) -> Any:
    """A subclass of `cls`, which is `transformers.Trainer` or derives from it, that trains a compiled model.

    It takes the arguments of `cls`, and `strategy` and `example_inputs` as `autopar.compile` does. The model is
    compiled when it is first needed. For the other options of `compile`, pass a compiled model instead.
    """
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise AutoparError(
            f"adapt takes transformers.Trainer or a subclass of it, not {cls!r}. Write adapt(cls)(model, args, ...)."
        )
    if issubclass(cls, _Innermost):
        return cls
    bases = (_Outermost, _Innermost) if cls is transformers.Trainer else (_Outermost, cls, _Innermost)
    return type(cls.__name__, bases, {"__doc__": cls.__doc__, "__module__": __name__})


class _TrainerAccelerator(Accelerator):
    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """A reference or reward model is sharded too. It may lack the modules that an override names."""
        strategy, names = self._strategy, [name for name, _ in model.named_modules()]
        overrides = {key: each for key, each in strategy.overrides.items() if fnmatch.filter(names, key)}
        self._strategy: Strategy = replace(strategy, overrides=overrides)
        try:
            return super().prepare_model(model, *args, **kwargs)
        finally:
            self._strategy = strategy


@contextmanager
def _stepping(prepared: AcceleratedModule) -> Iterator[None]:
    """A subclass may call `self.model`, as DPO does for its reference when the policy has adapters."""
    with prepared._routes.added([Route(prepared._engine.model, prepared)]):
        yield


class _Outermost:
    model: Any
    _prepared: AcceleratedModule | None
    _parallel_model: Callable[[], AcceleratedModule]
    _check_model: Callable[[], None]

    def __init__(self, *args: Any, strategy: Any = None, example_inputs: Any = None, **options: Any) -> None:
        self._prepared, self._example_inputs = None, example_inputs
        self._given: ParallelModule | None = None
        self._deepspeed: DeepSpeedConfig | None = None

        def for_subclass(name: int | str, value: Any) -> Any:
            if name in (0, "model") and isinstance(value, ParallelModule):
                self._given = value
                return value._engine.model
            if isinstance(value, transformers.TrainingArguments) and value.deepspeed:
                self._deepspeed = DeepSpeedConfig.read(value.deepspeed)
                return without_deepspeed(value)
            return value

        args = tuple(for_subclass(*each) for each in enumerate(args))
        options = {name: for_subclass(name, value) for name, value in options.items()}
        if self._given is not None and (strategy is not None or example_inputs is not None):
            raise AutoparError("This model is compiled already. Leave strategy and example_inputs out.")
        refuse(
            self._deepspeed and (strategy is not None or self._given is not None),
            "Both the deepspeed config and a strategy, or a compiled model, say how to shard. Keep one; "
            "autopar.Strategy.from_deepspeed(path) makes a strategy of the config.",
        )
        self._wanted = as_strategy(strategy or "auto") if self._given is None else self._given.strategy
        super().__init__(*args, **options)
        self._check_model()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with _stepping(self._parallel_model()):
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with _stepping(self._parallel_model()):
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """TRL turns checkpointing off for its reference, and on again."""
        with same_checkpointing_afterwards(self.model):
            return super().compute_loss(*args, **kwargs)  # type: ignore[misc]

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """A method of TRL's preference trainers, which may call it ahead of training."""
        with _stepping(self._parallel_model()), same_checkpointing_afterwards(self.model):
            return super().compute_ref_log_probs(*args, **kwargs)  # type: ignore[misc]


class _Innermost(TrainerFiles):
    accelerator: _TrainerAccelerator
    optimizer: Any
    lr_scheduler: Any
    _prepared: AcceleratedModule | None

    def _build_accelerator_args(self, **given: Any) -> dict[str, Any]:
        self._accelerator_options: dict[str, Any] = super()._build_accelerator_args(**given)
        return self._accelerator_options

    def create_accelerator_and_postprocess(self) -> None:
        wanted = self._deepspeed.strategy(self.args) if self._deepspeed else self._wanted
        self._strategy = reconciled(wanted, self.args, self._given is not None)
        super().create_accelerator_and_postprocess()
        self.accelerator = _TrainerAccelerator(
            strategy=self._strategy, cpu=self.args.use_cpu, **self._accelerator_options
        )
        self.accelerator._timeout_seconds = self.args.ddp_timeout
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _check_model(self) -> None:
        if self.is_model_parallel or super().get_tp_size() > 1:
            raise AutoparError(
                "transformers has spread this model over devices. Load it without device_map or tp_plan."
            )
        if any(hasattr(each, "ds_id") for each in self.model.parameters()):
            raise AutoparError(
                "DeepSpeed has partitioned this model while it was loaded. Load it before making TrainingArguments."
            )
        if self._given is not None:
            self._parallel_model()

    def _parallel_model(self, loader: DataLoader | None = None) -> AcceleratedModule:
        """Compiled late, since `train` first changes the model: `model_init`, checkpointing, NEFTune."""
        if self._prepared is None or self._prepared._engine.model is not self.model:
            is_given = self._given is not None and self._given._engine.model is self.model
            self._prepared = self.accelerator._wrapped(self._given if is_given else self.model, self._priced())
        prepared = self._prepared
        if prepared._compiled is None:
            modes = {module: module.training for module in self.model.modules()}
            self.model.train()
            try:
                self._compile(prepared, loader)
            finally:
                for module, mode in modes.items():
                    module.training = mode
        if self.optimizer is not None and self.model_wrapped is not prepared:
            prepared._rebind(self.optimizer)
        self.model_wrapped: nn.Module = prepared
        return prepared

    def _priced(self) -> Strategy:
        """With the optimizer's name, if the Trainer makes it from its arguments."""
        is_custom = type(self).create_optimizer is not _Innermost.create_optimizer or self._deepspeed
        is_given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        return self._strategy if is_custom or is_given else with_optimizer(self._strategy, self.args)

    def _compile(self, prepared: AcceleratedModule, loader: Any) -> None:
        """If the strategy needs an example, it is the call that `compute_loss` makes for the first batch."""
        prepared._compile_if_possible(self._example_inputs)
        if prepared._compiled is not None:
            return
        with same_randomness_afterwards(self.args.device):
            loader = self.get_train_dataloader() if self.train_dataset is not None else loader
            batch = None if loader is None else next(iter(getattr(loader, "base_dataloader", loader)), None)
        if batch is None:
            raise AutoparError("This strategy needs a batch to trace. Give the Trainer a dataset or example_inputs.")
        count = self._get_num_items_in_batch([batch], self.args.device)
        with _stepping(prepared):
            call = prepared._first_call(
                lambda: self.compute_loss(prepared, self._prepare_inputs(batch), num_items_in_batch=count)
            )
        if call is None:
            raise AutoparError("compute_loss never calls the model, so there is no graph to split. Use zero= alone.")
        prepared._compile_for(call)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`compile` moves only this rank's part there."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self._parallel_model(dataloader)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        trained = [each for each in self._parallel_model().parameters() if each.requires_grad]
        if self.optimizer is None and self._deepspeed and "optimizer" in self._deepspeed.values:
            self.optimizer = self._deepspeed.optimizer(self.args, trained)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._deepspeed and "scheduler" in self._deepspeed.values:
            self.lr_scheduler = self._deepspeed.scheduler(self.args, optimizer or self.optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        self._parallel_model(dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """The plain Trainer's loss needs no other rank, so a pipeline computes it on its last stage, in one run."""
        prepared = self._parallel_model()
        if prepared._replay is None or self.compute_loss_func is not None or _has_own_step(type(self)):
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        inputs = self._prepare_inputs(inputs)
        is_summed = getattr(self, "loss_is_scaled_for_ga", None)
        if is_summed is None:
            is_summed = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        divisor = 1 if is_summed else self.current_gradient_accumulation_steps

        def loss_with(forward: Callable[..., Any]) -> torch.Tensor:
            with prepared._routes.added([Route(self.model, forward)]):
                return self.compute_loss(self.model, dict(inputs), num_items_in_batch=num_items_in_batch) / divisor

        call = prepared._first_call(partial(loss_with, prepared))
        assert call
        prepared._replay.add(call, lambda output: loss_with(lambda **_: prepared._widened(output)))
        total = prepared._run_pipeline(self.accelerator.scaler)
        return torch.zeros((), device=self.args.device) if total is None else total

    def get_tp_size(self) -> int:
        """The Trainer takes it for the number of ranks that share a batch."""
        return self.accelerator._replicas.ranks_each

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The base class divides by that number, but our accelerator has counted each replica once already."""
        count = super()._get_num_items_in_batch(batch_samples, device)
        return (count * self.get_tp_size()).round() if torch.is_tensor(count) else count

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return super().floating_point_ops(inputs) / self.get_tp_size()


def _has_own_step(kind: type) -> bool:
    """Its loss may talk to other ranks, and it may read what `training_step` returns."""
    subclasses = (each for each in kind.__mro__ if each not in (_Outermost, _Innermost, transformers.Trainer))
    return any(vars(each).keys() & {"training_step", "compute_loss"} for each in subclasses)


Trainer = adapt(transformers.Trainer)
