"""Loading and export against plain transformers and peft."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import autopar
from autopar import AutoparError
from tests.support.marks import sweep

SIZES = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 53, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 53, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "bert": ("BertForMaskedLM", SIZES),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_key_value_heads": 2, "num_local_experts": 3}),
}
STRATEGIES = {
    "zero0": {"zero": 0},
    "zero1": {"zero": 1},
    "zero3": {"zero": 3},
    "even": {"zero": 3, "partition": "even"},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "disk": {"zero": 3, "offload": "disk"},
}
TOKENS = torch.arange(3, 13).view(2, 5)
BATCH = {"input_ids": TOKENS, "labels": TOKENS.clone()}


def saved(kind: str, folder: Path, **options):
    name, sizes = MODELS[kind]
    torch.manual_seed(1)
    model = getattr(transformers, name)(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    if model.can_generate():
        model.generation_config.max_length = 11
    model.save_pretrained(folder, **options)
    return model


def assert_same(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


def load_and_export(source, target, strategy, batch=BATCH):
    example = batch if strategy.keys() & {"tp", "pp"} else None
    model = autopar.from_pretrained(source, strategy, example_inputs=example)
    model.save_pretrained(target, max_shard_size="4KB" if isinstance(source, Path) else "100MB")
    with torch.no_grad():
        return model(**batch).logits.clone(), len(list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "strategy"),
    sweep(
        [("llama", each) for each in STRATEGIES] + [("gpt2", "tp"), *((each, "zero3") for each in list(MODELS)[1:])],
        [("llama", "zero3")],
    ),
)
def test_logits_and_export_equal_those_of_transformers(ranks, tmp_path, kind, strategy):
    original = saved(kind, tmp_path / "in", max_shard_size="4KB")
    for logits, count in ranks.run(2, load_and_export, tmp_path / "in", tmp_path / "out", STRATEGIES[strategy]):
        torch.testing.assert_close(logits, original(**BATCH).logits)
        assert count == len(list(original.parameters()))
    again, report = type(original).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(again.state_dict(), original.state_dict())
    assert not again.can_generate() or again.generation_config.max_length == 11
    indices = [json.loads((tmp_path / each / "model.safetensors.index.json").read_text()) for each in ("in", "out")]
    assert indices[0]["weight_map"].keys() == indices[1]["weight_map"].keys()


@pytest.mark.wide
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_a_model_from_the_hub_survives_the_round_trip(ranks, tmp_path, name):
    logits, _ = ranks.run(2, load_and_export, name, tmp_path, {"zero": 3})[1]
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    original, again = auto.from_pretrained(name), auto.from_pretrained(tmp_path)
    torch.testing.assert_close(logits, original(**BATCH).logits, rtol=1e-4, atol=1e-4)
    assert_same(again.state_dict(), original.state_dict())


def test_a_base_checkpoint_gets_its_prefix_and_a_fresh_head(tmp_path):
    original = saved("llama", tmp_path / "lm")
    original.model.save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match="lacks score.weight: newly initialised"):
        model = autopar.from_pretrained(
            tmp_path / "base",
            model_class=transformers.AutoModelForSequenceClassification,
            num_labels=40,
            dtype="float64",
        )
    assert_same(model.model.state_dict(), original.model.double().state_dict())
    assert model.score.weight.shape == (40, 16) and 0.017 < model.score.weight.std() < 0.023


def test_a_tie_that_the_checkpoint_breaks_is_undone_as_in_transformers(tmp_path):
    original = saved("llama", tmp_path)
    state = load_file(tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn(53, 16)}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(AutoparError, match=r"ties lm_head\.weight to"):
        autopar.compile(original, weights=tmp_path)
    with pytest.warns(UserWarning, match="not tied"):
        model = autopar.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "out")
    assert_same(type(original).from_pretrained(tmp_path / "out").state_dict(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\.self_attn\.q_proj\.weight"),
        ({"vocab_size": 54}, r"model\.embed_tokens\.weight \(\[53, 16\]"),
        ({"revision": "main"}, "revision: neither"),
        ({"trust_remote_code": True}, "trust_remote_code: neither"),
        ({"attn_implementation": "someone/kernel"}, "code from the hub"),
        ({"dtype": torch.int8}, "not a floating-point type"),
        ({"model_class": "llama"}, "model_class='llama'"),
    ],
)
def test_what_does_not_fit_the_checkpoint_is_refused(tmp_path, options, message):
    saved("llama", tmp_path)
    with pytest.raises(AutoparError, match=message):
        autopar.from_pretrained(tmp_path, **options)


def train_lora(source, target, is_deferred):
    with autopar.deferred() if is_deferred else torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(lacks|no place)")
        model = autopar.compile(peft.get_peft_model(base, config), {"zero": 3}, weights=source)
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    before = model(**BATCH)
    before.loss.backward()
    optimizer.step()
    model.save_pretrained(target)
    return before.logits.detach(), model(**BATCH).logits.detach()


@pytest.mark.parametrize("is_deferred", [False, True])
def test_lora_on_an_empty_base_starts_as_the_base_and_exports_adapters(ranks, tmp_path, is_deferred):
    original = saved("llama", tmp_path / "in")
    before, after = ranks.run(2, train_lora, tmp_path / "in", tmp_path / "out", is_deferred)[1]
    torch.testing.assert_close(before, original(**BATCH).logits)
    assert not torch.allclose(before, after, atol=1e-3)
    assert all(each.any() for each in load_file(tmp_path / "out" / "adapter_model.safetensors").values())
    torch.testing.assert_close(peft.PeftModel.from_pretrained(original, tmp_path / "out")(**BATCH).logits, after)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_adapters_made_from_weights_that_are_yet_to_be_loaded_are_refused(tmp_path, options):
    original = saved("llama", tmp_path)
    with autopar.deferred():
        model = peft.get_peft_model(type(original)(original.config), peft.LoraConfig(r=2, **options))
    with pytest.raises(AutoparError, match=r"lora_.* from the random values"):
        autopar.compile(model, weights=tmp_path)


class Gated(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Linear(8, 8)
        self.gate.bias.data.fill_(-4)
        self.register_buffer("ramp", torch.arange(3.0), persistent=False)


def test_a_model_class_of_the_users_gets_what_its_constructor_gives(tmp_path):
    original = saved("llama", tmp_path)
    with pytest.warns(UserWarning, match=r"lacks gate\.weight"):
        model = autopar.from_pretrained(tmp_path, model_class=Gated)
    assert model.gate.bias.tolist() == [-4] * 8 and model.ramp.tolist() == [0, 1, 2]
    assert_same(model.model.state_dict(), original.model.state_dict())


def merge_and_export(source, target, strategy, whole):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), config)
    model = autopar.compile(tuned, strategy, example_inputs=BATCH)
    model.train_step(BATCH)
    torch.optim.SGD(model.parameters(), lr=1).step()
    with torch.no_grad():
        logits = model(**BATCH).logits.clone()
    model.merge_and_unload()
    model.save_pretrained(target, **({"state_dict": autopar.full_state_dict(model)} if whole else {}))
    return logits


@pytest.mark.parametrize(
    ("strategy", "whole"), sweep([*((each, False) for each in STRATEGIES), ("zero3", True)], [("zero3", False)])
)
def test_merged_adapters_export_as_a_model_that_transformers_loads(ranks, tmp_path, strategy, whole):
    original = saved("llama", tmp_path / "in")
    logits = ranks.run(2, merge_and_export, tmp_path / "in", tmp_path / "out", STRATEGIES[strategy], whole)[0]
    merged, report = type(original).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not list((tmp_path / "out").glob("adapter*"))
    torch.testing.assert_close(merged(**BATCH).logits, logits)
    assert not torch.allclose(original(**BATCH).logits, logits, atol=1e-3)


def test_an_export_that_would_be_empty_or_get_adapters_added_is_refused(tmp_path):
    model = autopar.compile(peft.get_peft_model(saved("llama", tmp_path / "in"), peft.LoraConfig(r=2)))
    model.save_pretrained(tmp_path / "out")
    model.merge_and_unload()
    with pytest.raises(AutoparError, match="holds adapters"):
        model.save_pretrained(tmp_path / "out")
    model = autopar.compile(peft.get_peft_model(saved("llama", tmp_path / "in"), peft.LoraConfig(r=2)))
    model.delete_adapter("default")
    with pytest.raises(AutoparError, match="no tensor to export"):
        model.save_pretrained(tmp_path / "out")
    with pytest.raises(AutoparError, match="no tensor to export"):
        model.save_pretrained(tmp_path / "out", state_dict={})
    assert load_file(tmp_path / "out" / "adapter_model.safetensors")
