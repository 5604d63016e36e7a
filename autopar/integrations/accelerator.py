"""Accelerate's `Accelerator` over compiled models. The ranks of one replica take one batch, and count once."""

import logging
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import accelerate
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import nn
from torch.utils.data import DataLoader

from autopar.integrations import saved_state
from autopar.integrations.prepared import Job, PreparedModule
from autopar.integrations.replicas import Replicas
from autopar.integrations.settings import check_environment, launched_ranks, refuse, with_compiler, with_precision
from autopar.integrations.trl import call_with_fused_head, wants_fused_head
from autopar.module.parallel_module import ParallelModule, full_state_dict
from autopar.runtime.comm.joining import DEFAULT_TIMEOUT_SECONDS
from autopar.runtime.comm.meeting import meet
from autopar.runtime.state.sharded_tensor import WAYS_TO_SAVE, ShardedTensor
from autopar.strategy import Strategy, as_strategy
from autopar.transformers_private import is_prepared

_PLUGINS = {
    "deepspeed_plugin": "Pass strategy=autopar.Strategy.from_deepspeed(path) instead.",
    "deepspeed_plugins": "Pass strategy=autopar.Strategy.from_deepspeed(path) instead.",
    "fsdp_plugin": "Pass strategy=autopar.Strategy(zero=3) instead.",
    "megatron_lm_plugin": "Set the strategy's tp and pp instead.",
    "torch_tp_plugin": "Set the strategy's tp instead.",
    "parallelism_config": "Set the strategy's dp, tp and shard_size instead.",
}


class AcceleratedModule(PreparedModule):
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if wants_fused_head(kwargs):
            return self._widened(call_with_fused_head(self, args, kwargs))
        return self._widened(super()._forward(args, kwargs))

    def _widened(self, output: Any) -> Any:
        """Losses and metrics expect fp32, as accelerate gives it. Split logits are not gathered for nothing."""
        has_loss, job = getattr(output, "loss", None) is not None, self._job
        is_left = not job.strategy.precision or (self.training and has_loss and job.replicas.ranks_each > 1)
        return output if is_left else convert_to_fp32(output)


class Accelerator(accelerate.Accelerator):
    """Takes the plain Accelerator's arguments, and `strategy` and `example_inputs` as `autopar.compile` does.

    `prepare` compiles each model. If the strategy needs example inputs and has none, the model's first call does.
    """

    scaler: Any
    _models: list[Any]
    _optimizers: list[Any]

    def __init__(self, *args: Any, strategy: Any = "auto", example_inputs: Any = None, **options: Any) -> None:
        wanted = as_strategy(strategy)
        check_environment()
        for name, advice in _PLUGINS.items():
            refuse(options.get(name), f"{name} conflicts with autopar. Leave it out. {advice}")
        if launched_ranks() > 1 and not torch.cuda.is_available() and not args:
            options = {"cpu": True} | options  # Otherwise each rank would take itself for the only one.
        super().__init__(*args, **options)
        dynamo = self.state.dynamo_plugin
        wanted = with_precision(wanted, self.mixed_precision, "The Accelerator")
        wanted = with_compiler(wanted, dynamo.backend.value.lower(), dynamo.mode)
        if wanted.pp > 1 and wanted.micro_batches == 1:
            wanted = replace(wanted, micro_batches=self.gradient_accumulation_steps)
        self._strategy, self._example_inputs = wanted, example_inputs
        self._replicas = Replicas(wanted, self.process_index, self._checked_ranks())
        self._prepared: list[weakref.ref[AcceleratedModule]] = []
        timeout = self.init_handler and self.init_handler.timeout
        self._timeout_seconds = timeout.total_seconds() if timeout else DEFAULT_TIMEOUT_SECONDS
        refuse(
            self._replicas.ranks_each > 1 and self.dispatch_batches,
            "dispatch_batches gives each rank its own batch, but the ranks of a replica share one. Leave it out.",
        )
        if wanted.precision == "fp16" and self.scaler is None:
            scaling = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.scaler = torch.amp.GradScaler(self.device.type, **scaling)

    def _checked_ranks(self) -> int:
        refuse(
            launched_ranks() != self.num_processes,
            f"The job has {launched_ranks()} ranks, but the Accelerator sees {self.num_processes}. Launch with "
            "torchrun or accelerate launch, and on CPUs pass cpu=True.",
        )
        refuse(
            self.ddp_handler and self.ddp_handler.comm_hook.value != "no",
            "A comm_hook belongs to DDP, which autopar replaces. Leave it out.",
        )
        return self.num_processes

    @property
    def dp_rank(self) -> int:
        return self._replicas.dp_rank

    @property
    def dp_size(self) -> int:
        """How many different batches the job takes at once. Under `tp`, `cp` or `pp` that is below `num_processes`."""
        return self._replicas.dp_size

    def _alive(self) -> list[AcceleratedModule]:
        return [model for model in (each() for each in self._prepared) if model is not None]

    def _wrapped(self, model: nn.Module, strategy: Strategy) -> AcceleratedModule:
        """Not yet compiled, unless `model` is."""
        if isinstance(model, ParallelModule):
            strategy = with_precision(model.strategy, strategy.precision, "The Accelerator", is_compiled=True)
            dynamo = self.state.dynamo_plugin
            with_compiler(strategy, dynamo.backend.value.lower(), dynamo.mode, is_compiled=True)
            refuse(
                strategy.precision == "fp16" and self.scaler is None,
                "This model is compiled for fp16, whose loss must be scaled. Give the Accelerator that precision too: "
                "strategy={'precision': 'fp16'}.",
            )
        job = Job(strategy, self._replicas, self.device, self._timeout_seconds, self._rebind_optimizers)
        self._prepared.append(weakref.ref(prepared := AcceleratedModule(model, job)))
        return prepared

    def _rebind_optimizers(self, model: PreparedModule) -> None:
        for optimizer in self._optimizers:
            model._rebind(optimizer)

    def prepare(self, *args: Any, **options: Any) -> Any:
        self._replicas.share_randomness(self.device)
        return super().prepare(*args, **options)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        original = self.unwrap_model(model)
        prepared = next((each for each in self._alive() if each._engine.model is original), None)
        if prepared is None:
            is_first, prepared = not self._prepared, self._wrapped(model, self._strategy)
            prepared._compile_if_possible(self._example_inputs if is_first else None)
        if prepared not in self._models:
            self._models.append(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        for model in self._alive():
            model._rebind(optimizer)
        # Moving the state to the device would undo offload.
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        is_per_process = self.step_scheduler_with_optimizer and not self.split_batches
        if self._replicas.ranks_each == 1 or prepared is scheduler or not is_per_process:
            return prepared
        if self.is_main_process:
            logging.getLogger("autopar").warning(
                "autopar: each step moves the scheduler on by accelerator.dp_size=%d, not by num_processes=%d. If its "
                "length is a multiple of num_processes, use dp_size there.",
                *(self.dp_size, self.num_processes),
            )
        self._schedulers[-1] = _Scheduler(scheduler, prepared.optimizers, self.dp_size)
        return self._schedulers[-1]

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> DataLoader:
        if self._replicas.ranks_each == 1 or is_prepared(data_loader):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            # A collator that masks at random must give the whole replica one batch.
            data_loader.worker_init_fn = partial(seeding, rank=self.dp_rank)
        prepared = prepare_data_loader(
            data_loader,
            self.device,
            num_processes=self.dp_size,
            process_index=self.dp_rank,
            split_batches=self.split_batches,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            rng_types=self.rng_types.copy(),
            dispatch_batches=False,
            even_batches=self.even_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        self._dataloaders.append(prepared)
        return prepared

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """The original module, over the sharded parameters. Its `generate` and `save_pretrained` know of them."""
        original = model._engine.model if isinstance(model, ParallelModule) else model
        return super().unwrap_model(original, *args, **kwargs)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with super().no_sync(next((each for each in self._alive() if each._engine.model is model), model)):
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        refuse(
            self.dp_size > 1 and not (self.even_batches if even_batches is None else even_batches),
            "All ranks must take equally many steps, and there is no DDP to join. Use even_batches=True.",
        )
        return ExitStack()

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for model in self._alive():
                stack.enter_context(model._in_backward(loss))
            super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The base class does so only for a scaler of its own making."""
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if self.scaler is not None:
            for each in self._optimizers if optimizer is None else given:
                self.scaler.unscale_(getattr(each, "optimizer", each))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        return super().clip_grad_norm_(self._current(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        super().clip_grad_value_(self._current(parameters), clip_value)

    def _current(self, parameters: Any) -> list[torch.Tensor]:
        """Scripts list the parameters to clip before `prepare`."""
        current = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for model in self._alive():
            current = [model._successors.get(each, each) for each in current]
        return current

    def gather(self, tensor: Any) -> Any:
        def once_per_replica(rows: torch.Tensor) -> torch.Tensor:
            by_rank = rows.unflatten(0, (self.num_processes, len(rows) // self.num_processes))
            return by_rank[self._replicas.first_ranks].flatten(0, 1)

        gathered = super().gather(tensor)
        return gathered if self._replicas.ranks_each == 1 else recursively_apply(once_per_replica, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_repeat = use_gather_object and not self._replicas.is_first
        return super().gather_for_metrics([] if is_repeat else input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        is_repeat = reduction == "sum" and not self._replicas.is_first
        return super().reduce(recursively_apply(torch.zeros_like, tensor) if is_repeat else tensor, reduction, scale)

    def check_trigger(self) -> bool:
        """Any rank may have set it, and not only a replica's first."""
        flag = torch.tensor(0, device=self.device) if self.flag_tensor is None else self.flag_tensor
        self.flag_tensor: torch.Tensor | None = super().reduce(flag)
        return super().check_trigger()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Where weights are sharded, all ranks call this and each gets whole copies on the CPU."""
        original = self.unwrap_model(model)
        for prepared in (each for each in self._alive() if each._engine.model is original):
            if any(isinstance(each, ShardedTensor) for each in prepared.parameters()):
                meet(prepared._engine.world, "in get_state_dict", WAYS_TO_SAVE)
                return OrderedDict(full_state_dict(prepared))  # Accelerate looks for ties in this type only.
        return super().get_state_dict(model, unwrap)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Any:
        """Each rank writes its own part of the models and optimizers. The rest is Accelerate's own."""
        models, optimizers = self._models, self._optimizers
        # A hook is promised whole weights, and may write them in a format of its own.
        shares = None if self._save_model_state_pre_hook else saved_state.shares(models, optimizers)
        try:
            if shares:
                self._models, self._optimizers = [], []
            folder = super().save_state(output_dir, safe_serialization, **options)
        finally:
            self._models, self._optimizers = models, optimizers
        if shares:
            saved_state.save(folder, shares)
        elif self.is_main_process:
            saved_state.remove(folder)
        self.wait_for_everyone()
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        optimizers, self._optimizers = self._optimizers, list(self._optimizers)
        try:
            # The last hook takes from the two lists what it has loaded, and Accelerate loads what is left.
            with self.register_load_state_pre_hook(partial(saved_state.load, self._optimizers, options)):
                super().load_state(input_dir, load_kwargs, **options)
        finally:
            self._optimizers = optimizers
        self._replicas.share_randomness(self.device)


class _Scheduler(AcceleratedScheduler):
    """The base class moves on once for each process, on the grounds that each has taken a batch."""

    def __init__(self, scheduler: Any, optimizers: Any, dp_size: int) -> None:
        super().__init__(scheduler, optimizers, split_batches=True)
        self._dp_size = dp_size

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_due = self.gradient_state.sync_gradients
        for _ in range(self._dp_size if is_due else 1):
            if not is_due or self.scheduler._step_count <= getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
