"""On the plain meta device, a tensor gets what its constructor would have given, or is refused."""

from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import autopar
from autopar import AutoparError
from tests.module.test_pretrained import MODELS, SIZES, Gated, assert_same, saved
from tests.support.marks import sweep


def llama(kind=transformers.LlamaForCausalLM, **changes):
    return kind(transformers.LlamaConfig(**SIZES | changes))


def lora(**options):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, **options))


class Initialised(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.init_weights()
        self.linear.bias.data.fill_(-4.6)

    def init_weights(self):
        nn.init.zeros_(self.linear.bias)


def edited(build, edit):
    model = build()
    with torch.no_grad():
        edit(model)
    return model


def first_factor(model):
    return model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight


UNKNOWN = {
    "a constructor of the user's": Initialised,
    "an edit of a stock layer": partial(edited, partial(nn.Linear, 4, 4), lambda m: m.bias.data.fill_(-4.6)),
    "a given weight": lambda: nn.Sequential(nn.Embedding(4, 4, _weight=torch.full((4, 4), -4.6))),
    "a subclass": partial(llama, Gated),
    "a wrapper": lambda: nn.Sequential(llama()),
    "an edit": partial(edited, llama, lambda m: nn.init.zeros_(m.lm_head.weight)),
    "an edited buffer": partial(edited, llama, lambda m: m.model.rotary_emb.inv_freq.mul_(2)),
    "a new parameter": partial(edited, llama, lambda m: setattr(m.lm_head, "weight", nn.Parameter(torch.ones(53, 16)))),
    "a new module": partial(edited, llama, lambda m: m.add_module("gate", nn.Linear(4, 4))),
    "a new tie": partial(edited, llama, lambda m: setattr(m.model.embed_tokens, "weight", m.lm_head.weight)),
    "an edited adapter": partial(edited, lora, lambda m: first_factor(m).mul_(2)),
    "an adapter that reads its base": partial(lora, use_dora=True),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_known_is_refused_and_the_model_is_untouched(name):
    with torch.device("meta"):
        model = UNKNOWN[name]()
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(AutoparError, match=r"kept no values for .*autopar\.deferred\(\)"):
        autopar.compile(model)
    assert list(map(id, before)) == list(map(id, [*model.parameters(), *model.buffers()]))


def test_any_model_takes_its_values_from_a_checkpoint_and_keeps_its_real_tensors(tmp_path):
    real = Initialised()
    save_file(real.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Initialised()
    model.gain = nn.Parameter(torch.full((4,), 7.0))
    assert_same(
        autopar.compile(model, weights=tmp_path).state_dict(), real.state_dict() | {"gain": torch.full((4,), 7.0)}
    )


@pytest.mark.parametrize("kind", sweep(MODELS, ["gpt2"]))
def test_transformers_own_models_get_the_distributions_of_their_constructors(tmp_path, kind):
    original = saved(kind, tmp_path)
    with torch.device("meta"):
        empty = type(original)(original.config)
    model = autopar.compile(empty)
    assert_same(model.named_buffers(), original.named_buffers())
    for (name, ours), theirs in zip(model.named_parameters(), original.parameters(), strict=True):
        if theirs.std() == 0:
            assert torch.equal(ours, theirs), name
        else:
            assert abs((ours.std() / theirs.std()).log()) < 4 / ours.numel() ** 0.5, name


def initialised(strategy):
    torch.manual_seed(5 + torch.distributed.get_rank())
    with torch.device("meta"):
        model = llama(tie_word_embeddings=True, pad_token_id=3).bfloat16()
    return autopar.full_state_dict(autopar.compile(model, strategy))


def test_rank_0s_seed_gives_the_same_weights_in_any_world(ranks):
    (expected,) = ranks.run(1, initialised, {"zero": 0})
    assert not expected["lm_head.weight"][3].any() and expected["lm_head.weight"][4].all()
    for state in ranks.run(2, initialised, {"zero": 3}):
        assert_same(state, expected)


@pytest.mark.parametrize("scheme", [True, False, "gaussian"])
def test_lora_made_on_the_meta_device_starts_as_peft_starts_it(scheme):
    with torch.device("meta"):
        empty = lora(init_lora_weights=scheme)
    model, real = autopar.compile(empty), lora(init_lora_weights=scheme)
    for factor in ("lora_A", "lora_B"):
        ours, theirs = (
            torch.cat([p.flatten() for name, p in m.named_parameters() if factor in name]) for m in (model, real)
        )
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.35)
