"""Decoding on sharded and split weights gives eager's tokens."""

import pytest
import torch
import torch.distributed as dist

import autopar
from tests.runtime.state.test_memory import measure_peak_bytes
from tests.support.marks import sweep
from tests.support.zoo import ZOO, GptBlock, NanoGpt, Workload, next_tokens

STRATEGIES = {
    "zero2": (2, {"zero": 2}),
    "zero3": (2, {"zero": 3}),
    "zero3 even": (3, {"zero": 3, "partition": "even"}),
    "tp": (2, {"tp": 2}),
    "tp zero3": (4, {"tp": 2, "zero": 3}),
    "pp zero3": (4, {"pp": 2, "zero": 3}),
    "disk": (2, {"zero": 3, "offload": "disk"}),
}


def compiled(workload, strategy):
    example = workload.batch() if "tp" in strategy or "pp" in strategy else None
    strategy = {"zero": 0, "sequence_parallel": False, **strategy}
    return autopar.compile(workload.model(), strategy, example_inputs=example).eval(), workload.model().eval()


def decode(name, strategy):
    model, twin = compiled(ZOO[name], strategy)
    prompt = ZOO[name].batch(model.dp_rank, size=1 + model.dp_rank, length=3 + model.dp_rank)["input_ids"]
    # One replica finishes after two tokens and another after nine.
    count = 9 if model.dp_rank == 1 else 2
    common = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0, "input_ids": prompt}
    for options in ({}, {"num_beams": 3}, {"do_sample": True}):
        outputs = []
        for each in (model, twin):
            torch.manual_seed(5 if each is twin or dist.get_rank() % strategy.get("tp", 1) == 0 else 6)
            outputs.append(each.generate(**common, **options, output_logits=True, return_dict_in_generate=True))
        assert torch.equal(outputs[0].sequences, outputs[1].sequences)
        torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-5, atol=1e-5)
        assert outputs[0].past_key_values is not None


CASES = [(name, key) for name in ("gpt2", "llama", "t5", "lora_llama") for key in STRATEGIES]


@pytest.mark.parametrize(("name", "key"), sweep(CASES, [("t5", "zero3"), ("gpt2", "tp")]))
def test_greedy_beam_and_sampled_tokens_are_eagers(ranks, name, key):
    ranks.run(STRATEGIES[key][0], decode, name, STRATEGIES[key][1])


class Decoder(NanoGpt):
    def __init__(self):
        super().__init__()
        self.blocks.extend(GptBlock(0.0) for _ in range(10))

    def generate(self, tokens, count):
        for _ in range(count):
            tokens = torch.cat((tokens, self(tokens)[0][:, -1:].argmax(-1)), 1)
        return tokens


OWN = Workload(Decoder, next_tokens)


def share_of_the_model_gathered():
    model, twin = compiled(OWN, {"zero": 3})
    prompt = OWN.batch(model.dp_rank, size=1, length=2)["tokens"]
    assert torch.equal(model.generate(prompt, 1 + 2 * model.dp_rank), twin.generate(prompt, 1 + 2 * model.dp_rank))
    _, peak_bytes = measure_peak_bytes(lambda: None, lambda _: model.generate(prompt, 2))
    return peak_bytes / sum(each.nbytes for each in twin.parameters())


def test_a_models_own_method_never_gathers_the_whole_model(ranks):
    assert 0 < max(ranks.run(2, share_of_the_model_gathered)) < 0.3


def one_rank_fails_and_then_runs_short():
    model, twin = compiled(OWN, {"zero": 3})
    prompt = OWN.batch(size=1, length=2)["tokens"]
    if model.dp_rank:
        with pytest.raises(IndexError):
            model.generate(prompt + 1000, 2)
    else:
        assert torch.equal(model.generate(prompt, 2), twin.generate(prompt, 2))
    with pytest.raises(autopar.AutoparError, match=r"rank 0 is in generate.*as many batches"), torch.no_grad():
        model.eval()
        model.head.weight.norm() if model.dp_rank else model.generate(prompt, 2)


def test_a_rank_that_fails_serves_the_others_and_one_with_a_batch_fewer_is_told(ranks):
    ranks.run(2, one_rank_fails_and_then_runs_short)


def in_low_precision(zero):
    workload = Workload(Decoder, next_tokens, dtype=torch.float32)
    model, twin = compiled(workload, {"zero": zero, "precision": "bf16"})
    prompt = workload.batch(model.dp_rank, size=1, length=3)["tokens"]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for parameter in (each for each in twin.parameters() if each.ndim > 1):
            parameter.copy_(parameter.bfloat16())
        expected = twin.generate(prompt, 2)
    assert torch.equal(model.generate(prompt, 2), expected)


@pytest.mark.parametrize("zero", sweep([2, 3], []))
def test_precision_decodes_as_autocast_does(ranks, zero):
    ranks.run(2, in_low_precision, zero)


def differing_settings():
    from transformers import GenerationConfig, LogitsProcessorList, SuppressTokensLogitsProcessor

    model, twin = compiled(ZOO["gpt2"], {"tp": 2})
    prompt, rank = ZOO["gpt2"].batch(size=1)["input_ids"], dist.get_rank()
    with pytest.raises(autopar.AutoparError, match="different batches or settings"):
        model.generate(prompt, GenerationConfig(do_sample=True, temperature=1.0 + rank, max_new_tokens=2))
    best = twin.generate(prompt, max_new_tokens=1)[0, -1].item()
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor([best])] * rank)
    with pytest.raises(autopar.AutoparError, match="different batches or settings"):
        model.generate(prompt, max_new_tokens=1, logits_processor=processors)


@pytest.mark.wide
def test_tensor_parallel_ranks_that_decode_differently_are_refused(ranks):
    ranks.run(2, differing_settings)
