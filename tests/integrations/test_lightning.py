"""Our strategy on several ranks against Lightning's in one process, which takes all their batches at once."""

import os
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import autopar
from tests.integrations.jobs import GLOBAL_BATCH, TOLERANCE, as_under_torchrun, dp_size, llama, samples, traces
from tests.support.reference import assert_close

pytestmark = pytest.mark.wide  # Importing Lightning takes each process several seconds.


class Recorded(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.curve, self.trace_counts, self.begun = [], [], 0

    def training_step(self, tokens, number):
        self.begun += 1
        loss = self.loss(tokens)
        self.log("loss", loss, sync_dist=True)
        self.curve.append(self.all_gather(loss.detach()).mean().item())
        return loss

    def on_train_batch_end(self, *args):
        if isinstance(model := self.trainer.strategy.model, autopar.ParallelModule):
            self.trace_counts.append(traces(model))

    def validation_step(self, tokens):
        self.log("held_out", self.loss(tokens), sync_dist=True, batch_size=len(tokens))
        self.log("samples", float(len(tokens)), sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


class Wrapping(Recorded):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        self.model = llama(torch.float32, layers=2)

    def loss(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss


class Layered(Recorded):
    """It has a forward, and a small head that the step calls after it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(48, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(2))

    def forward(self, tokens):
        hidden = self.table(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden

    def loss(self, tokens):
        return (self.head(self(tokens)).squeeze(-1) - tokens / 48).square().mean()


class Manual(Layered):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, tokens, number):
        self.manual_backward(super().training_step(tokens, number))
        self.clip_gradients(self.optimizers(), 0.5, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()


def fit(kind, dp, folder, resume=None, precision="64-true", **options):
    rows = [each["input_ids"] for each in samples(24)]
    # On several ranks Lightning adds this sampler itself, and the ranks' batches make up those of one.
    sampler = None if "strategy" in options else DistributedSampler(rows[:16], num_replicas=1, rank=0)
    training, held_out = (
        DataLoader(rows[:16], GLOBAL_BATCH // dp, sampler=sampler),
        DataLoader(rows[16:], GLOBAL_BATCH // dp),
    )
    module, saver = kind(), ModelCheckpoint(folder, "{epoch}", monitor="held_out", save_top_k=-1)
    if module.automatic_optimization:
        options |= {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=3, precision=precision, callbacks=[saver], **quiet, **options)
    trainer.fit(module, training, held_out, ckpt_path=resume)
    assert module.trace_counts[4:5] == module.trace_counts[-1:]
    last = trainer.validate(module, held_out, verbose=False)
    first = trainer.validate(module, held_out, ckpt_path=resume or folder / "epoch=0.ckpt", verbose=False)
    saved = torch.load(folder / "epoch=2.ckpt")
    kind.load_from_checkpoint(folder / "epoch=2.ckpt")
    state = {"weights": dict(saved["state_dict"]), "optimizer": saved["optimizer_states"][0]["state"]}
    return {"curve": module.curve[-8:], "last": last, "first": first} | state, module


def fit_on_rank(kind, strategy, folder, counts=False, **options):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    with as_under_torchrun(), mock.patch.dict(os.environ, GROUP_RANK="0"):
        options |= {"devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}
        results, module = fit(
            kind, dp_size(strategy), folder, strategy=autopar.integrations.LightningStrategy(strategy), **options
        )
    assert module.trace_counts and any(type(each) is not nn.Parameter for each in module.parameters())
    return results | {"begun": module.begun} if counts else results


CASES = [
    *((kind, 2, strategy) for kind in (Wrapping, Layered, Manual) for strategy in ({"zero": 3}, {"tp": 2}, {"pp": 2})),
    (Wrapping, 4, {"tp": 2, "zero": 1}),
]


@pytest.mark.parametrize(
    ("kind", "world_size", "strategy"), CASES, ids=lambda each: getattr(each, "__name__", str(each))
)
def test_it_fits_validates_and_resumes_as_one_process_does(ranks, tmp_path, kind, world_size, strategy):
    expected, _ = fit(kind, 1, tmp_path / "stock")
    for results in ranks.run(world_size, fit_on_rank, kind, strategy, tmp_path / "ours"):
        assert_close(results, expected, tolerance=TOLERANCE)
    for source in ("ours", "stock"):
        options = {"folder": tmp_path / f"from_{source}", "resume": tmp_path / source / "epoch=0.ckpt"}
        for results in ranks.run(world_size, fit_on_rank, kind, strategy, **options):
            assert_close(results, expected, tolerance=TOLERANCE)


class Scaled(Layered):
    """It uses a parameter and draws a number ahead of its forward."""

    def loss(self, tokens):
        return (torch.rand(()) + self.head.weight.square().sum()) * super().loss(tokens)


@pytest.mark.parametrize(("kind", "repeats"), [(Layered, 0), (Scaled, 1)])
def test_the_step_that_compiles_starts_again_only_if_it_has_used_a_parameter(ranks, tmp_path, kind, repeats):
    expected, module = fit(kind, 1, tmp_path / "stock", num_sanity_val_steps=0)
    for results in ranks.run(2, fit_on_rank, kind, {"tp": 2}, tmp_path / "ours", counts=True, num_sanity_val_steps=0):
        assert results["begun"] == module.begun + repeats
        assert_close(results["weights"], expected["weights"], tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("strategy", "precision", "dtype"),
    [
        ({"zero": 3}, "bf16-mixed", torch.bfloat16),
        ({"tp": 2}, "bf16-mixed", torch.bfloat16),
        ({"zero": 2, "precision": "fp16"}, "32-true", torch.float16),
    ],
    ids=str,
)
def test_mixed_precision_stays_within_its_rounding(ranks, tmp_path, strategy, precision, dtype):
    exact, _ = fit(Wrapping, 1, tmp_path / "stock", precision="32-true")
    results = ranks.run(2, fit_on_rank, Wrapping, strategy, tmp_path / "ours", precision=precision)[0]
    assert_close(results["curve"], exact["curve"], tolerance=torch.finfo(dtype).eps)
    assert_close(results["weights"], exact["weights"], tolerance=4 * torch.finfo(dtype).eps)
    assert max(abs(ours - theirs) for ours, theirs in zip(results["curve"], exact["curve"], strict=True)) > 1e-6
