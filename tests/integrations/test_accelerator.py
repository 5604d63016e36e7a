"""One script under our Accelerator on several ranks, and under the plain one in one process with all their batches."""

import copy
from functools import partial

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import autopar
from tests.integrations.jobs import (
    GLOBAL_BATCH,
    TOLERANCE,
    as_under_torchrun,
    dp_size,
    fresh_accelerate,
    llama,
    samples,
    traces,
)
from tests.support.marks import sweep
from tests.support.reference import assert_close

STRATEGIES = {
    "zero3": (2, {"zero": 3}),
    "tp": (2, {"tp": 2}),
    "zero1": (2, {"zero": 1}),
    "pp": (2, {"pp": 2}),
    "cp": (2, {"cp": 2}),
    "zero_bubble": (2, {"pp": 2, "schedule": "zero_bubble"}),
    "dp_and_tp": (4, {"tp": 2, "zero": 2}),
    "dp_and_pp": (4, {"pp": 2, "zero": 3}),
}


def rows(count):
    return [each["input_ids"] for each in samples(count)]


def script(kind, dp, folder, resume=None, hook=False, dtype=torch.float64, dropout=0.0, **options):
    accelerator = kind(cpu=True, gradient_accumulation_steps=2, **options)
    original = llama(dtype, layers=2, tie_word_embeddings=True, attention_dropout=dropout)
    clipped = list(original.parameters())
    optimizer = torch.optim.SGD(clipped, lr=0.3, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8 ** (1 / dp))
    loaders = [DataLoader(rows(count), GLOBAL_BATCH // dp, generator=torch.Generator()) for count in (32, 7)]
    optimizer, model, loader, held_out, scheduler = accelerator.prepare(optimizer, original, *loaders, scheduler)
    assert accelerator.unwrap_model(model) is original
    if hook:
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: None)
    if resume:
        accelerator.load_state(resume)
        scheduler.scheduler.gamma = 0.8 ** (1 / dp)  # It is saved, and the job that saved it may have had another dp.
    log, counts = [], []
    for number, tokens in enumerate(accelerator.skip_first_batches(loader, 4) if resume else loader):
        with accelerator.accumulate(model):
            logits = model(tokens, use_cache=False).logits
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(clipped, 0.5) if accelerator.sync_gradients else 0.0
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        log.append([accelerator.reduce(loss.detach(), "mean").item(), float(norm), scheduler.get_last_lr()[0]])
        counts.append(traces(model) if model is not original else 0)
        if number == 3 and not resume:
            accelerator.save_state(folder / "state")
    assert counts[1] == counts[-1]
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([accelerator.gather_for_metrics(model(each).logits) for each in held_out])
    prompts = torch.stack(rows(2))[:, : 3 + getattr(accelerator, "dp_rank", 0)]
    answers = original.generate(prompts, max_new_tokens=2 + prompts.shape[1], do_sample=False)
    original.save_pretrained(
        folder / "model", is_main_process=accelerator.is_main_process, save_function=accelerator.save
    )
    accelerator.wait_for_everyone()
    return {
        "log": log[-4:],
        "earlier": log[:-4],
        "guesses": guesses,
        "answers": answers if accelerator.is_main_process else None,
        "seen": accelerator.reduce(torch.tensor(len(tokens))).item(),
        "weights": dict(accelerator.get_state_dict(model)),
        "exported": dict(transformers.LlamaForCausalLM.from_pretrained(folder / "model").state_dict()),
    }


def stock(folder, **options):
    with fresh_accelerate():
        return script(accelerate.Accelerator, 1, folder, **options)


def ours(strategy, folder, **options):
    with as_under_torchrun():
        return script(autopar.integrations.Accelerator, dp_size(strategy), folder, strategy=strategy, **options)


def without(results, *keys):
    return {key: value for key, value in results.items() if key not in keys}


def assert_same_run(results, expected, *ignored, tolerance=TOLERANCE):
    assert_close(without(results[0], *ignored), without(expected, *ignored), tolerance=tolerance)
    for each in results[1:]:
        assert_close(without(each, "answers", *ignored), without(expected, "answers", *ignored), tolerance=tolerance)


@pytest.mark.parametrize("name", sweep(STRATEGIES, ["zero3"]))
def test_a_script_trains_exports_and_resumes_as_under_the_plain_one(ranks, tmp_path, name):
    world_size, strategy = STRATEGIES[name]
    expected = stock(tmp_path / "stock")
    assert_same_run(ranks.run(world_size, ours, strategy, tmp_path), expected)
    assert (tmp_path / "state" / "autopar").is_dir() and not (tmp_path / "state" / "optimizer.bin").exists()
    assert_same_run(ranks.run(world_size, ours, strategy, tmp_path, resume=tmp_path / "state"), expected, "earlier")


@pytest.mark.wide
@pytest.mark.parametrize("strategy", [{"zero": 3}, {"tp": 2}], ids=str)
def test_state_moves_between_strategies_and_to_and_from_the_plain_one(ranks, tmp_path, strategy):
    expected = stock(tmp_path / "stock")
    ranks.run(2, ours, {"zero": 2}, tmp_path / "parts")
    ranks.run(2, ours, {"tp": 2}, tmp_path / "whole", hook=True)
    assert_same_run([stock(tmp_path / "again", resume=tmp_path / "whole" / "state")], expected, "earlier")
    for source in ("stock", "parts", "whole"):
        results = ranks.run(2, ours, strategy, tmp_path / "resumed", resume=tmp_path / source / "state")
        assert_same_run(results, expected, "earlier")


@pytest.mark.wide
@pytest.mark.parametrize("is_ours_last", [False, True])
def test_a_folder_that_both_accelerators_wrote_resumes_as_the_later_one(ranks, tmp_path, is_ours_last):
    runs = [partial(stock, tmp_path), lambda **options: ranks.run(2, ours, {"zero": 3}, tmp_path, **options)[0]]
    earlier, later = runs if is_ours_last else runs[::-1]
    earlier(dropout=0.5)
    expected = later()
    results = ranks.run(2, ours, {"zero": 3}, tmp_path / "resumed", resume=tmp_path / "state")
    assert_same_run(results, expected, "earlier")


@pytest.mark.wide
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("strategy", [{"zero": 3}, {"pp": 2}], ids=str)
def test_mixed_precision_stays_within_its_rounding(ranks, tmp_path, strategy, precision, dtype):
    exact = stock(tmp_path / "stock", dtype=torch.float32)
    results = ranks.run(2, ours, strategy, tmp_path, dtype=torch.float32, mixed_precision=precision)
    assert_close(results[0]["log"], exact["log"], tolerance=2 * torch.finfo(dtype).eps)
    assert results[0]["guesses"].dtype == torch.float32 and not torch.allclose(results[0]["guesses"], exact["guesses"])


@pytest.mark.wide
def test_a_pipeline_draws_the_same_dropout_in_both_runs_of_a_call(ranks, tmp_path):
    """Otherwise it would refuse the second run, whose output differs."""
    noisy = ranks.run(2, ours, {"pp": 2}, tmp_path, dropout=0.5)
    again = ranks.run(2, ours, {"pp": 2}, tmp_path, dropout=0.5, resume=tmp_path / "state")
    assert_same_run(again, noisy[0], "earlier")
    assert abs(noisy[0]["earlier"][0][0] - stock(tmp_path / "stock")["earlier"][0][0]) > TOLERANCE


def misuse(strategy, action, message):
    with as_under_torchrun():
        accelerator = autopar.integrations.Accelerator(strategy=strategy)
        model, tokens = accelerator.prepare(llama(layers=2)), torch.stack(rows(2))
        with pytest.raises(autopar.AutoparError, match=message):
            action(accelerator, model, tokens)


def embeds_first(accelerator, model, tokens):
    model(inputs_embeds=model.get_input_embeddings()(tokens))


def never_calls(accelerator, model, tokens):
    accelerator.backward(model.model(tokens).last_hidden_state.sum())


def plain_backward(accelerator, model, tokens):
    model(tokens, labels=tokens).loss.backward()


def changes_between_the_runs(accelerator, model, tokens):
    loss = model(tokens, labels=tokens).loss
    model.model.norm.variance_epsilon = 1.0
    accelerator.backward(loss)


@pytest.mark.parametrize(
    ("strategy", "action", "message"),
    sweep(
        cases := [
            ({"tp": 2}, embeds_first, "example_inputs"),
            ({"tp": 2}, never_calls, "example_inputs"),
            ({"pp": 2}, plain_backward, "accelerator.backward"),
            ({"pp": 2}, changes_between_the_runs, "second output differs"),
        ],
        cases[:2],
    ),
)
def test_what_would_lose_a_gradient_is_refused(ranks, strategy, action, message):
    ranks.run(2, misuse, strategy, action, message)


def two_models(kind, dp, folder):
    """A student and a frozen teacher, prepared apart from the optimizer, with a loss that is a module too."""
    accelerator = kind(cpu=True)
    student = llama()
    teacher = llama(layers=2).requires_grad_(False)
    optimizer = accelerator.prepare(torch.optim.Adagrad(student.parameters(), 0.1, initial_accumulator_value=0.1))
    student, teacher, distance = accelerator.prepare(student, teacher, nn.MSELoss())
    for number, tokens in enumerate(accelerator.prepare(DataLoader(rows(12), GLOBAL_BATCH // dp))):
        with torch.no_grad():
            target = teacher(input_ids=tokens).logits
        accelerator.backward(distance(student(input_ids=tokens).logits, target))
        optimizer.step()
        optimizer.zero_grad()
        if number == 1:
            accelerator.save_state(folder)
            accelerator.load_state(folder)
    return dict(accelerator.get_state_dict(student)), copy.deepcopy(accelerator.unwrap_model(student)).generate


def two_models_on_rank(strategy, folder):
    with as_under_torchrun():
        weights, generate = two_models(
            partial(autopar.integrations.Accelerator, strategy=strategy), dp_size(strategy), folder
        )
    assert isinstance(generate, partial), "A copy must not generate with the original's weights."
    return weights


@pytest.mark.wide
@pytest.mark.parametrize("strategy", [{"zero": 3}, {"tp": 2}], ids=str)
def test_several_models_are_each_compiled_and_saved(ranks, tmp_path, strategy):
    with fresh_accelerate():
        expected, _ = two_models(accelerate.Accelerator, 1, tmp_path / "stock")
    assert_close(ranks.run(2, two_models_on_rank, strategy, tmp_path / "ours"), [expected] * 2, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("compiled", "options", "message"),
    [({"precision": "fp16"}, {}, "must be scaled"), ({}, {"dynamo_backend": "inductor"}, "without Inductor")],
)
def test_a_compiled_model_that_disagrees_with_the_accelerator_is_refused(compiled, options, message):
    with fresh_accelerate(), pytest.raises(autopar.AutoparError, match=message):
        autopar.integrations.Accelerator(**options).prepare(autopar.compile(nn.Linear(2, 2), compiled))
