"""Every architecture of transformers that trains in plain torch, and some of timm and diffusers, trains alike here."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import autopar
from tests.support.architectures import architectures, batch_for, tiny_model
from tests.support.reference import assert_close, check_training, sgd
from tests.support.zoo import FLOAT32, Workload

pytestmark = pytest.mark.wide


def seed_all(seed):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(seed)


def steps(model, loss_of):
    """The loss and the gradients of each of two batches."""
    seen = []
    for step in range(2):
        model.zero_grad()
        (loss := loss_of(model, step)).backward()
        seen += [loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}]
    return seen


def compare(model, loss_of, expected=None):
    """Why the last step ran eagerly. Empty if it ran as a graph."""
    compiled = autopar.compile(copy.deepcopy(model))
    found = steps(compiled, loss_of)
    expected = expected or steps(model, loss_of)
    for ours, theirs in zip(found[1::2], expected[1::2], strict=True):
        assert ours.keys() == theirs.keys()
        flat = [torch.cat([each[name].flatten() for name in theirs]) for each in (ours, theirs)]
        assert (flat[0] - flat[1]).norm() <= FLOAT32 * flat[1].norm()
    assert_close(found[::2], expected[::2], "the loss", FLOAT32)
    return "" if "forward" in compiled.graphs else " ".join(compiled._engine.fallback.reasons)


def outcome(task, name):
    def loss_of(model, step):
        batch = batch_for(task, model, step)
        seed_all(step)
        return model(**batch).loss

    try:
        model = tiny_model(task, name)
        expected = steps(copy.deepcopy(model), loss_of)
        assert all(each.isfinite().all() for each in (*expected[::2], *expected[1].values()))
    except Exception as error:
        return "skipped", repr(error)[:200]
    try:
        reason = compare(model, loss_of, expected)
    except Exception as error:
        return "failed", repr(error)[:400]
    return "eager" if reason else "graph", reason


@pytest.mark.timeout(7200)
def test_every_architecture_of_transformers():
    with warnings.catch_warnings(action="ignore"):
        outcomes = {each: outcome(*each) for each in architectures()}
    kinds = {
        kind: {each: why for each, (own, why) in outcomes.items() if own == kind}
        for kind in ("failed", "eager", "graph")
    }
    assert not kinds["failed"]
    assert len(kinds["graph"]) >= max(250, 19 * len(kinds["eager"])), kinds["eager"]


def squared_output(inputs, model, step):
    seed_all(step)
    output = model(*inputs())
    return getattr(output, "sample", output).square().mean()


TIMM = {
    "resnet10t": {},
    "convnext_atto": {},
    "mobilenetv3_small_050": {"drop_rate": 0.0},
    "efficientnet_b0": {"drop_rate": 0.0},
    "vit_tiny_patch16_224": {"depth": 2, "img_size": 64},
    "swin_tiny_patch4_window7_224": {"depths": (1, 2), "num_heads": (3, 6), "img_size": 64, "drop_path_rate": 0.0},
    "eva02_tiny_patch14_224": {"depth": 2, "img_size": 64},
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    timm = pytest.importorskip("timm", reason="timm needs a torchvision that matches torch", exc_type=ImportError)
    model = timm.create_model(name, num_classes=5, **TIMM[name])
    assert not compare(model, partial(squared_output, lambda: [torch.randn(4, 3, 64, 64)]))


BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
DIFFUSERS = {
    "UNet2DModel": (
        {
            **BLOCKS,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        lambda: [torch.randn(2, 3, 8, 8), torch.tensor([3, 500])],
    ),
    "UNet2DConditionModel": (
        {**BLOCKS, "cross_attention_dim": 12, "attention_head_dim": 2}
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        },
        lambda: [torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, 5, 12)],
    ),
    "AutoencoderKL": (
        {**BLOCKS, "down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
        lambda: [torch.randn(2, 3, 8, 8)],
    ),
    "DiTTransformer2DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8},
        lambda: [torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.tensor([1, 2])],
    ),
}


@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers(name):
    import diffusers

    sizes, inputs = DIFFUSERS[name]
    assert not compare(getattr(diffusers, name)(**sizes), partial(squared_output, inputs))


def wav2vec2():
    import transformers

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    model.wav2vec2.masked_spec_embed.data.uniform_()  # The checkpoint lacks it.
    return model


def speech(size, length):
    return {"input_values": torch.randn(1, 16_000), "labels": torch.randint(4, 30, (1, 5))}


def train_with_own_randomness(run):
    optimizer = sgd(run.model.parameters(), lr=1e-6)
    for step in range(3):
        for rank in run.turns():
            seed_all(10 * step + rank)
            run.backward(run.loss(step, rank))
        run.update(optimizer)
    return run.model.explain() if run.is_parallel else ""


@pytest.mark.timeout(900)
def test_wav2vec2_with_layerdrop_specaugment_and_ctc_at_stage_3(ranks):
    workload = Workload(wav2vec2, speech, tolerance=FLOAT32, dtype=torch.float32)
    for explained in ranks.run(2, check_training, workload, {"zero": 3}, train_with_own_randomness):
        assert "run eagerly" in explained
