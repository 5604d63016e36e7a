"""A transformers config.json as people save it, and configs that are too large to build."""

import json

import pytest
import transformers

import autopar
from autopar import AutoparError
from autopar.cli import models as model_loading
from autopar.cli.models import load_model
from autopar.formats.model_config import checked_values

LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 31,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "eos_token_id": [1, 2],
}
TEXT = json.dumps(LLAMA, indent=2)


@pytest.fixture
def load(tmp_path):
    def read(content, with_weights=False):
        data = json.dumps(content).encode() if isinstance(content, dict) else content
        (tmp_path / "config.json").write_bytes(data)
        return load_model(str(tmp_path / "config.json"), 1, 8, with_weights)[0]

    return read


def with_numbers(value, spell):
    if isinstance(value, dict):
        return {key: with_numbers(each, spell) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each, spell) for each in value]
    return spell(value) if type(value) in (int, float) else value


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="notepad"),
        pytest.param(TEXT.encode("utf-16"), id="powershell"),
        pytest.param(f"// Größe\n{TEXT[:-2]},\n}}".encode("cp1252"), id="comment and comma"),
        pytest.param(('{"hidden_size": 8,' + TEXT[1:]).encode(), id="the last of two keys"),
        pytest.param(with_numbers(LLAMA, str), id="quoted"),
        pytest.param(with_numbers(LLAMA, float), id="floats"),
        pytest.param(LLAMA | {"model_type": " Llama"}, id="case"),
    ],
)
def test_a_config_as_people_save_it_reads_like_the_clean_one(load, content):
    values = load(content).config.to_dict() | {"_name_or_path": ""}
    expected = transformers.AutoConfig.for_model(**LLAMA).to_dict()
    assert values == expected
    assert [type(values[key]) for key in expected] == [type(each) for each in expected.values()]


def test_numbers_are_read_under_aliases_and_in_sub_configs_but_names_stay_text():
    values = {"model_type": "llava", "text_config": {"model_type": "gpt2", "hidden_size": "8", "resid_pdrop": "0.5"}}
    names = {"id2label": {"0": "7"}, "transformers_version": "5.0"}
    read = checked_values(transformers, values | names, "config")
    assert read == {"model_type": "llava", **names} | {
        "text_config": {"model_type": "gpt2", "hidden_size": 8, "resid_pdrop": 0.5}
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LLAMA | {"num_hidden_layers": 10**6}, "num_hidden_layers = 1000000 is over the limit of 2,048"),
        (LLAMA | {"num_hidden_layers": "1e9"}, "num_hidden_layers = 1000000000"),
        ({"model_type": "gpt2", "n_layer": 10**6}, "n_layer ="),
        ({"model_type": "t5", "num_decoder_layers": 10**6}, "num_decoder_layers ="),
        ({"model_type": "swin", "depths": [2, 2, 10**6, 2]}, "depths ="),
        ({"model_type": "llava", "text_config": {"model_type": "qwen2", "num_hidden_layers": 10**9}}, "layers ="),
        ({"model_type": "qwen2_vl", "vision_config": {"depth": 10**6}}, "depth ="),
        ({"model_type": "mixtral", "num_local_experts": 10**6}, "num_local_experts ="),
        ({"model_type": "bert", "num_labels": 10**9}, "num_labels ="),
        ({"model_type": "vit", "image_size": 10**6}, "image_size ="),
        ({"model_type": "lama"}, "such as 'llama'"),
        (LLAMA | {"hidden_size": 16.5}, "hidden_size"),
        (b"[1]", "table"),
        (b'{"model_type": "llama', "line 1 is not valid JSON"),
        pytest.param(b'{"a":' * 100_000, "nested", id="deep"),
        pytest.param(b" " * (2**24 + 1), "larger than 16 MiB", id="huge"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(load, content, message):
    with pytest.raises(AutoparError, match=message) as refusal:
        load(content)
    assert "config.json" in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_count_without_a_limit_of_its_own_stops_the_constructor(load, monkeypatch):
    monkeypatch.setattr(model_loading, "_MOST_MODULES", 500)
    with pytest.raises(AutoparError, match="over 500 modules"):
        load({"model_type": "albert", "num_hidden_groups": 10**9})
    assert len(load(LLAMA).model.layers) == 2


def test_weights_that_exceed_memory_are_refused_before_they_are_made(load):
    with pytest.raises(AutoparError, match="of memory is free"):
        load(LLAMA | {"vocab_size": 10**13}, with_weights=True)


def pretrained_config(folder):
    config = autopar.from_pretrained(folder).config
    return config.num_hidden_layers, config.hidden_size, config.run


def test_from_pretrained_reads_numbers_and_has_the_limits(ranks, tmp_path):
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA)).save_pretrained(tmp_path)
    saved = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(saved | {"num_hidden_layers": "2", "hidden_size": 16.0, "run": "007"}))
    assert ranks.run(1, pretrained_config, tmp_path) == [(2, 16, "007")]
    file.write_text(json.dumps(saved | {"num_hidden_layers": 10**6}))
    ranks.run(1, refused_as_too_large, tmp_path)


def refused_as_too_large(folder):
    with pytest.raises(AutoparError, match="over the limit"):
        autopar.from_pretrained(folder)


@pytest.mark.wide
def test_the_defaults_of_every_architecture_pass_unchanged(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checked = 0
    for kind in list(transformers.CONFIG_MAPPING.keys()):
        try:
            values = json.loads(transformers.CONFIG_MAPPING[kind]().to_json_string(use_diff=False))
        except Exception:
            continue  # It has no defaults, or takes them from another library.
        assert checked_values(transformers, values, kind) == values, kind
        checked += 1
    assert checked > 300
