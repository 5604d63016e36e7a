"""Well-known model sizes, as the fields of a transformers config."""

from typing import Any


def _gpt3(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": hidden,
        "n_head": heads,
        "n_positions": 2048,
        "activation_function": "gelu_pytorch_tanh",
    }


def _llama(layers: int, hidden: int, heads: int, width: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "intermediate_size": width,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    }


PRESETS: dict[str, dict[str, Any]] = {
    "gpt3-1.3b": _gpt3(24, 2048, 16),
    "gpt3-6.7b": _gpt3(32, 4096, 32),
    "gpt3-175b": _gpt3(96, 12288, 96),
    "llama-8b": _llama(32, 4096, 32, 14336),
    "llama-70b": _llama(80, 8192, 64, 28672),
    "llama-405b": _llama(126, 16384, 128, 53248),
    "t5-11b": {
        "model_type": "t5",
        "num_layers": 24,
        "d_model": 1024,
        "num_heads": 128,
        "d_kv": 128,
        "d_ff": 65536,
        "decoder_start_token_id": 0,
    },
}


def find_preset(name: str) -> dict[str, Any] | None:
    """Letter case, hyphens and Llama's version number do not matter."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "").replace("llama3.1", "llama")

    spellings = (plain(name), plain(name.lower().replace("llama3-", "llama").replace("llama-3-", "llama")))
    return next((fields for key, fields in PRESETS.items() if plain(key) in spellings), None)
