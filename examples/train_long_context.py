"""Train a small Llama on long runs of text, with the sequence split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/train_long_context.py
"""

import argparse
import os

import torch
from pydoc_text import load_pydoc_text
from transformers import LlamaConfig, LlamaForCausalLM

import autopar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps (default: 20)")
    parser.add_argument("--length", type=int, default=8192, help="bytes in a sequence (default: 8192)")
    parser.add_argument("--cp", type=int, default=os.environ.get("WORLD_SIZE", 1), help="(default: all ranks)")
    arguments = parser.parse_args()

    text = torch.tensor(list(load_pydoc_text().encode()))
    if not 2 <= arguments.length <= len(text):
        parser.error(f"--length must be from 2 to {len(text)}")
    rows = text[: len(text) // arguments.length * arguments.length].view(-1, 1, arguments.length)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=arguments.length,
    )
    example = {"input_ids": rows[0], "labels": rows[0]}
    model = autopar.compile(LlamaForCausalLM(config), autopar.Strategy(cp=arguments.cp), example_inputs=example)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    generator = torch.Generator().manual_seed(model.dp_rank)  # the ranks of a cp group pass the same, whole batch
    for step in range(1, arguments.steps + 1):
        tokens = rows[int(torch.randint(len(rows), (), generator=generator))]
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step:3}  loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
