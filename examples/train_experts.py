"""Train a small mixture of experts on bytes of text, with the experts split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/train_experts.py
"""

import argparse
import os

import torch
from pydoc_text import load_pydoc_text
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import autopar

BATCH_SIZE, LENGTH = 8, 64  # per rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50, help="optimizer steps (default: 50)")
    parser.add_argument("--ep", type=int, default=os.environ.get("WORLD_SIZE", 1), help="(default: all ranks)")
    arguments = parser.parse_args()

    text = torch.tensor(list(load_pydoc_text().encode()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        output_router_logits=True,  # adds the balance loss
    )
    example = {"input_ids": rows[:BATCH_SIZE], "labels": rows[:BATCH_SIZE]}
    model = autopar.compile(Qwen3MoeForCausalLM(config), autopar.Strategy(ep=arguments.ep), example_inputs=example)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    generator = torch.Generator().manual_seed(model.dp_rank)  # every rank has its own batch, as without ep
    for step in range(1, arguments.steps + 1):
        tokens = rows[torch.randint(len(rows), (BATCH_SIZE,), generator=generator)]
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if model.dp_rank == 0:
            print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    if model.dp_rank == 0:
        print(model.explain())  # ends with the rows that each expert got


if __name__ == "__main__":
    main()
