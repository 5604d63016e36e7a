"""Fine-tune T5 of any size on any number of ranks, validate with beam search, and export it for plain transformers.

torchrun --standalone --nproc-per-node 2 examples/finetune_t5.py --output run
torchrun --standalone --nproc-per-node 8 examples/finetune_t5.py --output run --model ./t5-11b --bf16 \\
    --train pairs.jsonl --validation held_out.csv

Weights must be safetensors; save_pretrained converts a model that has only pickles.
Started again with the same --output, on any number of ranks, it goes on from the last checkpoint.
"""

import argparse
import json
import math
import random
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from text_pairs import Pair, read_pairs, spelled_numbers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import autopar

IGNORED = -100


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def parse_arguments() -> tuple[argparse.Namespace, list[Pair], list[Pair]]:
    """Also returns the training and the validation pairs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def option(name: str, default: Any, meaning: str, **more: Any) -> None:
        kind = {int: positive}.get(type(default), type(default))
        parser.add_argument(name, default=default, help=f"{meaning} (default: %(default)s)", **{"type": kind, **more})

    option("--model", "google-t5/t5-small", "hub name or folder")
    option("--output", Path("t5-run"), "folder for the checkpoint, the log and the export", type=Path)
    parser.add_argument("--train", type=Path, help="JSONL or CSV file (default: spelling out numbers)")
    parser.add_argument("--validation", type=Path, help="likewise (default: a tenth of --train, 16 pairs at most)")
    parser.add_argument("--encoding", help="of those files, such as cp1252 (default: UTF-8 or UTF-16)")
    option("--source-field", "source", "the input's key or column")
    option("--target-field", "target", "the output's key or column")
    option("--source-length", 512, "tokens kept")
    option("--target-length", 54, "tokens kept and generated")
    option("--batch-size", 8, "pairs per step over all ranks")
    option("--steps", 40, "optimizer steps")
    option("--learning-rate", 1e-3, "of torch's Adafactor, relative to each tensor's size")
    option("--save-every", 10, "steps between checkpoints")
    option("--beams", 3, "for validation")
    option("--zero", 3, "sharding stage", type=int, choices=range(4))
    option("--recompute", "full", "what backward computes again", choices=("none", "selective", "full", "auto"))
    option("--timeout", 3600, "seconds that a rank waits for the others, as during a download")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--no-dropout", action="store_true", help="turn dropout off, to compare runs")
    arguments = parser.parse_args()

    def read(path: Path) -> list[Pair]:
        try:
            pairs = read_pairs(path, arguments.source_field, arguments.target_field, arguments.encoding)
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
        return pairs or parser.error(f"{path} is empty")

    training = read(arguments.train) if arguments.train else spelled_numbers(2000)
    if arguments.validation:
        return arguments, training, read(arguments.validation)
    held_out = min(16, len(training) // 10)
    return arguments, training[held_out:], training[:held_out]


def pairs_of_step(pairs: list[Pair], step: int, size: int) -> list[Pair]:
    """It depends on the step alone, so a run resumes on the same data whatever the number of ranks."""
    places = [divmod(each, len(pairs)) for each in range(step * size, (step + 1) * size)]
    orders = {epoch: random.Random(epoch).sample(range(len(pairs)), len(pairs)) for epoch in dict(places)}
    return [pairs[orders[epoch][position]] for epoch, position in places]


def encode(tokenizer: Any, pairs: list[Pair], source_length: int, target_length: int) -> dict[str, torch.Tensor]:
    sources, targets = map(list, zip(*pairs, strict=True))
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    inputs = tokenizer(sources, max_length=source_length, **options)
    labels = tokenizer(text_target=targets, max_length=target_length, **options)
    return {
        "input_ids": inputs.input_ids,
        "attention_mask": inputs.attention_mask,
        "labels": labels.input_ids.masked_fill(labels.attention_mask == 0, IGNORED),
    }


def own_share(model: Any, tokenizer: Any, pairs: list[Pair], arguments: argparse.Namespace) -> tuple[Any, list[Pair]]:
    """A rank that is left without a pair still has to serve the others, so it borrows one."""
    own = pairs[model.dp_rank :: model.dp_size]
    batch = encode(tokenizer, own or pairs[:1], arguments.source_length, arguments.target_length)
    return {name: each.to(model.device) for name, each in batch.items()}, own


def total(model: Any, value: torch.Tensor) -> torch.Tensor:
    value = value.detach().clone()
    if model.dp_size > 1:
        dist.all_reduce(value)
    return value


def validate(model: Any, tokenizer: Any, pairs: list[Pair], arguments: argparse.Namespace) -> list[dict[str, str]]:
    """On every rank, the prediction for each pair."""
    model.eval()
    rows = {}
    for start in range(0, len(pairs), arguments.batch_size):
        batch, own = own_share(model, tokenizer, pairs[start : start + arguments.batch_size], arguments)
        del batch["labels"]
        tokens = model.generate(**batch, num_beams=arguments.beams, max_new_tokens=arguments.target_length)
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        for number, ((source, target), text) in enumerate(zip(own, texts, strict=False)):
            rows[start + model.dp_rank + number * model.dp_size] = {"source": source, "target": target, "output": text}
    shares: list[Any] = [rows] * model.dp_size
    if model.dp_size > 1:
        dist.all_gather_object(shares, rows)
    return [row for _, row in sorted(item for share in shares for item in share.items())]


def main() -> None:
    arguments, training, validation = parse_arguments()
    checkpoint, export = arguments.output / "checkpoint", arguments.output / "model"
    arguments.output.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    strategy = autopar.Strategy(
        zero=arguments.zero,
        recompute=arguments.recompute,
        precision="bf16" if arguments.bf16 else None,
        optimizer="adafactor",
    )
    overrides = {"dropout_rate": 0.0} if arguments.no_dropout else {}
    model = autopar.from_pretrained(
        arguments.model,
        strategy,
        model_class=AutoModelForSeq2SeqLM,
        dtype=torch.float32,
        timeout=arguments.timeout,
        **overrides,
    ).train()
    optimizer = torch.optim.Adafactor(model.parameters(), lr=arguments.learning_rate)
    data = {"batch size": arguments.batch_size, "checksum": zlib.crc32(json.dumps(training).encode())}
    losses: list[float] = []
    if (checkpoint / "autopar-checkpoint.json").exists():
        saved = autopar.load(checkpoint, model, optimizer)
        if saved["data"] != data:
            raise SystemExit(f"{checkpoint} is of other training data or another --batch-size. Give a new --output.")
        losses, optimizer.param_groups[0]["lr"] = saved["losses"], arguments.learning_rate

    def say(text: str) -> None:
        if model.dp_rank == 0:
            print(text, flush=True)

    if losses:
        say(f"resuming after step {len(losses)}")
    for step in range(len(losses), arguments.steps):
        batch, own = own_share(model, tokenizer, pairs_of_step(training, step, arguments.batch_size), arguments)
        # Gradients are averaged over the ranks, so this weight makes the loss the mean over all their tokens.
        tokens = (batch["labels"] != IGNORED).sum() * bool(own)
        loss = model(**batch).loss * (tokens * model.dp_size / total(model, tokens))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total(model, loss).item() / model.dp_size)
        say(f"step {step + 1:4}  loss {losses[-1]:.4f}")
        if not math.isfinite(losses[-1]):
            raise SystemExit(
                "The loss is not finite. The last checkpoint is intact: resume with a lower --learning-rate."
            )
        if len(losses) % arguments.save_every == 0 or len(losses) == arguments.steps:
            autopar.save(checkpoint, model, optimizer, extra={"losses": losses, "data": data})

    predictions = validate(model, tokenizer, validation, arguments)
    right = sum(row["output"].strip() == row["target"].strip() for row in predictions)
    say(f"validation: {right} of {len(predictions)} exactly right")
    model.save_pretrained(export)
    if model.dp_rank == 0:
        tokenizer.save_pretrained(export)
        log = {"losses": losses, "validation": predictions}
        (arguments.output / "log.json").write_text(json.dumps(log, indent=2), encoding="utf-8")
    say(f"exported to {export}")


if __name__ == "__main__":
    try:
        main()
    except autopar.AutoparError as error:
        raise SystemExit(str(error)) from None
