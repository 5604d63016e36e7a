"""The original modules' own `save_pretrained`, as libraries hand them out, and the models of diffusers."""

import copy
import io

import peft
import pytest
import torch
import transformers

import autopar
from tests.module.test_pretrained import BATCH, STRATEGIES, saved
from tests.support.marks import sweep

ALL = STRATEGIES | {"bf16": {"zero": 2, "precision": "bf16"}}


def tuned(source):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), config)


def export_through_the_original(source, target, strategy):
    original = tuned(source)
    model = autopar.compile(original, strategy, example_inputs=BATCH)
    original.save_pretrained(target / "adapters")
    model.merge_and_unload().save_pretrained(target / "merged", is_main_process=torch.distributed.get_rank() == 0)


@pytest.mark.parametrize("strategy", sweep(ALL, ["zero3"]))
def test_adapters_and_what_merge_and_unload_returns_are_saved(ranks, tmp_path, strategy):
    base = saved("llama", tmp_path / "in")
    ranks.run(2, export_through_the_original, tmp_path / "in", tmp_path, ALL[strategy])
    expected = tuned(tmp_path / "in")(**BATCH).logits
    merged, report = type(base).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values()) and not torch.allclose(base(**BATCH).logits, expected, atol=1e-3)
    torch.testing.assert_close(merged(**BATCH).logits, expected)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapters")(**BATCH).logits, expected)


def copy_pickle_and_save_alone(source, target):
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    twin = copy.deepcopy(model := autopar.compile(original, {"zero": 3}))
    with torch.no_grad():
        twin.lm_head.weight.zero_()
    twin._engine.model.save_pretrained(target / "twin")
    torch.save(original, file := io.BytesIO())
    if model.dp_rank == 0:
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).save_pretrained(target / "pickled")
        with pytest.raises(autopar.AutoparError, match="only 1 of 2 ranks"):
            original.save_pretrained(target / "alone")


@pytest.mark.wide
def test_a_copy_saves_its_own_weights_and_one_rank_alone_is_refused(ranks, tmp_path):
    base = saved("llama", tmp_path / "in")
    ranks.run(2, copy_pickle_and_save_alone, tmp_path / "in", tmp_path)
    assert not type(base).from_pretrained(tmp_path / "twin").lm_head.weight.any()
    assert torch.equal(type(base).from_pretrained(tmp_path / "pickled").lm_head.weight, base.lm_head.weight)


NOISY = {
    "sample": torch.linspace(-1, 1, 128).view(2, 4, 4, 4),
    "timestep": torch.tensor([3, 500]),
    "encoder_hidden_states": torch.linspace(-1, 1, 48).view(2, 3, 8),
}


def denoiser(with_adapters=False):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [16], "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(4, **blocks, **sizes, cross_attention_dim=8).eval()
    if with_adapters:
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return model


def export_denoisers(folder, strategy):
    model = autopar.compile(original := denoiser(), strategy, example_inputs=NOISY)
    model.save_pretrained(folder / "whole")
    model.save_pretrained(folder / "shards", max_shard_size="20KB")
    model.save_pretrained(folder / "replaced", max_shard_size="20KB")
    model.save_pretrained(folder / "replaced")
    model.save_pretrained(folder / "variant", state_dict=autopar.full_state_dict(model), variant="ema")
    if any(type(each) is not torch.nn.Parameter for each in original.parameters()) or model.dp_rank == 0:
        original.save_pretrained(folder / "original")
    torch.nn.init.zeros_((blank := denoiser()).conv_in.weight)
    again = autopar.compile(blank, strategy, example_inputs=NOISY, weights=folder / "shards")
    torch.testing.assert_close(autopar.full_state_dict(again), autopar.full_state_dict(model), rtol=0, atol=0)
    model = autopar.compile(denoiser(with_adapters=True), strategy, example_inputs=NOISY)
    model.save_pretrained(folder / "adapters")
    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(folder / "fused")


@pytest.mark.wide
@pytest.mark.parametrize("strategy", ALL)
def test_diffusers_loads_its_models_and_their_adapters(ranks, tmp_path, strategy):
    ranks.run(2, export_denoisers, tmp_path, ALL[strategy])
    plain, expected = denoiser(), denoiser(with_adapters=True)(**NOISY).sample
    for name in ("whole", "shards", "replaced", "variant", "original"):
        loaded = type(plain).from_pretrained(tmp_path / name, variant="ema" if name == "variant" else None)
        assert torch.equal(loaded(**NOISY).sample, plain(**NOISY).sample)
    assert [len(list((tmp_path / name).glob("*.safetensors"))) > 1 for name in ("shards", "replaced")] == [True, False]
    assert not torch.allclose(plain(**NOISY).sample, expected, atol=1e-3)
    torch.testing.assert_close(type(plain).from_pretrained(tmp_path / "fused")(**NOISY).sample, expected)
    plain.load_lora_adapter(tmp_path / "adapters", weight_name="pytorch_lora_weights.safetensors", prefix=None)
    torch.testing.assert_close(plain(**NOISY).sample, expected)
