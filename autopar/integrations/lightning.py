"""A Lightning strategy that compiles the `LightningModule`. Launching and the process group are those of its DDP.

A step's own Python, with its logging and its metrics, runs as it is. The graphs begin where it calls the module's
`forward`, or one of its larger children.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from autopar.checkpoint import full_optimizer_state_dict
from autopar.errors import AutoparError
from autopar.integrations.prepared import Job, PreparedModule
from autopar.integrations.replicas import Replicas
from autopar.integrations.routes import Route
from autopar.integrations.settings import refuse, with_accumulation, with_precision
from autopar.module.parallel_module import full_state_dict
from autopar.runtime.comm.joining import DEFAULT_TIMEOUT_SECONDS
from autopar.strategy import as_strategy

_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_PLAIN = ("32-true", "64-true", "bf16-true", "16-true")
_LEAST_SHARE = 0.1
"""Of the parameters, for a child to get a graph. Each graph takes part in all of the model's collectives."""


class _Compiled:
    """Kept on the module, so that a later Trainer finds it. A copy or a pickle of the module goes without."""

    NAME = "_autopar"

    def __init__(self, model: PreparedModule | None = None) -> None:
        self.model = model

    def __reduce__(self) -> Any:
        return _Compiled, ()


class LightningStrategy(DDPStrategy):
    """For `lightning.Trainer(strategy=...)`. The arguments are those of `autopar.compile`.

    `example_inputs` are arguments of the module's `forward`. If the strategy needs them and has none, the first step's
    first call serves.
    """

    strategy_name = "autopar"
    model: Any
    precision_plugin: Any

    def __init__(
        self, strategy: Any = "auto", *, example_inputs: Any = None, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        super().__init__(timeout=timedelta(seconds=timeout))
        self._wanted, self._example_inputs, self._timeout_seconds = as_strategy(strategy), example_inputs, timeout
        self._replica_group: Any = None

    @property
    def _replicas(self) -> Replicas:
        return Replicas(self._wanted, self.global_rank, self.world_size)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._replicas.dp_size, "rank": self._replicas.dp_rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        """Lightning would seed the workers by global rank, and the ranks of a replica must augment alike."""
        if os.environ.get("PL_SEED_WORKERS") == "1" and getattr(dataloader, "worker_init_fn", True) is None:
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=self._replicas.dp_rank)
        return dataloader

    def setup_environment(self) -> None:
        super().setup_environment()
        replicas = self._replicas
        replicas.share_randomness(self.root_device)
        self._replica_group = replicas.new_group() if replicas.ranks_each > 1 else None

    def setup(self, trainer: pl.Trainer) -> None:
        self.accelerator.setup(trainer)
        self._reset_optimizers_and_schedulers()
        module: nn.Module = self.lightning_module
        job = self._job(trainer)
        earlier = vars(module).get(_Compiled.NAME, _Compiled()).model
        if earlier is not None and earlier._compiled is not None:
            refuse(
                replace(earlier._job.strategy, micro_batches=1) != replace(job.strategy, micro_batches=1),
                f"An earlier Trainer has compiled this module with {earlier._job.strategy}, and it stays so. Use that "
                "strategy and precision again, or load a new module from a checkpoint.",
            )
            self.model = earlier
        else:
            if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            self.model = PreparedModule(module, job)
            vars(module)[_Compiled.NAME] = _Compiled(self.model)
            self.model_to_device()
            self.model._compile_if_possible(self._example_inputs)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _job(self, trainer: pl.Trainer) -> Job:
        asked = self.precision_plugin.precision
        strategy = with_precision(self._wanted, None if asked in _PLAIN else _MIXED.get(asked, asked), "The Trainer")
        if strategy.precision and asked not in _MIXED:
            refuse(asked != "32-true", f"The Trainer's precision={asked!r} conflicts with the strategy's. Keep one.")
            name = next(name for name, each in _MIXED.items() if each == strategy.precision)
            self.precision_plugin = MixedPrecision(name, self.root_device.type)
        strategy = with_accumulation(strategy, trainer.accumulate_grad_batches, "accumulate_grad_batches")
        return Job(strategy, self._replicas, self.root_device, self._timeout_seconds, self._rebind_optimizers)

    def _rebind_optimizers(self, model: PreparedModule) -> None:
        for optimizer in self.optimizers:
            model._rebind(optimizer)

    def model_to_device(self) -> None:
        """`compile` moves only this rank's part of the weights. Metrics have state of their own, and no weights."""
        _update_properties(self.lightning_module, device=self.root_device)
        for module in self.lightning_module.modules():
            if next(module.parameters(), None) is None:
                module.to(self.root_device)

    def _routes(self) -> Iterator[Route]:
        module, model = self.lightning_module, self.model
        least = _LEAST_SHARE * _size(module)
        if type(module).forward is not pl.LightningModule.forward:
            yield Route(module, partial(model._call_part, ""), "forward")
        for name, child in module.named_children():
            if _size(child) >= least and type(child).forward is not nn.Module.forward:
                yield Route(child, partial(model._call_part, name))

    def _step(self, name: str, context: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        model = self.model

        def step() -> Any:
            with context(), model._routes.added(self._routes()):
                return getattr(self.lightning_module, name)(*args, **kwargs)

        result = model._compiling(step) if model._compiled is None else step()
        if model._compiled is None:
            raise AutoparError(
                f"{name} calls neither the module's forward nor a child with a tenth of its parameters, so there "
                "is no graph to split. Move the computation into forward, and call self(...)."
            )
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training_step", self.precision_plugin.train_step_context, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", self.precision_plugin.val_step_context, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", self.precision_plugin.test_step_context, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", self.precision_plugin.predict_step_context, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync():
            yield

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in the base class, but a pipeline's gradients are there before the hooks that follow backward."""
        module, plugin = self.lightning_module, self.precision_plugin
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self.model._in_backward(closure_loss):
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if self.model._compiled is None:
            # The closure compiles the model, and the step must begin with the parameters that come of it.
            result = closure()
            return super().optimizer_step(optimizer, lambda: result, *args, **kwargs)
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(tensor, self._group(group), reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return super().all_gather(tensor, self._group(group), sync_grads)

    def _group(self, given: Any) -> Any:
        """Logged sums and gathered values count each replica once."""
        return self._replica_group if given in (None, torch.distributed.group.WORLD) else given

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    def _is_compiled(self) -> bool:
        return isinstance(self.model, PreparedModule) and self.model._compiled is not None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Whole on rank 0, which writes the file, so that it loads under any strategy and without autopar."""
        if not self._is_compiled():
            return super().lightning_module_state_dict()
        whole = full_state_dict(self.model, rank0_only=True)
        # `on_save_checkpoint` runs on all ranks, and may look for its keys.
        return whole or dict(self.lightning_module.state_dict(keep_vars=True))

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if not self._is_compiled():
            return super().optimizer_state(optimizer)
        return full_optimizer_state_dict(self.model, getattr(optimizer, "optimizer", optimizer), rank0_only=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        """Each rank keeps its part at the next step. Until then the state stays where it is."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """Without the base class's move to the CPU: a compiled module keeps its device."""
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
