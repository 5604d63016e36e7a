"""The Hugging Face Trainer on a compiled model.

As with DDP, `model` stays the original module and `model_wrapped` is what runs. The loop is the Trainer's own.
"""

import inspect
import os
import random
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer import TRAINING_ARGS_NAME

import autopar
from autopar.errors import AutoparError
from autopar.integrations.accelerator import Accelerator
from autopar.integrations.arguments import check_arguments, with_optimizer, with_precision
from autopar.loading.deferred import has_no_memory
from autopar.loading.libraries import is_peft, is_transformers
from autopar.module.parallel_module import ParallelModule
from autopar.strategy import as_strategy

_STATE_FOLDER = "autopar"
"""Inside each of the Trainer's checkpoints, what `autopar.save` writes."""


class Trainer(transformers.Trainer):
    """Takes the plain Trainer's arguments, and `strategy` and `example_inputs` as `autopar.compile` does.

    The model is compiled when it is first needed. For the other options of `compile`, pass a compiled model instead.
    """

    optimizer: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        *others: Any,
        strategy: Any = None,
        example_inputs: Any = None,
        **options: Any,
    ) -> None:
        self._compiled, self._example_inputs = None, example_inputs
        if isinstance(model, ParallelModule):
            if strategy is not None or example_inputs is not None:
                raise AutoparError("This model is compiled already. Leave strategy and example_inputs out.")
            self._compiled, strategy, model = model, model.strategy, model._engine.model
        args = transformers.TrainingArguments(output_dir="tmp_trainer") if args is None else args
        self._strategy = as_strategy("auto" if strategy is None else strategy)
        check_arguments(args, self._strategy)
        self._strategy = with_precision(self._strategy, args, self._compiled is not None)
        super().__init__(model, args, *others, **options)
        if self.is_model_parallel or super().get_tp_size() > 1:
            raise AutoparError(
                "transformers has spread this model over devices. Load it without device_map or tp_plan."
            )
        if self._compiled is not None:
            self._adopt(self._compiled)

    def _build_accelerator_args(self, **given: Any) -> dict[str, Any]:
        self._accelerator_options: dict[str, Any] = super()._build_accelerator_args(**given)
        return self._accelerator_options

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator = Accelerator(self._strategy.tp, self._strategy.precision, **self._accelerator_options)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _parallel_model(self, loader: DataLoader | None = None) -> ParallelModule:
        """Compiled late, since `train` first changes the model: `model_init`, checkpointing, NEFTune."""
        if self._compiled is not None and self._compiled._engine.model is self.model:
            return self._compiled
        strategy, example = replace(self._strategy, micro_batches=1), self._example_inputs
        is_custom = type(self).create_optimizer is not Trainer.create_optimizer
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and not is_custom:
            strategy = with_optimizer(strategy, self.args)
        if example is None and (strategy.tp > 1 or strategy.partition == "use"):
            example = self._first_batch(self.get_train_dataloader() if self.train_dataset is not None else loader)
        originals = list(self.model.parameters())
        compiled = autopar.compile(self.model.train(), strategy, example_inputs=example, timeout=self.args.ddp_timeout)
        if self.optimizer is not None:
            _rebind(self.optimizer, dict(zip(originals, compiled.parameters(), strict=True)))
        self._adopt(compiled)
        return compiled

    def _adopt(self, compiled: ParallelModule) -> None:
        if compiled._engine.world.size != self.args.world_size:
            raise AutoparError("The Trainer uses all the job's ranks. Compile the model without a smaller mesh.")
        if self._strategy.precision:
            compiled.register_forward_hook(_widen_outputs)
        self._compiled = self.model_wrapped = compiled

    def _first_batch(self, loader: Any) -> dict[str, Any]:
        """The call that `compute_loss` would make. The run's random numbers and data order stay as they were."""
        states = random.getstate(), np.random.get_state()
        with torch.random.fork_rng(devices=[]):
            batch = None if loader is None else next(iter(getattr(loader, "base_dataloader", loader)), None)
        random.setstate(states[0])
        np.random.set_state(states[1])
        if batch is None:
            raise AutoparError("This strategy needs a batch to trace. Give the Trainer a dataset or example_inputs.")
        batch = dict(self._prepare_inputs(batch))
        count = self._get_num_items_in_batch([batch], self.args.device)
        if self.label_smoother is not None or self.compute_loss_func is not None:
            batch.pop("labels", None)
        parameters = inspect.signature(self.model.forward).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            batch = {name: value for name, value in batch.items() if name in parameters}
        return batch | ({"num_items_in_batch": count} if count is not None and self.model_accepts_loss_kwargs else {})

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`compile` moves only this rank's part there. A world of one goes by where the model is."""
        is_compiled = self._compiled is not None and self._compiled._engine.model is model
        if self.args.world_size == 1 and not is_compiled and not any(map(has_no_memory, model.parameters())):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self._parallel_model(dataloader)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._parallel_model()
        return super().create_optimizer(*args, **kwargs)

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        self._parallel_model(dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def get_tp_size(self) -> int:
        return self._strategy.tp

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The base class divides by `tp`, but our accelerator has counted each group once already."""
        count = super()._get_num_items_in_batch(batch_samples, device)
        return (count * self._strategy.tp).round() if torch.is_tensor(count) else count

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return super().floating_point_ops(inputs) / self._strategy.tp

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        model, folder = self._parallel_model(), self.args.output_dir if output_dir is None else output_dir
        if state_dict is None and (is_transformers(self.model) or is_peft(self.model)):
            model.save_pretrained(folder)
            write = partial(self._save_beside_the_model, folder)
        else:
            whole = autopar.full_state_dict(model, rank0_only=True) if state_dict is None else state_dict
            write = partial(super()._save, folder, whole)
        # The others wait, so that they can read what rank 0 wrote, and fail if it does.
        model._engine.world.together("saving the model", write if self.args.should_save else lambda: None)

    def _save_beside_the_model(self, folder: str) -> None:
        processor = self.processing_class
        processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        path = os.path.join(output_dir, _STATE_FOLDER)
        autopar.save(path, self._parallel_model(), self._plain_optimizer(), extra={"scheduler": self.lr_scheduler})

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._parallel_model()._engine.world.roll_call("finishing a checkpoint")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Where autopar saved the optimizer, the weights come with it."""
        self._parallel_model()
        if not os.path.isdir(os.path.join(resume_from_checkpoint, _STATE_FOLDER)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and os.path.isdir(path := os.path.join(checkpoint, _STATE_FOLDER)):
            autopar.load(path, self._parallel_model(), self._plain_optimizer(), extra={"scheduler": self.lr_scheduler})
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        if os.path.isdir(path := os.path.join(self.state.best_model_checkpoint, _STATE_FOLDER)):
            autopar.load(path, self._parallel_model())
        else:
            super()._load_best_model()

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer.optimizer  # Inside accelerate's wrapper.


def _rebind(optimizer: torch.optim.Optimizer, replaced: dict[nn.Parameter, nn.Parameter]) -> None:
    """Point an optimizer that was made before `compile` at the parameters that took the originals' place."""
    for group in optimizer.param_groups:
        for position, original in enumerate(group["params"]):
            group["params"][position] = parameter = replaced.get(original, original)
            if original in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(original)


def _widen_outputs(model: ParallelModule, args: Any, output: Any) -> Any:
    """Losses and metrics expect fp32, as accelerate gives it. Logits that `tp` splits are not gathered for nothing."""
    has_loss = getattr(output, "loss", None) is not None
    return output if model.training and has_loss and model.strategy.tp > 1 else convert_to_fp32(output)
