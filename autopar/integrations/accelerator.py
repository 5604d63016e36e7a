"""The Trainer's accelerator for a compiled model: the ranks of one tensor-parallel group count as one process."""

from functools import partial
from typing import Any

import accelerate
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader

from autopar.module.parallel_module import ParallelModule
from autopar.transformers_private import is_prepared


class Accelerator(accelerate.Accelerator):
    scaler: Any

    def __init__(self, tp: int, precision: str | None, **options: Any) -> None:
        super().__init__(**options)
        self._tp = tp
        if precision == "fp16" and self.scaler is None:
            self.scaler = torch.amp.GradScaler(self.device.type)

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> DataLoader:
        if self._tp == 1 or is_prepared(data_loader):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        dp_rank, seeding = self.process_index // self._tp, data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            # A collator that masks at random must give the whole group one batch.
            data_loader.worker_init_fn = partial(seeding, rank=dp_rank)
        prepared = prepare_data_loader(
            data_loader,
            self.device,
            num_processes=self.num_processes // self._tp,
            process_index=dp_rank,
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

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        """Moving the state to the device would undo offload."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def unwrap_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """The Trainer goes by the model's class, as when it decides whether label smoothing shifts the labels."""
        original = model._engine.model if isinstance(model, ParallelModule) else model
        return super().unwrap_model(original, *args, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The base class does so only for a scaler of its own making."""
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if self.scaler is not None:
            for each in self._optimizers if optimizer is None else given:
                self.scaler.unscale_(getattr(each, "optimizer", each))

    def gather(self, tensor: Any) -> Any:
        def once_per_group(rows: torch.Tensor) -> torch.Tensor:
            groups = self.num_processes // self._tp
            return rows.unflatten(0, (groups, self._tp, len(rows) // self.num_processes))[:, 0].flatten(0, 1)

        gathered = super().gather(tensor)
        return gathered if self._tp == 1 else recursively_apply(once_per_group, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_repeat = use_gather_object and self.process_index % self._tp
        return super().gather_for_metrics([] if is_repeat else input_data, use_gather_object)
