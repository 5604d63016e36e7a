"""Expert parallelism equals the reference, however the tokens are routed."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import autopar
from autopar.errors import StrategyError
from autopar.ir import ops
from autopar.ir.facts import facts
from autopar.kernels.experts import GROUPED_PRODUCT
from tests.support.marks import sweep
from tests.support.reference import adamw, assert_close, check_training, sgd, train, train_step, whole
from tests.support.zoo import FLOAT32, TEXT_SIZES, ZOO, Workload, padded_tokens, tokens

SIZES = TEXT_SIZES | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "use_cache": False, "initializer_range": 0.1}


def mixture(name, **options):
    import transformers

    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    routed = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    own = {
        "Mixtral": {"num_local_experts": 4},
        "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 16},
        "DeepseekV3": {**latent, **routed, "moe_intermediate_size": 16, "num_key_value_heads": 4},
        "GptOss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    }[name]
    return getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**SIZES | own | options))


def with_lora(**targets):
    import peft

    return peft.get_peft_model(mixture("Qwen3Moe"), peft.LoraConfig(r=2, **targets))


def lopsided():
    """Every token goes to the first two experts, so one rank gets them all and the others none."""
    model = mixture("GptOss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data = torch.tensor([20.0, 19.0, 0.0, 0.0])
    return model


MODELS = {name: partial(mixture, name) for name in ("Mixtral", "Qwen3Moe", "DeepseekV3", "GptOss")}
OTHERS = {
    "balance loss": partial(mixture, "Mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
    "lora beside": partial(with_lora, target_modules=["q_proj", "v_proj"]),
    "lora on experts": partial(with_lora, target_modules=[], target_parameters=["experts.down_proj"]),
    "lopsided": lopsided,
}


def workload(name, inputs=tokens):
    return Workload((MODELS | OTHERS)[name], inputs, tolerance=FLOAT32, dtype=torch.float32)


@pytest.mark.parametrize(("name", "ep"), sweep(product(MODELS, (2, 4)), [("DeepseekV3", 2)]))
def test_it_equals_the_reference(ranks, name, ep):
    ranks.run(ep, check_training, workload(name, padded_tokens), {"ep": ep})


def unequal_batches(run):
    """Only one rank's batch is padded, and the ranks' lengths and their numbers of micro-batches differ."""
    optimizer = sgd(run.model.parameters())
    for step in range(3):
        for rank in run.turns():
            batch = run.batch(step, rank, size=1 if rank == step else 3, length=5 + 4 * rank)
            batch = batch if rank else {name: each for name, each in batch.items() if name != "attention_mask"}
            run.record("loss", train_step(run, batch))
        run.update(optimizer)


@pytest.mark.wide
@pytest.mark.parametrize("name", sweep(OTHERS, ["lopsided"]))
def test_awkward_mixtures_and_batches(ranks, name):
    ranks.run(2, check_training, workload(name, padded_tokens), {"ep": 2, "zero": 3}, unequal_batches)


STRATEGIES = {
    **{f"zero{zero}": (4, {"zero": zero}) for zero in range(4)},
    "hybrid": (4, {"zero": 2, "shard_size": 2}),
    "micro-batches": (2, {"zero": 1, "micro_batches": 2}),
    "recompute": (4, {"zero": 3, "recompute": "full"}),
    "offload": (4, {"zero": 3, "offload": "cpu"}),
    "offload alone": (2, {"zero": 0, "offload": "cpu"}),
    "skip_padding": (2, {"skip_padding": True}),
    "tp": (4, {"tp": 2, "zero": 1, "sequence_parallel": True}),
    "pp": (4, {"pp": 2, "micro_batches": 2, "zero": 2}),
    "cp": (4, {"cp": 2, "zero": 2}),
    "all": (8, {"pp": 2, "cp": 2, "zero": 3, "micro_batches": 3, "schedule": "zero_bubble"}),
}


@pytest.mark.parametrize("name", sweep(STRATEGIES, []))
def test_it_composes(ranks, name):
    size, strategy = STRATEGIES[name]
    ranks.run(
        size, check_training, workload("Qwen3Moe", padded_tokens), strategy | {"ep": 2}, unequal_batches, deadline=400
    )


@pytest.mark.wide
@pytest.mark.parametrize(("size", "zero"), [(2, 0), (4, 1), (4, 3)])
def test_an_optimizer_that_needs_whole_tensors(ranks, size, zero):
    optimizer = partial(torch.optim.Adafactor, lr=0.01)
    ranks.run(size, check_training, workload("Mixtral"), {"ep": 2, "zero": zero}, train, optimizer=optimizer)


def compiled(name, strategy):
    return autopar.compile(workload(name).model(), strategy, example_inputs=workload(name).batch())


def in_16_bits(strategy):
    def gradient(model, ranks, scale=1):
        for rank in ranks:
            (model(**workload("Qwen3Moe").batch(rank)).loss / scale).backward()
        return torch.cat([whole(each.grad).flatten() for each in model.parameters()]).double()

    model = compiled("Qwen3Moe", strategy | {"precision": "bf16"})
    ours, everyone = gradient(model, [model.dp_rank]), (range(model.dp_size), model.dp_size)
    nodes = [node for graph in model.graphs.values() for node in graph.graph.nodes if node.target is GROUPED_PRODUCT]
    assert {facts(node).value.dtype for node in nodes} == {torch.bfloat16}
    truth = gradient(workload("Qwen3Moe").model(), *everyone)
    with torch.autocast("cpu"):
        rival = gradient(workload("Qwen3Moe").model(), *everyone)
    assert (ours - truth).norm() <= 2 * (rival - truth).norm()


@pytest.mark.parametrize(("size", "ep", "zero"), sweep([(2, 1, 2), (2, 2, 0), (4, 2, 2), (4, 2, 3)], []))
def test_experts_obey_precision(ranks, size, ep, zero):
    ranks.run(size, in_16_bits, {"ep": ep, "zero": zero})


def described():
    model = compiled("DeepseekV3", {"ep": 2, "zero": 0})
    model(**workload("DeepseekV3").batch(model.dp_rank)).loss.backward()
    experts = model.model.layers[0].mlp.experts.down_proj
    assert experts.shard.local.untyped_storage().nbytes() == experts.nbytes // 2
    line = next(each for each in model.explain().splitlines() if "layers.0.mlp.experts: " in each)
    assert sum(map(int, line.split(": ")[1].split())) == 2 * 3 * 7 * 2
    nodes = list(model._engine.explanation.outcomes[-1].program.nodes)
    start = next(each for each in nodes if each.target is ops.start_all_to_all)
    between = nodes[nodes.index(start) : nodes.index(*start.users)]
    assert sum(ops.name_of(each) == "mm" and "shared" in facts(each).module for each in between) == 3


@pytest.mark.wide
def test_a_rank_holds_its_experts_reports_their_loads_and_overlaps_the_shared_ones(ranks):
    ranks.run(2, described)


def resumed(folder):
    import transformers

    def steps(model, optimizer, numbers):
        for step in numbers:
            model(**workload("Mixtral").batch(10 * step + model.dp_rank)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return autopar.full_state_dict(model)

    model = compiled("Mixtral", {"ep": 4, "zero": 1})
    steps(model, optimizer := adamw(model.parameters(), eps=1e-3), range(2))
    autopar.save(folder / "checkpoint", model, optimizer)
    expected = steps(model, optimizer, range(2, 4))
    for strategy in ({"zero": 2}, {"ep": 2, "zero": 3}, {"ep": 2, "zero": 2}):
        model = compiled("Mixtral", strategy)
        autopar.load(folder / "checkpoint", model, optimizer := adamw(model.parameters(), eps=1e-3))
        assert_close(steps(model, optimizer, range(2, 4)), expected, str(strategy), FLOAT32)
    model.save_pretrained(folder / "export")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    assert_close(dict(plain.state_dict()), dict(autopar.full_state_dict(model)), "the export")
    example, prompt = workload("Mixtral").batch(), workload("Mixtral").batch(model.dp_rank)["input_ids"]
    options = {"max_new_tokens": 2 + model.dp_rank, "do_sample": False}
    for zero in (0, 2, 3):
        model = autopar.from_pretrained(folder / "export", {"ep": 2, "zero": zero}, example_inputs=example)
        assert_close(dict(autopar.full_state_dict(model)), dict(plain.state_dict()), "the loaded model")
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


@pytest.mark.wide
def test_checkpoints_exports_and_generation(ranks, tmp_path):
    ranks.run(4, resumed, tmp_path)


def refusals():
    dense, mixed = ZOO["llama"], Workload(partial(mixture, "Mixtral", num_local_experts=3), tokens, dtype=None)
    cases = [(dense, 2, "found no experts"), (mixed, 2, "the 3 experts.*use ep=1"), (dense, 4, "Use ep=1, 2")]
    for each, ep, message in cases:
        with pytest.raises(StrategyError, match=message):
            autopar.compile(each.model(), {"ep": ep}, example_inputs=each.batch())
    with pytest.raises(StrategyError, match="example_inputs"):
        autopar.compile(nn.Linear(2, 2), {"ep": 2})


@pytest.mark.wide
def test_a_degree_that_cannot_work_is_refused(ranks):
    ranks.run(2, refusals)
