"""`adapt` on Trainers that are not the plain one, against each of them in one process."""

import os
from functools import partial
from unittest import mock

import accelerate
import pytest
import torch
import transformers

import autopar
from autopar.integrations import adapt
from tests.integrations.jobs import TOLERANCE, VOCABULARY, as_under_torchrun, dp_size, llama, samples, t5, traces
from tests.support.reference import assert_close

STEPS = 6
STRATEGIES = {"zero3": {"zero": 3}, "tp": {"tp": 2}, "pp": {"pp": 2}, "cp": {"cp": 2, "zero": 3}}


def settings(folder, dp, **changes):
    # TRL's evaluation averages over batches and not over tokens, so there each is one sample.
    batch = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 1}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False, "logging_steps": 1}
    steps = {"max_steps": STEPS, "gradient_accumulation_steps": 2, "save_steps": 2, "learning_rate": 0.01}
    return {"output_dir": str(folder), "optim": "adamw_torch", "adam_epsilon": 1e-4} | batch | quiet | steps | changes


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(count, *columns):
    """Of all lengths, so that the ranks' batches differ in shape."""
    from datasets import Dataset

    generator = torch.Generator().manual_seed(count)

    def text():
        length = int(torch.randint(2, 9, (), generator=generator))
        return "".join(f" w{number}" for number in torch.randint(3, VOCABULARY, (length,), generator=generator)) + " "

    return Dataset.from_list([{name: text() for name in columns} for _ in range(count)])


def on_disk(dataset, folder):
    with accelerate.PartialState().main_process_first():
        if not folder.exists():
            dataset.save_to_disk(folder)
    return dataset.load_from_disk(folder)


def adapters():
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)


def sft(wrap, folder, dp, lora=False, tied=False, **changes):
    import trl

    args = trl.SFTConfig(**settings(folder, dp, pad_to_multiple_of=None, **changes))
    data = {"train_dataset": texts(48, "prompt", "completion"), "eval_dataset": texts(4, "prompt", "completion")}
    model = llama(torch.float32, layers=2, tie_word_embeddings=tied)
    return wrap(trl.SFTTrainer)(
        model, args, **data, processing_class=tokenizer(), peft_config=(lora and adapters()) or None
    )


def dpo(wrap, folder, dp, lora=False, **changes):
    import trl

    args = trl.DPOConfig(**settings(folder, dp, pad_to_multiple_of=None, **changes))
    data = {name: texts(count, "prompt", "chosen", "rejected") for name, count in (("train", 48), ("eval", 4))}
    if args.precompute_ref_log_probs:  # TRL shares the results through a file beside the dataset's.
        data = {name: on_disk(each, folder / name) for name, each in data.items()}
    return wrap(trl.DPOTrainer)(
        llama(torch.float32, layers=2),
        None if lora else llama(torch.float32, layers=2),
        args,
        **{f"{name}_dataset": each for name, each in data.items()},
        processing_class=tokenizer(),
        peft_config=adapters() if lora else None,
    )


def generated(prediction):
    """It changes with any token."""
    weights = 1 + torch.arange(prediction.predictions.size).view(prediction.predictions.shape).numpy()
    return {"tokens": float((prediction.predictions * weights).sum())}


def seq2seq(wrap, folder, dp):
    generating = {"predict_with_generate": True, "generation_num_beams": 2, "generation_max_length": 6}
    args = transformers.Seq2SeqTrainingArguments(**settings(folder, dp, **generating))
    model = t5()
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    # T5 takes a mean for each batch, so the ranks' batches need equally many labels.
    model.accepts_loss_kwargs = False
    rows = [{"input_ids": each["input_ids"], "labels": each["input_ids"].flip(0)} for each in samples(56)]
    return wrap(transformers.Seq2SeqTrainer)(model, args, None, rows[:48], rows[48:], compute_metrics=generated)


class Penalised(transformers.Trainer):
    """Its own constructor, and a loss that calls `self.model` with an argument of its own making."""

    def __init__(self, strength, **options):
        super().__init__(**options)
        self.strength, self.model_accepts_loss_kwargs = strength, False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = self.model(inputs["input_ids"].flip(1), use_cache=False)
        loss = (output.logits[..., 0] - 1).square().mean() + self.strength * output.logits.square().mean()
        return (loss, output) if return_outputs else loss


def penalised(wrap, folder, dp):
    args = transformers.TrainingArguments(**settings(folder, dp, optim="sgd", learning_rate=0.1))
    return wrap(Penalised)(0.5, model=llama(layers=2), args=args, train_dataset=samples(48), eval_dataset=samples(4))


TRAINERS = {
    "seq2seq": seq2seq,
    "own": penalised,
    "sft": sft,
    "sft_lora": partial(sft, lora=True),
    "sft_tied_sgd": partial(sft, tied=True, optim="sgd", learning_rate=0.3, max_grad_norm=0.0),
    "dpo": dpo,
    "dpo_lora": partial(dpo, lora=True),
    "dpo_synced": partial(dpo, sync_ref_model=True, ref_model_sync_steps=2, optim="sgd", learning_rate=0.3),
    "dpo_ahead": partial(dpo, lora=True, precompute_ref_log_probs=True),
}
CASES = [
    *((name, strategy) for name in TRAINERS for strategy in ("zero3", "tp")),
    *((name, "pp") for name in ("seq2seq", "own", "sft_tied_sgd", "dpo_lora")),
    ("sft_tied_sgd", "cp"),
]


class TraceCounter(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.counts = trainer, []

    def on_step_end(self, *args, **kwargs):
        models = (self.trainer.model_wrapped, getattr(self.trainer, "ref_model", None))
        self.counts.append([traces(each) for each in models if isinstance(each, autopar.ParallelModule)])


def train(name, wrap, folder, dp, resume=None):
    with mock.patch.dict(os.environ, CI="1"):  # TRL then reports nothing to the hub.
        trainer = TRAINERS[name](wrap, folder, dp)
    trainer.add_callback(counter := TraceCounter(trainer))
    trainer.train(resume_from_checkpoint=resume)
    assert counter.counts[1] == counter.counts[-1], trainer.model_wrapped.explain()
    logged = [each for each in trainer.state.log_history if "grad_norm" in each]
    keys = {"loss", "grad_norm", "entropy", "rewards/margins"} | (set() if resume else {"num_tokens"})
    results = {key: [each[key] for each in logged] for key in keys & logged[0].keys()}
    results |= {key: value for key, value in trainer.evaluate().items() if key in ("eval_loss", "eval_tokens")}
    return trainer, results


def train_on_rank(name, strategy, folder, resume=None):
    with as_under_torchrun():
        trainer, results = train(
            name, lambda cls: partial(adapt(cls), strategy=strategy), folder, dp_size(strategy), resume
        )
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        assert type(model.get_input_embeddings().weight) is not torch.nn.Parameter, "It is not sharded."
    return results


@pytest.mark.wide
@pytest.mark.parametrize(("name", "strategy"), CASES)
def test_it_trains_and_resumes_as_the_stock_class_does(ranks, tmp_path, name, strategy):
    _, expected = train(name, lambda cls: cls, tmp_path / "stock", 1)
    assert len(set(expected["loss"])) == STEPS
    tolerance = TOLERANCE if name in ("seq2seq", "own") else 1e-4
    for results in ranks.run(2, train_on_rank, name, STRATEGIES[strategy], tmp_path / "ours"):
        assert_close(results, expected, tolerance=tolerance)
    if name != "dpo_synced":  # TRL does not save the reference model.
        expected.pop("num_tokens", None)
        start = str(tmp_path / "ours" / "checkpoint-2")
        for results in ranks.run(2, train_on_rank, name, STRATEGIES[strategy], tmp_path / "again", start):
            assert_close(results, expected, tolerance=tolerance)


def test_adapt_gives_one_subclass_for_each_trainer_and_refuses_anything_else():
    assert autopar.integrations.Trainer is adapt(transformers.Trainer)
    assert adapt(adapted := adapt(Penalised)) is adapted and issubclass(adapted, Penalised)
    with pytest.raises(autopar.AutoparError, match="subclass"):
        adapt(torch.nn.Linear)
