"""A model built in `deferred()` gets, bit for bit, the values that the same code gives on a CPU."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar import AutoparError
from autopar.loading.deferred import DeferredTensor
from autopar.loading.recipe import Recipe
from autopar.loading.slots import slots_of
from autopar.loading.twister import skip_draw
from tests.support.marks import sweep

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0, check_stride=True)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
BUILDERS = {}


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def pair():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))


@builder
def edits_through_data():
    model = pair()
    model[0].bias.data.fill_(-4.6)
    model[0].weight.data[1] *= 2
    model[1].weight.data = torch.randn(6, 6) * model[0].weight.data
    model[1].bias.data = torch.tensor([1.0, 2, 3, 4, 5, 6])
    return model


@builder
def aliases_and_views():
    model = pair()
    weight, flat = model[0].weight.data, model[1].weight.detach().view(-1)
    weight.t()[::2].normal_()
    weight.diagonal().add_(1)
    flat[3:9].copy_(weight[:, 0])
    weight.mul_(3)  # After it was read.
    weight[weight > 1] = 0
    model.left, model.right = map(nn.Parameter, torch.rand(2, 5).unbind())
    model.turned = nn.Parameter(torch.rand(2, 5).t_().unsqueeze_(0).contiguous())
    model.joined = nn.Parameter(torch.cat([weight, weight], out=torch.empty(1).resize_(0)))
    return model


@builder
def given_weights():
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    model = nn.Sequential(
        nn.Embedding(3, 4, _weight=torch.full((3, 4), -4.6)),
        nn.Embedding.from_pretrained(torch.from_numpy(table)),
        nn.Embedding(3, 4, padding_idx=1),
        nn.Linear(4, 3),
        nn.Linear(4, 3),
    )
    model[2].weight.data[0] = torch.from_numpy(table[0])
    model[3].weight.data = shared = torch.tensor(table)
    model[4].load_state_dict({"weight": torch.from_numpy(table), "bias": torch.ones(3)})
    shared.neg_()
    table += 1
    model.given = nn.Parameter(torch.tensor([1.0, 2]))
    model.given.data = noise = torch.randn(2)
    noise.mul_(2)
    return model


@builder
def ties_and_casts():
    model = nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6))
    model[1].weight = model[0].weight
    model.to(torch.bfloat16).double()
    nn.init.uniform_(model[1].weight[0].data)
    return model


@builder
def copies():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    encoder.register_buffer("table", torch.rand(4, 2))
    encoder.row = encoder.table[1]
    twin = copy.deepcopy(encoder)
    twin.layers[1].linear1.bias.data.zero_()
    twin.row.fill_(5)
    return nn.ModuleList([encoder, twin, pickle.loads(pickle.dumps(pair()))])


@builder
def values_read():
    model = nn.Sequential(*(nn.Linear(4, 2 + int(rate * 8)) for rate in torch.linspace(0, 0.5, 3).tolist()))
    model[0].weight.data /= model[0].weight.std().item()
    model[1].bias.data.fill_(float(model[2].weight.detach().numpy().max()))
    if model[1].weight.sum() > -100:
        model.large = nn.Parameter(model[2].weight.data[model[2].weight > 0])
    model.rates = nn.Parameter(torch.tensor([each.item() for each in torch.rand(3)]))
    assert f"{torch.ones(()):.1f}" == "1.0"
    return model


@builder
def calls_that_bypass_ops():
    ramp = torch.arange(1.0, 7)
    with torch.autocast("cpu"):
        rounded = torch.rand(2, 2) @ torch.rand(2, 2)
    return nn.ParameterList(
        [
            rounded,
            torch.tensor([ramp[1], ramp.sum()]) * ramp.new_tensor([1, 2]),
            ramp.new(3).normal_().apply_(math.exp),
            ramp.tensor_split(torch.arange(1, 3))[2].clone(),
            torch.sparse_coo_tensor(torch.arange(6)[None], ramp, check_invariants=True).to_dense(),
            nn.LSTM(3, 3)(torch.rand(2, 1, 3))[0].detach(),
        ]
    )


@builder
def initialisers():
    model = nn.Sequential(*(nn.Linear(20, 30) for _ in range(5)), nn.Conv2d(4, 4, 3))
    nn.init.trunc_normal_(model[0].weight, std=1, a=-1, b=1)
    nn.init.trunc_normal_(model[1].weight, a=0.5, b=0.8)
    nn.init.orthogonal_(model[2].weight)
    nn.init.sparse_(model[3].weight, 0.5)
    nn.init.eye_(model[4].weight)
    nn.init.dirac_(model[5].weight)
    model.legacy = nn.Parameter(torch.Tensor(3, 4).uniform_())
    model.skipped = nn.utils.skip_init(nn.Linear, 3, 3, bias=False)
    nn.init.xavier_normal_(model.skipped.weight)
    model.complex = nn.Parameter(torch.randn(3, dtype=torch.complex64).conj() * 2)
    return model


@builder
def generators():
    generator = torch.Generator().manual_seed(3)
    model = pair()
    nn.init.normal_(model[0].weight, generator=generator)
    model.drawn = nn.Parameter(torch.randn(3, generator=generator) + torch.rand(3, generator=generator))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(9)
        model.append(nn.Linear(2, 2))
    model.register_buffer("order", torch.multinomial(torch.rand(9), 4) + torch.randperm(4))
    model.register_buffer("state", generator.get_state())
    return model.append(nn.Linear(2, 2))


@builder
def large_draws():
    model = nn.Sequential(nn.Linear(1031, 1021), nn.Linear(3, 3), nn.Embedding(1031, 1021), nn.Linear(3, 3))
    model.drawn = nn.Parameter(torch.randn(1031, 1021)[-1] + torch.rand(1031, 1021)[-1])
    return model


@builder
def buffers_and_attributes():
    model = pair()
    waves = torch.zeros(5, 4)
    angles = torch.arange(5).unsqueeze(1) * torch.exp(torch.arange(0, 4, 2) * -math.log(100))
    waves[:, 0::2], waves[:, 1::2] = angles.sin(), angles.cos()
    model.register_buffer("waves", waves.unsqueeze(0), persistent=False)
    model.register_buffer("first", model[0].weight.detach().clone())
    model.mask, model.listed = torch.ones(3, 3).tril().bool(), [torch.rand(2)]
    return model


@builder
def default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return nn.ParameterList([torch.arange(3) / 7, torch.randn(3)])
    finally:
        torch.set_default_dtype(torch.float32)


@builder
def forward_in_the_constructor():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.LazyLinear(3))
    features = model(torch.randn(2, 2, 5, 5))
    model[-1].bias.data -= features.detach().mean(0)
    return model


@builder
def parametrizations():
    norms = nn.utils.parametrizations
    return nn.ModuleList([norms.weight_norm(nn.Linear(4, 4)), norms.spectral_norm(nn.Linear(4, 4)), nn.LSTM(3, 3)])


@builder
def channels_last():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).to(memory_format=torch.channels_last)
    nn.init.normal_(model[1].weight)
    return model


def from_config(kind, auto="AutoModel", **sizes):
    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **sizes))


@builder
def llama_with_lora():
    base = from_config("llama", "AutoModelForCausalLM", **SIZES, vocab_size=20, tie_word_embeddings=True)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, use_dora=True, modules_to_save=["norm"]))


@builder
def resized_gpt2():
    model = from_config("gpt2", "AutoModelForCausalLM", vocab_size=40, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    model.resize_token_embeddings(44)
    return model


@builder
def pissa():
    return peft.get_peft_model(pair(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights="pissa"))


WIDE = {
    "t5": partial(from_config, "t5", vocab_size=20, d_model=16, d_kv=4, d_ff=24, num_layers=1),
    "bert": partial(from_config, "bert", "AutoModelForMaskedLM", **SIZES, vocab_size=20),
    "vit": partial(from_config, "vit", **SIZES, image_size=8, patch_size=4),
    "swin": partial(from_config, "swin", embed_dim=8, depths=[1, 1], num_heads=[1, 2], image_size=56),
    "mixtral": partial(from_config, "mixtral", **SIZES, vocab_size=20, num_key_value_heads=2, num_local_experts=3),
    "mamba": partial(from_config, "mamba", hidden_size=8, vocab_size=20, num_hidden_layers=1),
    "wav2vec2": partial(from_config, "wav2vec2", **SIZES, conv_dim=(8,), conv_kernel=(4,), conv_stride=(2,)),
}


def tensors_of(model):
    return {slot.name: slot.tensor.detach() for slot in slots_of(model)}


@pytest.mark.parametrize("name", sweep(BUILDERS | WIDE, list(BUILDERS)))
def test_values_and_the_generator_equal_those_of_a_cpu_build(name):
    build = (BUILDERS | WIDE)[name]
    torch.manual_seed(1)
    real, next_draw = build(), torch.randn(3)
    torch.manual_seed(1)
    with autopar.deferred():
        model = build()
    assert_same(torch.randn(3), next_draw)
    assert any(isinstance(each, DeferredTensor) for each in model.parameters())
    autopar.compile(model, {"zero": 0})
    assert_same(tensors_of(model), tensors_of(real))
    assert_same(getattr(model, "listed", []), getattr(real, "listed", []))
    described = [[(key, type(p), p.requires_grad) for key, p in each.named_parameters()] for each in (model, real)]
    assert described[0] == described[1]


@pytest.mark.parametrize("method", ["normal_", "uniform_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_skipped_draw_leaves_the_generator_as_a_real_one_does(method, dtype):
    drawn, skipped = (torch.Generator().manual_seed(4) for _ in range(2))
    for numel in (1031 * 1021, 624 * 40):
        getattr(torch.empty(numel, dtype=dtype), method)(generator=drawn)
        assert skip_draw(skipped, method, dtype, numel)
        assert_same(*(torch.randn(701, generator=each) for each in (drawn, skipped)))


def test_building_computes_no_large_tensor(monkeypatch):
    monkeypatch.setattr(Recipe, "_replay", lambda *_: pytest.fail("A value was computed."))
    with autopar.deferred():
        model = nn.Sequential(*(nn.Linear(2**19, 2**19, bias=False) for _ in range(2))).bfloat16()
    assert sum(each.nbytes for each in model.parameters()) == 2**40


def test_edits_after_the_block_are_kept():
    def edit(model):
        model[0].bias.data.fill_(-4.6)
        nn.init.trunc_normal_(model[0].weight, a=-1, b=1)
        model[1].load_state_dict(nn.Linear(6, 6).state_dict())
        model[1].bias.data = torch.ones(6)
        model.register_buffer("average", model[0].weight.detach() / 2)
        model.waves.add_(1)
        return model.double()

    torch.manual_seed(1)
    real = edit(buffers_and_attributes())
    torch.manual_seed(1)
    with autopar.deferred():
        model = buffers_and_attributes()
    autopar.compile(edit(model))
    assert_same(tensors_of(model), tensors_of(real))


def test_edits_that_cannot_be_kept_are_refused():
    with autopar.deferred():
        model = pair()
        with pytest.raises(AutoparError, match="after the block"):
            autopar.compile(model)
    alias = model[0].weight.data
    with pytest.raises(ValueError, match="read-only"):
        alias.numpy()[0] = 1
    with pytest.raises(AutoparError, match="no storage"):
        alias.untyped_storage()
    with pytest.raises(AutoparError, match="set_"):
        torch.empty(0).set_(alias)
    plain = pair()
    plain[0].weight.data = alias
    with pytest.raises(AutoparError, match="kept no values"):
        autopar.compile(plain)
    autopar.compile(model)
    with pytest.raises(AutoparError, match="compiled model's parameter"):
        alias.zero_()


def test_a_refused_compile_can_be_tried_again_and_the_model_can_be_planned():
    torch.manual_seed(1)
    real = pair().bfloat16()
    torch.manual_seed(1)
    with autopar.deferred():
        model = pair().bfloat16()
    strategy, batch = {"precision": "bf16", "zero": 3}, torch.ones(2, 6)
    plans = [autopar.estimate(each, strategy, batch, cluster="8xa100-80gb") for each in (model, real)]
    assert plans[0].step_seconds == plans[1].step_seconds
    with pytest.raises(AutoparError):
        autopar.compile(model, {"precision": "bf16", "memory_budget": 10})
    assert_same(autopar.full_state_dict(autopar.compile(model)), dict(real.state_dict()))


def test_an_error_in_the_block_is_the_cpus_and_ends_it():
    with pytest.raises(RuntimeError, match="must match the size"), autopar.deferred():
        torch.ones(2) + torch.ones(3)
    assert type(torch.ones(2)) is torch.Tensor
