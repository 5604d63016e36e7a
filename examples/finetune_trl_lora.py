"""Fine-tune a chat model with LoRA through TRL, and export it merged, for plain transformers.

torchrun --standalone --nproc-per-node 2 examples/finetune_trl_lora.py
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import autopar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi"},
    **{
        "Cuba": "Havana",
        "Greece": "Athens",
        "Canada": "Ottawa",
        "Ireland": "Dublin",
        "Spain": "Madrid",
        "Mali": "Bamako",
    },
}
HELD_OUT = "Italy"


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"The capital of {country}?"}]


def answer(model: torch.nn.Module, tokenizer: AutoTokenizer) -> str:
    prompt = tokenizer.apply_chat_template(question(HELD_OUT), add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False, use_cache=True)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="hub name or folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=15, help="optimizer steps (default: 15)")
    parser.add_argument("--strategy", type=json.loads, default={"zero": 3}, help='as JSON (default: {"zero": 3})')
    parser.add_argument("--output", type=Path, default=Path("trl-lora"), help="folder to write (default: %(default)s)")
    arguments = parser.parse_args()

    # The model learns a manner of speaking, which shows in its answer about a country that it has not seen here.
    dataset = Dataset.from_list(
        [
            {"prompt": question(country), "completion": [{"role": "assistant", "content": f"Arr, that be {city}!"}]}
            for country, city in CAPITALS.items()
        ]
    )
    has_gpu = torch.cuda.is_available()
    config = SFTConfig(
        str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        pad_to_multiple_of=None,
        activation_checkpointing=False,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = autopar.integrations.adapt(SFTTrainer)(  # the changed line, with the next
        strategy=arguments.strategy,
        model=arguments.model,
        args=config,
        train_dataset=dataset,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]),
    )
    trainer.train()

    # All ranks make these calls, since each holds a part of the weights.
    tokenizer, folder = trainer.processing_class, arguments.output / "merged"
    tuned = answer(trainer.model, tokenizer)
    trainer.save_model(str(arguments.output / "adapters"))
    trainer.model.merge_and_unload().save_pretrained(folder)

    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(folder)
        exported = answer(AutoModelForCausalLM.from_pretrained(folder), tokenizer)
        print(f"sharded, with adapters: {tuned}\nmerged, in plain transformers: {exported}")


if __name__ == "__main__":
    main()
