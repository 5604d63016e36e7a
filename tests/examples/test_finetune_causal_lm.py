import json
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.pydoc_text import load_pydoc_text

pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLER = "distilbert/distilgpt2"


def reference_losses(name: str, text: str, ranks: int, steps: int) -> tuple[list[float], set[bool]]:
    """Train in one process without autopar: each rank's batch in turn, gradients averaged. Also which were full."""
    paragraphs = [each.strip() for each in text.split("\n\n") if len(each.split()) > 1]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    generator = torch.Generator().manual_seed(0)
    losses, are_full = [], set()
    for _ in range(steps):
        mean_loss = 0.0
        for rows in torch.randint(len(paragraphs), (ranks, 2), generator=generator):
            texts = [paragraphs[row] for row in rows]
            batch = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
            are_full.add(bool(batch.attention_mask.all()))
            loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss / ranks
            loss.backward()
            mean_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_loss)
    return losses, are_full


def test_two_ranks_follow_the_reference_on_full_and_padded_batches(
    run_example: Callable[..., str], tmp_path: Path
) -> None:
    losses = tmp_path / "losses.json"
    run_example("finetune_causal_lm.py", "--no-dropout", "--losses", losses, "--dump-dir", tmp_path, ranks=2)
    expected, are_full = reference_losses(MODEL, load_pydoc_text(), ranks=2, steps=20)
    assert are_full == {True, False}
    assert json.loads(losses.read_text()) == pytest.approx(expected, abs=1e-4)
    lines = (tmp_path / "00_capture.txt").read_text().splitlines()
    attention = [each for each in lines if "= _scaled_dot_product_flash_attention_for_cpu(" in each]
    assert len(attention) == 30
    assert all(", 0.0, True" in each and "attn_mask" not in each for each in attention)


def test_plain_python_follows_the_reference_on_a_text_file(run_example: Callable[..., str], tmp_path: Path) -> None:
    text, losses = tmp_path / "text.txt", tmp_path / "losses.json"
    text.write_text(load_pydoc_text()[:5000], encoding="utf-8")
    options = ("--model", SMALLER, "--no-dropout", "--steps", 3, "--text", text, "--losses", losses)
    run_example("finetune_causal_lm.py", *options)
    expected, _ = reference_losses(SMALLER, text.read_text(encoding="utf-8"), ranks=1, steps=3)
    assert json.loads(losses.read_text()) == pytest.approx(expected, abs=1e-4)
