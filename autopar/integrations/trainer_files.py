"""What a Trainer on a compiled model writes, and how it resumes. All ranks take part in each of these."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, TRAINING_ARGS_NAME

from autopar import checkpoint
from autopar.checkpoint import manifest
from autopar.integrations.accelerator import AcceleratedModule
from autopar.integrations.saved_state import FOLDER
from autopar.loading.libraries import is_peft, is_transformers
from autopar.module.parallel_module import full_state_dict

_NEWER_WEIGHTS = "newer-weights"
"""Among the parts, this file says that the model beside them has been saved since."""


class TrainerFiles(transformers.Trainer):
    """Inside each of the Trainer's checkpoints, the folder `autopar` has what `autopar.save` writes."""

    def _parallel_model(self, loader: Any = None) -> AcceleratedModule:
        raise NotImplementedError

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        model, folder = self._parallel_model(), self.args.output_dir if output_dir is None else output_dir
        if state_dict is None and (is_transformers(self.model) or is_peft(self.model)):
            model.save_pretrained(folder)
            write = partial(self._save_beside_the_model, folder)
        else:
            whole = full_state_dict(model, rank0_only=True) if state_dict is None else state_dict
            write = partial(super()._save, folder, whole)
        # The others wait, so that they can read what rank 0 wrote, and fail if it does.
        model._engine.world.together("saving the model", write if self.args.should_save else lambda: None)
        if self.args.should_save and Path(folder, FOLDER, manifest.NAME).is_file():
            Path(folder, FOLDER, _NEWER_WEIGHTS).touch()
        model._engine.world.roll_call("finishing a saved model")

    def _save_beside_the_model(self, folder: str) -> None:
        processor = self.processing_class
        processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        path, extra = os.path.join(output_dir, FOLDER), {"scheduler": self.lr_scheduler}
        if self.args.should_save:
            Path(output_dir, OPTIMIZER_NAME).unlink(missing_ok=True)  # It belongs to the weights just replaced.
        checkpoint.save(path, self._parallel_model(), self._plain_optimizer(), extra=extra)
        if self.args.should_save:
            Path(path, _NEWER_WEIGHTS).unlink(missing_ok=True)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._parallel_model()._engine.world.roll_call("finishing a checkpoint")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        prepared = self._parallel_model()
        if path := _latest_weights(resume_from_checkpoint):
            checkpoint.load(path, prepared)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is not None and (path := _parts(folder)):
            extra = {"scheduler": self.lr_scheduler}
            checkpoint.load(path, self._parallel_model(), self._plain_optimizer(), extra=extra)
            if not _latest_weights(folder):
                self._load_from_checkpoint(folder)  # The older ones have come with the optimizer.
        else:
            super()._load_optimizer_and_scheduler(folder)

    def _load_rng_state(self, folder: str | None) -> None:
        """The files go by rank, and the job that wrote them may have had other replicas."""
        super()._load_rng_state(folder)
        self.accelerator._replicas.share_randomness(self.args.device)

    def _load_best_model(self) -> None:
        if path := _latest_weights(self.state.best_model_checkpoint):
            checkpoint.load(path, self._parallel_model())
        else:
            super()._load_best_model()

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer.optimizer  # Inside accelerate's wrapper.


def _parts(folder: str) -> Path | None:
    """What `autopar.save` wrote there, unless the plain Trainer has since replaced the checkpoint around it.

    Its optimizer file shows that, except beside format 1, whose saves left an earlier one in place.
    """
    path = Path(folder, FOLDER)
    if not path.is_dir() or (Path(folder, OPTIMIZER_NAME).exists() and manifest.read(path)["version"] > 1):
        return None
    return path


def _latest_weights(folder: str) -> Path | None:
    path = _parts(folder)
    return None if path is None or (path / _NEWER_WEIGHTS).exists() else path
