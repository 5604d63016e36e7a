"""A transformers config.json, with its numbers in the types that transformers wants and its sizes within limits."""

import dataclasses
import difflib
import json
import math
import re
import tempfile
import typing
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.formats.documents import Entry, read_document
from autopar.units import split_quantity

_LARGEST_MIB = 16
"""The names of 21,000 classes take about 2 MiB."""
_LIMITS = {
    re.compile(r"(^|_)(n?layers|n_?layer|blocks|depths?|stages|repeats)($|_per_)"): 2**11,
    re.compile(r"(^|_)(experts|heads?|codebooks|quantizers)$"): 2**16,
    re.compile(r"^image_size$"): 2**13,
    re.compile(r"^num_(labels|classes)$"): 2**20,
}
"""By key, the counts over which a config's or a model's constructor loops."""
_WHOLE = re.compile(
    r"(^|_)(n|d|num|sizes?|dims?|ids?|heads|layers|depths?|rank|channels|section|indices|length|window|embeddings)($|_)"
)
_TEXT = re.compile(r"label|name|version")


def read_config(transformers: Any, reference: str) -> Any:
    """The config of a file, a folder or a name on the hub. No code that comes with it is run."""
    path = Path(reference, "config.json") if Path(reference).is_dir() else Path(reference)
    if Path(reference).exists():
        document = read_document(path, "Model config", largest_mib=_LARGEST_MIB, unique_keys=False)
        if not document.is_table:
            document.refuse("a table of keys and values")
        values, source = document.value, document.source
    else:
        values, source = transformers.PreTrainedConfig.get_config_dict(reference)[0], reference
    if "model_type" in values:
        values["model_type"] = _model_type(transformers, Entry(source, "model_type", values["model_type"]))
    values = checked_values(transformers, values, source)
    values.pop("configuration_files", None)
    # AutoConfig reads only files, and does more than look `model_type` up.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values), encoding="utf-8")
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            reason = " ".join(str(error).replace(folder, reference).split())[:300]
            raise AutoparError(f"{source}: transformers refuses it. Correct it there. {reason}") from error
    config.name_or_path = reference
    return config


def _model_type(transformers: Any, entry: Entry) -> str:
    kinds = {each.lower(): each for each in transformers.CONFIG_MAPPING.keys()}  # noqa: SIM118
    if entry.word not in kinds:
        near = difflib.get_close_matches(entry.word[:100], kinds, n=1, cutoff=0.8)
        example = kinds[near[0]] if near else "llama"
        entry.refuse(f"a type that transformers has, such as {example!r}, since code from the hub is never run")
    return kinds[entry.word]


def checked_values(
    transformers: Any, values: dict[str, Any], source: str, config_class: Any = None, *, declared_only: bool = False
) -> dict[str, Any]:
    """`values` with `"32"` and `32.0` as the numbers that they mean, in sub-configs too.

    A config that will be saved again takes `declared_only`, which leaves alone the keys that its class does not know.
    """
    kind = values.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    declared = dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ()
    annotations = {each.name: each.type for each in declared}
    aliases, parts = getattr(config_class, "attribute_map", {}), getattr(config_class, "sub_configs", {})

    def checked(key: str, value: Any) -> Any:
        name = aliases.get(key, key)
        if isinstance(value, list):
            return [checked(key, each) for each in value]
        if isinstance(value, dict):
            if _TEXT.search(key):
                return value
            return checked_values(transformers, value, source, parts.get(name), declared_only=declared_only)
        if name in annotations or not declared_only:
            value = _as_number(key, value, _leaf_types(annotations.get(name)))
        limit = next((most for pattern, most in _LIMITS.items() if pattern.search(key)), None)
        if limit and isinstance(value, int | float) and value > limit:
            raise AutoparError(f"{source}: {key} = {value} is over the limit of {limit:,}. Check the value.")
        return value

    return {key: checked(key, value) for key, value in values.items()}


def _leaf_types(annotation: Any) -> set[Any]:
    arguments = typing.get_args(annotation)
    return {leaf for each in arguments for leaf in _leaf_types(each)} if arguments else {annotation}


def _as_number(key: str, value: Any, types: set[Any]) -> Any:
    """Where the config's class does not declare the key, its name tells counts from text."""
    number, unit = split_quantity(value)
    if unit or not math.isfinite(number):
        return value
    if types & {int, float}:
        is_whole = int in types and not (float in types and isinstance(value, float))
    elif types & {bool, str} or (_TEXT.search(key) and not _WHOLE.search(key)):
        return value
    else:
        is_count = _WHOLE.search(key) and "scale" not in key
        is_whole = bool(is_count) or str(value).strip().lstrip("-").isdigit()
    if isinstance(value, int) and is_whole:
        return value
    return int(number) if is_whole and number.is_integer() else number


def usual_model_class(transformers: Any, config: Any) -> Any:
    """The architecture that the config names, or else the usual one to train."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    sees = ("IMAGE_TEXT_TO_TEXT",) if getattr(config, "vision_config", None) else ()
    for task in (*sees, "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    return transformers.MODEL_MAPPING[type(config)]
