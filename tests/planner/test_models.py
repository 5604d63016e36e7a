"""Experts, latent attention, windows, long sequences and vision towers, on small configs of transformers."""

import json

import pytest
import torch
from torch import nn

import autopar
from autopar.cli.models import load_model
from autopar.cost_models.hardware import Cluster
from autopar.planner.degrees import with_degrees
from autopar.planner.estimator import Estimator
from autopar.planner.stacks import find_stacks
from autopar.planner.workload import Workload
from autopar.strategy import Strategy

wide = pytest.mark.wide
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
TEXT = SMALL | {"num_hidden_layers": 2, "vocab_size": 1024}
CONFIGS = {
    "llama": TEXT | {"model_type": "llama"},
    "mistral": TEXT | {"model_type": "mistral", "sliding_window": 512},
    "mixtral": TEXT | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "deepseek": TEXT
    | {"model_type": "deepseek_v3", "num_hidden_layers": 10, "first_k_dense_replace": 2, "n_routed_experts": 16}
    | {"moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 32, "n_group": 2, "topk_group": 1},
    "gpt-oss": TEXT | {"model_type": "gpt_oss", "num_hidden_layers": 10, "num_local_experts": 8, "sliding_window": 16},
    "llava": {"model_type": "llava", "image_token_index": 9, "text_config": TEXT | {"model_type": "llama"}}
    | {"vision_config": SMALL | {"model_type": "clip_vision_model", "num_hidden_layers": 8, "patch_size": 32}},
    "qwen-vl": {"model_type": "qwen2_vl", "image_token_id": 9}
    | {"text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}}
    | {"vision_config": {"depth": 6, "embed_dim": 128, "hidden_size": 256, "num_heads": 2}},
}
BF16 = {"precision": "bf16", "recompute": "none", "zero": 0}


@pytest.fixture
def load(tmp_path):
    def built(name, length, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
        return load_model(str(tmp_path), 1, length, with_weights=False)

    return built


def model_flops(plan):
    return plan.mfu * plan.step_seconds * 989e12


def test_a_stack_keeps_a_block_of_each_kind_and_its_dense_first_ones():
    def stack(make):
        (found,) = find_stacks(nn.Sequential(*map(make, range(18))))
        return found.lead, found.kept, [found.stand_in(each) for each in (2, 11, 12, 17)]

    def windowed(period, index):
        block = nn.Linear(4, 4)
        block.window = None if index % period == period - 1 else 128
        return block

    assert stack(lambda index: windowed(2, index)) == (1, 4, [2, 1, 2, 3])
    assert stack(lambda index: windowed(6, index)) == (1, 7, [1, 5, 1, 5])
    assert stack(lambda index: nn.Linear(4, 4, bias=index < 3)) == (3, 6, [2, 3, 3, 5])


@wide
@pytest.mark.parametrize("name", ["deepseek", "gpt-oss"])
def test_unlike_blocks_are_priced_like_the_model_at_full_depth(load, name):
    estimator = Estimator(Workload(*load(name, 128), on_gpu=True), Cluster.load("4xh100"))
    for fields in ({"zero": 3, "ep": 2, "recompute": "full"}, {"zero": 1, "pp": 2, "micro_batches": 4}):
        strategy = with_degrees(Strategy(**BF16 | {"partition": "even"} | fields), 4)
        folded, whole = (estimator.estimate(strategy, 4, whole=each) for each in (False, True))
        assert folded.prediction.heaviest.program.repeats
        assert folded.step_seconds == pytest.approx(whole.step_seconds, rel=0.03)
        assert 0.995 * whole.peak_bytes <= folded.peak_bytes <= 1.08 * whole.peak_bytes


@wide
def test_mfu_counts_six_flops_a_weight_half_of_attention_and_nothing_recomputed(load):
    model, inputs = load("llama", 1024)
    matrices = sum(each.numel() for name, each in model.named_parameters() if each.ndim == 2 and "embed" not in name)
    for mode in ("none", "full"):
        plan = autopar.estimate(model, BF16 | {"recompute": mode}, inputs, cluster="1xh100")
        assert model_flops(plan) == pytest.approx(1024 * (6 * matrices + 6 * 2 * 256 * 1024), rel=1e-3)


@wide
def test_only_the_active_experts_count(load):
    def flops(**changes):
        model, inputs = load("mixtral", 256, **changes)
        return model_flops(autopar.estimate(model, BF16, inputs, cluster="1xh100"))

    assert flops(num_local_experts=16) == pytest.approx(flops(), rel=0.01)
    assert flops(num_experts_per_tok=3) - flops() == pytest.approx(256 * 2 * 6 * 3 * 256 * 512)


@wide
def test_a_window_is_cheaper_than_full_attention_and_counts_fewer_flops(load):
    def plan(window):
        model, inputs = load("mistral", 32768, sliding_window=window)
        return autopar.estimate(model, BF16, inputs, cluster="1xh100")

    narrow, broad = plan(512), plan(16384)
    assert narrow.step_seconds < 0.8 * broad.step_seconds
    visible = 16384 * (1 - 16384 / 32768 / 2) - 512
    assert model_flops(broad) - model_flops(narrow) == pytest.approx(32768 * 2 * 12 * 256 * visible, rel=0.02)


@wide
def test_packing_and_padding_are_priced_by_the_example(load):
    model, inputs = load("llama", 2048, use_cache=False)

    def seconds(skip_padding=False, **more):
        plan = autopar.estimate(
            model, {"skip_padding": skip_padding, "recompute": "none"}, inputs | more, cluster="1xcpu"
        )
        return plan.step_seconds

    positions = torch.arange(2048)[None]
    assert seconds(position_ids=positions % 128) < 0.85 * seconds(position_ids=positions % 2000)
    padded = {
        "attention_mask": (positions < 512).long(),
        "labels": inputs["labels"].masked_fill(positions >= 512, -100),
    }
    assert seconds(True, **padded) < 0.4 * seconds(False, **padded)


@wide
@pytest.mark.parametrize("name", ["llava", "qwen-vl"])
def test_a_vision_tower_is_shortened_and_priced(load, name):
    model, inputs = load(name, 512)
    both, text = (
        autopar.estimate(model, BF16, each, cluster="1xh100")
        for each in (inputs, {key: torch.zeros(1, 512, dtype=torch.long) for key in ("input_ids", "labels")})
    )
    assert Workload(model, inputs, on_gpu=True).at(1, torch.bfloat16).stacks
    assert model_flops(both) > 1.1 * model_flops(text) and both.step_seconds > text.step_seconds


@wide
def test_the_search_splits_experts_that_do_not_fit_and_a_sequence_that_is_alone(load):
    fixed = {"precision": "bf16", "tp": 1, "pp": 1, "offload": None}
    model, inputs = load("mixtral", 256, intermediate_size=65536)
    assert autopar.plan(model, inputs, cluster="8xh100", global_batch=8, fixed=fixed)[0].strategy.ep == 8
    model, inputs = load("llama", 65536)
    assert autopar.plan(model, inputs, cluster="4xh100", global_batch=1, fixed=fixed)[0].strategy.cp == 4


@wide
def test_the_search_fills_a_bubble_with_the_weights_gradients(load):
    model, inputs = load("llama", 4096, hidden_size=4096, intermediate_size=16384, num_hidden_layers=4)
    plans = autopar.plan(model, inputs, cluster="4xh100", global_batch=4, fixed={"precision": "bf16", "pp": 4})
    assert plans[0].strategy.schedule == "zero_bubble"
