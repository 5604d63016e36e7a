"""A tiny model of any transformers architecture, made by shrinking its default config, and a batch for it."""

import re
from typing import Any

import torch

TASKS = {
    "causal": ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "AutoModelForCausalLM"),
    "masked": ("MODEL_FOR_MASKED_LM_MAPPING_NAMES", "AutoModelForMaskedLM"),
    "seq2seq": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES", "AutoModelForSeq2SeqLM"),
    "image": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES", "AutoModelForImageClassification"),
    "ctc": ("MODEL_FOR_CTC_MAPPING_NAMES", "AutoModelForCTC"),
    "speech": ("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES", "AutoModelForSpeechSeq2Seq"),
}
VOCABULARY, LARGEST, FRAMES = 96, 30_000_000, 64
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?hidden_size|d_model|n_embd|dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|d_embed|lru_width": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_\w+)?|d_ff|d_inner|dff|hidden_dim|n_inner": 48,
    r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_(num_hidden_)?layers": 2,
    r"(\w+_)?(attention_heads|key_value_heads)|num_heads|n_heads?|num_kv_heads": 2,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|(q|kv)_lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|pad_token_id|pad_index": 1,
    r"\w+_token_(id|index)": 2,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len": 64,
    r"max_source_positions": FRAMES // 2,
    r"(mamba_)?chunk_size|block_size|num_global_tokens": 8,
    r"mamba_(n_|num_)heads": 4,
    r"mamba_(d_head|head_dim|d_state)|ssm_state_size|context_size": 16,
}
UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|vocab_size|pad_token_id"
"""Sizes that a default config may leave open."""
DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names")
SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "mamba2": {"num_heads": 4, "head_dim": 16},
    "mobilebert": {"intra_bottleneck_size": 16, "true_hidden_size": 16},
    "xmod": {"default_language": "en_XX"},
    "wav2vec2-bert": {"vocab_size": VOCABULARY},
}


def architectures() -> list[tuple[str, str]]:
    from transformers.models.auto import modeling_auto

    return [(task, name) for task, (mapping, _) in TASKS.items() for name in getattr(modeling_auto, mapping)]


def _shrunk(values: dict[str, Any], task: str) -> dict[str, Any]:
    depth, shrunk = values.get("num_hidden_layers"), {}
    for name, value in values.items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(name))]
        if isinstance(value, dict):
            value = _shrunk(value, task)
        elif value is None and re.fullmatch(UNSET, str(name)):
            value = sizes[-1] if name != "pad_token_id" else 1
        elif name == "use_cache":
            value = not any("mamba" in str(each) or "linear" in str(each) or "lru" in str(each) for each in values)
        elif isinstance(value, float) and "drop" in name:
            value = 0.0
        elif name in ("depths", "num_blocks") and isinstance(value, list | tuple):
            value = [1] * len(value)
        elif name == "conv_dim":
            value = [16] * len(value)
        elif isinstance(value, list | tuple) and len(value) == depth and name not in ("depths", "hidden_sizes"):
            value = [min(each, 48) if "size" in name else each for each in (value[0], value[-1])]
        elif type(value) is int and sizes and (task != "image" or name != "hidden_dim"):
            value = min(value, sizes[-1])
        shrunk[name] = value
    if "qk_rope_head_dim" in shrunk:
        shrunk = {name: each for name, each in shrunk.items() if name not in ("head_dim", "qk_head_dim")}
    return {name: each for name, each in shrunk.items() if name not in DERIVED}


def tiny_model(task: str, name: str) -> torch.nn.Module:
    import transformers

    default = transformers.AutoConfig.for_model(name)
    values = _shrunk(default.to_dict(), task) | SPECIAL.get(name, {})
    if task in ("seq2seq", "speech"):
        values |= {key: 1 for key in ("decoder_start_token_id", "pad_token_id") if values.get(key) is None}
    config, build = type(default).from_dict(values), getattr(transformers, TASKS[task][1]).from_config
    with torch.device("meta"):
        if sum(each.numel() for each in build(config).parameters()) > LARGEST:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    return build(config).float().train()


def batch_for(task: str, model: Any, seed: int) -> dict[str, torch.Tensor]:
    """The second sequence of a text is padded."""
    torch.manual_seed(seed)
    config, ids = model.config, torch.randint(3, 20, (2, 8))
    if task == "image":
        side = getattr(getattr(config, "vision_config", config), "image_size", 64)
        sides = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.randn(2, 3, *sides), "labels": torch.tensor([0, 1])}
    if task in ("ctc", "speech"):
        if model.main_input_name == "input_values":
            return {"input_values": torch.randn(2, 8000), "labels": ids}
        encoder = getattr(config, "encoder_config", config)
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        width = next((getattr(encoder, each) for each in names if hasattr(encoder, each)), 80)
        shape = (
            (2, width, FRAMES) if config.model_type == "whisper" else (2, FRAMES * (2 if task == "ctc" else 1), width)
        )
        mask = {"attention_mask": torch.ones(shape[:2], dtype=torch.long)} if task == "ctc" else {}
        return {"input_features": torch.randn(shape), **mask, "labels": ids[:, :4].clone()}
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
