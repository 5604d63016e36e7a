"""The recipe for a mean over all tokens, run as the manual prints it."""

import re
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.support.marks import sweep
from tests.support.reference import assert_close, whole
from tests.support.zoo import VOCABULARY, ZOO

MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "logging.md"
SAMPLES, LENGTH = 10, 11
COUNTS = {1: [(7,), (0,)], 2: [(1, 100), (30, 0), (0, 0)], 4: [(1, 7, 30, 100), (0, 7, 0, 100), (0, 0, 0, 0)]}
SETUPS = {
    "call": (2, {"zero": 2}),
    "micro_batches": (2, {"zero": 3, "micro_batches": 3}),
    "call_on_four": (4, {"zero": 3}),
    "micro_batches_on_four": (4, {"zero": 1, "micro_batches": 3}),
    "tp": (4, {"zero": 1, "tp": 2}),
    "pp": (4, {"zero": 1, "pp": 2, "micro_batches": 3}),
}


def batch_with(valid: int, seed: int) -> dict[str, torch.Tensor]:
    """The valid labels fill the first rows, which leaves later micro-batches without any."""
    ids = torch.randint(VOCABULARY, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(seed))
    labels = torch.full_like(ids, -100)
    is_valid = torch.arange(SAMPLES * (LENGTH - 1)).view(SAMPLES, -1) < valid
    labels[:, 1:] = ids[:, 1:].where(is_valid, -100)
    return {"input_ids": ids, "labels": labels}


def follow_the_manual(name: str, strategy: dict) -> None:
    section = MANUAL.read_text().partition("## The mean over tokens")[2]
    setup, plain_call, in_pieces = re.findall(r"```python\n(.*?)```", section, re.S)
    if name == "t5":
        setup = setup.replace("[:, 1:]", "")
    reference = ZOO[name].model()
    model = autopar.compile(ZOO[name].model(), strategy, example_inputs=batch_with(7, 0))
    for counts in COUNTS[model.dp_size]:
        batches = [batch_with(valid, rank) for rank, valid in enumerate(counts)]
        names = {"torch": torch, "dist": dist, "model": model, "batch": batches[model.dp_rank]}
        exec(setup + (in_pieces if "micro_batches" in strategy else plain_call), names)

        expected = reference(**{key: torch.cat([each[key] for each in batches]) for key in batches[0]}).loss
        expected.backward()
        assert_close(names["mean_over_ranks"](names["loss"]), expected.item() if any(counts) else 0.0, "loss", 1e-5)
        for (label, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert_close(whole(ours.grad), theirs.grad, f"the gradient of {label}", ZOO[name].tolerance)
        model.zero_grad()
        reference.zero_grad()


@pytest.mark.parametrize(("name", "setup"), sweep(product(("llama", "t5"), SETUPS), [("llama", "micro_batches")]))
def test_uneven_and_absent_labels_give_the_mean_over_all_tokens(ranks, name, setup):
    world_size, strategy = SETUPS[setup]
    ranks.run(world_size, follow_the_manual, name, strategy)
