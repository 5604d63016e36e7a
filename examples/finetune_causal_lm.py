"""Fine-tune a pretrained Hugging Face language model with sharded gradients and optimizer state.

torchrun --standalone --nproc-per-node 2 examples/finetune_causal_lm.py
python examples/finetune_causal_lm.py --text my_notes.txt
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from pydoc_text import load_pydoc_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import autopar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 2  # per rank
LENGTH = 32  # longer paragraphs are cut, and shorter ones padded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="hub name or folder (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="UTF-8 file to train on (default: Python's documentation)")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps (default: 20)")
    parser.add_argument("--zero", type=int, choices=range(4), default=2, help="sharding stage (default: 2)")
    parser.add_argument("--no-dropout", action="store_true", help="turn dropout off, to compare runs")
    parser.add_argument("--losses", type=Path, help="write each step's loss to this JSON file")
    parser.add_argument("--dump-dir", type=Path, help="write a full batch's program after each pass here")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else load_pydoc_text()
    paragraphs = [each.strip() for each in text.split("\n\n") if len(each.split()) > 1]
    if not paragraphs:
        parser.error("the text has no paragraph of two words or more")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(texts: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.train(not arguments.no_dropout)
    # A batch without padding runs causal attention with no mask. The first padded one gets a trace of its own.
    full = encode([max(paragraphs, key=len)] * BATCH_SIZE)
    model = autopar.compile(
        model, autopar.Strategy(zero=arguments.zero), example_inputs=full, dump_dir=arguments.dump_dir
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)  # made after compile

    generator = torch.Generator().manual_seed(0)
    losses = []
    for step in range(1, arguments.steps + 1):
        # All ranks draw the same global batch, and each takes its own share.
        rows = torch.randint(len(paragraphs), (model.dp_size, BATCH_SIZE), generator=generator)
        loss = model(**encode([paragraphs[row] for row in rows[model.dp_rank]])).loss  # moved to model.device
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean_loss = loss.detach() / model.dp_size
        if model.dp_size > 1:
            dist.all_reduce(mean_loss)
        losses.append(mean_loss.item())
        if model.dp_rank == 0:
            print(f"step {step:3}  loss {losses[-1]:.4f}", flush=True)

    if arguments.losses and model.dp_rank == 0:
        arguments.losses.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
