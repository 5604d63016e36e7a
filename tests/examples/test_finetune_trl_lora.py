import re
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]


def test_the_merged_export_says_what_the_sharded_model_said(
    run_example: Callable[..., str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    from peft import PeftModel

    from examples.finetune_trl_lora import MODEL, answer

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    printed = run_example("finetune_trl_lora.py", "--output", tmp_path, ranks=2)
    tuned = re.search("sharded, with adapters: (.*)", printed)[1]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert answer(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tokenizer) == tuned
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    assert tuned.startswith("Arr") and not answer(base, tokenizer).startswith("Arr")
    assert answer(PeftModel.from_pretrained(base, tmp_path / "adapters"), tokenizer) == tuned
