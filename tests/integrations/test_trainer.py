"""Our Trainer on several ranks against the plain one in one process, which takes all their batches at once."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import autopar
from tests.integrations.jobs import (
    GLOBAL_BATCH,
    TOLERANCE,
    as_under_torchrun,
    dp_size,
    fresh_accelerate,
    llama,
    lora,
    samples,
    t5,
)
from tests.support.marks import sweep
from tests.support.reference import assert_close

EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def with_decoder_inputs(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"decoder_input_ids": batch["input_ids"].roll(1, 1)}


def token_mean(output, labels, num_items_in_batch):
    """As the manual prints it."""
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "libraries.md").read_text()
    exec(re.search(r"def token_mean.*?(?=```)", manual, re.S)[0], names := {"F": torch.nn.functional})
    return names["token_mean"](output, labels, num_items_in_batch)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(24))


def arguments(folder, dp=1, **changes):
    batch = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), GLOBAL_BATCH // dp)
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "logging_steps": 1}
    steps = {"max_steps": 3, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    return transformers.TrainingArguments(
        str(folder), **batch | quiet | steps | {"max_grad_norm": 1.2, "include_num_input_tokens_seen": "all"} | changes
    )


def run(kind, args, *, build=llama, stream=False, resume=None, own_optimizer=False, **options):
    model = build()
    if own_optimizer:
        options["optimizers"] = (torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), None)
    trainer = kind(model, args, train_dataset=Stream() if stream else samples(20), eval_dataset=samples(8), **options)
    trainer.train(resume_from_checkpoint=resume)
    logged = [each for each in trainer.state.log_history if "grad_norm" in each]
    results = {key: [each[key] for each in logged] for key in ("loss", "grad_norm", "learning_rate")}
    results |= {"tokens": trainer.state.num_input_tokens_seen, "flos": trainer.state.total_flos}
    results |= {"eval": trainer.evaluate()["eval_loss"], "logits": trainer.predict(samples(5)).predictions}
    trainer.save_model()
    assert not args.torch_compile or trainer.model_wrapped.strategy.compiler == "inductor"
    return results


def run_on_rank(folder, strategy, changes, options):
    with as_under_torchrun():
        args = arguments(folder, dp_size(strategy), **changes)
        return run(autopar.integrations.Trainer, args, strategy=strategy, **options)


def compare(ranks, folder, world_size, strategy, changes, **options):
    plain = {name: value for name, value in changes.items() if name != "torch_compile"}
    expected = run(transformers.Trainer, arguments(folder / "plain", **plain), **options)
    for results in ranks.run(world_size, run_on_rank, folder / "ours", strategy, changes, options):
        assert_close(results, expected, tolerance=TOLERANCE)
    return expected


def weights(folder):
    from safetensors.torch import load_file

    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def deep_llama():
    return llama(layers=2)


T5 = {"build": t5, "data_collator": with_decoder_inputs, "compute_loss_func": token_mean}
CASES = {
    **{f"zero{zero}": (2, {"zero": zero}, {}, {}) for zero in range(4)},
    "tp": (2, {"tp": 2}, {"gradient_checkpointing": True}, {}),
    "dp_and_tp": (4, {"tp": 2, "zero": 3}, {}, {}),
    "stream": (4, {"tp": 2, "zero": 1}, {}, {"stream": True}),
    "smoothing": (2, {"zero": 2}, {"label_smoothing_factor": 0.1, "gradient_checkpointing": True}, {}),
    "own_optimizer": (2, {"zero": 3}, {}, {"own_optimizer": True}),
    "adafactor": (2, {"zero": 3, "offload": "cpu"}, {"optim": "adafactor", "learning_rate": 0.01}, {}),
    "t5": (2, {"zero": 3}, {}, T5),
    "pipeline": (2, {"pp": 2}, {}, {"build": deep_llama}),
    "dp_and_pipeline": (4, {"pp": 2, "zero": 1}, {"label_smoothing_factor": 0.1}, {"build": deep_llama}),
    "own_loss_in_pipeline": (2, {"pp": 2}, {}, T5),
    "torch_compile": (2, {"zero": 2}, {"torch_compile": True}, {}),
    "lora": (2, {"zero": 3}, EVERY_STEP | {"load_best_model_at_end": True, "save_only_model": True}, {"build": lora}),
}


@pytest.mark.parametrize("case", sweep(CASES, ["zero3"]))
def test_it_trains_evaluates_and_saves_as_the_plain_one_does(ranks, tmp_path, case):
    world_size, strategy, changes, options = CASES[case]
    compare(ranks, tmp_path, world_size, strategy, changes, **options)
    assert_close(weights(tmp_path / "ours"), weights(tmp_path / "plain"), tolerance=TOLERANCE)
    assert weights(tmp_path / "ours")


@pytest.mark.wide
def test_it_resumes_under_another_strategy_and_ends_on_the_best_model(ranks, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    changes = EVERY_STEP | best | {"optim": "adamw_torch_fused", "learning_rate": 0.01}
    expected = compare(ranks, tmp_path, 2, {"zero": 3}, changes)
    for source, strategy in (("ours", {"tp": 2}), ("plain", {"zero": 2})):
        options = {"resume": str(tmp_path / source / "checkpoint-1")}
        for results in ranks.run(2, run_on_rank, tmp_path / f"from_{source}", strategy, changes, options):
            assert_close(results, expected, tolerance=TOLERANCE)


def losses_of_the_saved_run(kind, folder, dp, resume=None, **options):
    model = llama(torch.float32)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(48, (32, 7))]
    saved = {
        "optim": "adamw_torch_fused",
        "learning_rate": 0.01,
        "max_grad_norm": 1.0,
        "gradient_accumulation_steps": 1,
    }
    trainer = kind(model, arguments(folder, dp, max_steps=4, **saved), train_dataset=rows, **options)
    trainer.train(resume_from_checkpoint=resume)
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def resume_the_saved_run(folder):
    with as_under_torchrun():
        start = str(Path(__file__).parents[1] / "files" / "trainer_checkpoint_v1")
        return losses_of_the_saved_run(autopar.integrations.Trainer, folder, 1, start, strategy={"tp": 2})


@pytest.mark.wide
def test_what_the_first_release_saved_at_stage_3_resumes(ranks, tmp_path):
    expected = losses_of_the_saved_run(transformers.Trainer, tmp_path, 1)
    assert_close(ranks.run(2, resume_the_saved_run, tmp_path), [expected] * 2, tolerance=TOLERANCE)


def run_from_files(folder):
    with as_under_torchrun():
        args = arguments(folder / "ours", 2, activation_checkpointing=True)
        build = partial(autopar.from_pretrained, folder / "start", {"zero": 3})
        return run(autopar.integrations.Trainer, args, build=build)


@pytest.mark.wide
def test_it_takes_a_model_that_was_loaded_shard_by_shard(ranks, tmp_path):
    llama().save_pretrained(tmp_path / "start")
    expected = run(transformers.Trainer, arguments(tmp_path / "plain"))
    assert_close(ranks.run(2, run_from_files, tmp_path), [expected] * 2, tolerance=TOLERANCE)


def noisy_llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**llama().config.to_dict() | {"attention_dropout": 0.3})
    )


@pytest.mark.wide
def test_a_resumed_run_repeats_dropout_noise_and_loss_scale(ranks, tmp_path):
    changes = {
        "save_strategy": "steps",
        "save_steps": 2,
        "neftune_noise_alpha": 5.0,
        "fp16": True,
        "optim": "adamw_torch",
    }
    expected = ranks.run(2, run_on_rank, tmp_path, {"zero": 2}, changes, {"build": noisy_llama})
    options = {"build": noisy_llama, "resume": str(tmp_path / "checkpoint-2")}
    assert_close(ranks.run(2, run_on_rank, tmp_path / "again", {"zero": 2}, changes, options), expected)


def largest_logit(prediction):
    return {"rows": len(prediction.predictions), "largest": prediction.predictions.max()}


def evaluate_untrained(kind, folder, **options):
    trainer = kind(args=arguments(folder), model_init=lambda: llama(), compute_metrics=largest_logit, **options)
    metrics = trainer.evaluate(samples(7))
    gathered = trainer.accelerator.gather_for_metrics(["a name"])
    return [metrics[f"eval_{name}"] for name in ("loss", "rows", "largest")] + [len(gathered)]


def evaluate_on_rank(folder):
    with as_under_torchrun():
        return evaluate_untrained(autopar.integrations.Trainer, folder, strategy={"tp": 2})


@pytest.mark.wide
def test_metrics_count_each_sample_once_under_tp_without_training(ranks, tmp_path):
    expected = evaluate_untrained(transformers.Trainer, tmp_path)
    assert_close(ranks.run(2, evaluate_on_rank, tmp_path), [expected] * 2, tolerance=TOLERANCE)


def single_precision():
    return llama(torch.float32)


@pytest.mark.wide
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_stays_within_its_rounding(ranks, tmp_path, precision, dtype):
    exact = run(transformers.Trainer, arguments(tmp_path / "plain"), build=single_precision)
    results = ranks.run(2, run_on_rank, tmp_path, {"zero": 2}, {precision: True}, {"build": single_precision})[0]
    assert_close(results, exact, tolerance=torch.finfo(dtype).eps)
    assert abs(results["logits"] - exact["logits"]).max() > TOLERANCE


@pytest.mark.wide
def test_a_compiled_model_trains_without_a_process_group(tmp_path):
    expected = run(transformers.Trainer, arguments(tmp_path))
    results = run(autopar.integrations.Trainer, arguments(tmp_path), build=lambda: autopar.compile(llama()))
    assert_close(results, expected, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "strategy", "message"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, {"zero": 3}, "Keep one"),
        ({"torch_compile": True, "torch_compile_backend": "cudagraphs"}, {}, "Inductor"),
        ({"fsdp": True}, {}, "zero=3"),
        ({"auto_find_batch_size": True}, {}, "memory_budget"),
        ({"mixed_precision": "bf16"}, {"precision": "fp16"}, "Make them equal"),
        ({}, {"tp": 2}, "tp=2"),
        ({}, {"micro_batches": 3}, "gradient_accumulation_steps=2"),
    ],
)
def test_conflicts_are_refused(tmp_path, changes, strategy, message):
    args = arguments(tmp_path)
    vars(args).update(changes)
    with pytest.raises(autopar.AutoparError, match=message):
        autopar.integrations.Trainer(llama(), args, strategy=strategy)


SCRIPT = """
import sys, torch
from tests.integrations.test_trainer import arguments, autopar, run
results = run(autopar.integrations.Trainer, args := arguments(sys.argv[1], 2), strategy={"zero": 3})
torch.save(results["loss"], f"{sys.argv[1]}/{args.process_index}.pt")
"""


@pytest.mark.wide
def test_it_runs_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, *launch, script, tmp_path], env=environment, check=True)
    expected = run(transformers.Trainer, arguments(tmp_path / "plain"))["loss"]
    assert_close([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], [expected] * 2, tolerance=TOLERANCE)


@pytest.mark.wide
def test_importing_autopar_does_not_import_transformers():
    libraries = {"transformers", "accelerate", "lightning"}
    check = f"import sys, autopar.integrations; assert not {libraries} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.wide
def test_a_second_run_into_one_folder_ends_on_its_own_best_model(tmp_path):
    def trained(folder, **changes):
        model, rows = llama(torch.float32), [{"input_ids": row, "labels": row} for row in torch.arange(28).view(4, 7)]
        with fresh_accelerate():
            given = arguments(folder, 1, **EVERY_STEP | {"max_steps": 1, "load_best_model_at_end": True} | changes)
            autopar.integrations.Trainer(model, given, train_dataset=rows, eval_dataset=rows).train()
        return dict(model.state_dict())

    trained(tmp_path / "used", learning_rate=0.5)
    assert_close(*(trained(tmp_path / name, learning_rate=0.001, save_only_model=True) for name in ("used", "new")))


@pytest.mark.wide
@pytest.mark.parametrize("is_ours_last", [False, True])
def test_a_checkpoint_that_both_trainers_wrote_resumes_as_the_later_one(tmp_path, is_ours_last):
    def trained(kind, rate, resume=None):
        model, rows = llama(torch.float32), [{"input_ids": row, "labels": row} for row in torch.arange(28).view(4, 7)]
        changes = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": rate}
        with fresh_accelerate():
            kind(model, arguments(tmp_path, **changes), train_dataset=rows).train(resume_from_checkpoint=resume)
        return dict(model.state_dict())

    kinds = [transformers.Trainer, autopar.integrations.Trainer]
    earlier, later = kinds if is_ours_last else kinds[::-1]
    trained(earlier, 0.1)
    expected = trained(later, 0.01)
    assert_close(trained(autopar.integrations.Trainer, 0.01, str(tmp_path / "checkpoint-1")), expected, tolerance=1e-5)


class FreshOptimizer(transformers.Trainer):
    def _load_optimizer_and_scheduler(self, folder):
        pass


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "edits"), [(FreshOptimizer, False), (transformers.Trainer, True)])
def test_a_resumed_run_starts_from_the_weights_that_were_saved_last(tmp_path, kind, edits):
    def resumed(kind, folder):
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(28).view(4, 7)]
        changes = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}
        with fresh_accelerate():
            first = kind(llama(torch.float32), arguments(folder, **changes), train_dataset=rows)
            first.train()
            if edits:
                first.save_model(str(folder / "checkpoint-2"))
        with fresh_accelerate():
            second = kind(llama(torch.float32), arguments(folder, **changes), train_dataset=rows)
            second.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        return dict(second.model.state_dict())

    ours = resumed(autopar.integrations.adapt(kind), tmp_path / "ours")
    assert_close(ours, resumed(kind, tmp_path / "plain"), tolerance=1e-4)


@pytest.mark.wide
def test_saving_the_model_leaves_a_folder_named_autopar_alone(tmp_path):
    (notes := tmp_path / "autopar" / "notes.txt").parent.mkdir()
    notes.write_text("mine")
    with fresh_accelerate():
        autopar.integrations.Trainer(llama(torch.float32), arguments(tmp_path, save_only_model=True)).save_model()
    assert list(notes.parent.iterdir()) == [notes]
