import json
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.pydoc_text import load_pydoc_text

pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]

MODEL = "distilbert/distilgpt2"


def reference_losses(text: str, ranks: int, steps: int) -> list[float]:
    """Train in one process without autopar: each rank's batch in turn, gradients averaged."""
    sequences = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids).unfold(0, 64, 64)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    generator = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(steps):
        mean_loss = 0.0
        for batch in sequences[torch.randint(len(sequences), (ranks, 2), generator=generator)]:
            loss = model(input_ids=batch, labels=batch).loss / ranks
            loss.backward()
            mean_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_loss)
    return losses


def test_two_ranks_follow_the_reference_for_twenty_steps(run_example: Callable[..., str], tmp_path: Path) -> None:
    losses = tmp_path / "losses.json"
    run_example("finetune_causal_lm.py", "--no-dropout", "--losses", losses, ranks=2)
    expected = reference_losses(load_pydoc_text(), ranks=2, steps=20)
    assert json.loads(losses.read_text()) == pytest.approx(expected, abs=1e-4)


def test_plain_python_follows_the_reference_on_a_text_file(run_example: Callable[..., str], tmp_path: Path) -> None:
    text, losses = tmp_path / "text.txt", tmp_path / "losses.json"
    text.write_text(load_pydoc_text()[:5000], encoding="utf-8")
    run_example("finetune_causal_lm.py", "--no-dropout", "--steps", 3, "--text", text, "--losses", losses)
    expected = reference_losses(text.read_text(encoding="utf-8"), ranks=1, steps=3)
    assert json.loads(losses.read_text()) == pytest.approx(expected, abs=1e-4)
