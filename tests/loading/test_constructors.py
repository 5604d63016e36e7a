"""Edits in a constructor that the meta device loses without a trace are named by line."""

import inspect
import warnings

import pytest
import torch
import transformers
from torch import nn

import autopar


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(4, 4), nn.Linear(4, 4)


class ThroughData(Base):
    def __init__(self):
        super().__init__()
        self.linear.bias.data.fill_(3)  # lost


class AssignedData(Base):
    def __init__(self):
        super().__init__()
        self.linear.weight.data[0] *= 2  # lost


class Replaced(Base):
    def __init__(self):
        super().__init__()
        self.linear.weight = nn.Parameter(torch.eye(4))  # lost


class Pretrained(Base):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.eye(4))  # lost


def truncate(layer):
    layer.weight.data.clamp_(-0.1, 0.1)


class InAFunction(Base):
    def __init__(self):
        super().__init__()
        self.prepare()

    @torch.no_grad()
    def prepare(self):
        truncate(self.linear)


class AroundTransformers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8))
        nn.init.zeros_(self.body.wpe.weight)  # lost


class IndexedInTransformers(transformers.GPT2Model):
    def __init__(self):
        super().__init__(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8))
        with torch.no_grad():
            self.h[0].ln_1.bias[:] = 7  # lost


def init_weights(module):
    if isinstance(module, nn.Linear):
        module.bias.data.fill_(7)


class Applied(Base):
    def __init__(self):
        super().__init__()
        self.apply(init_weights)


class Repeated(Base):
    def __init__(self):
        super().__init__()
        self.apply(init_weights)
        self.position = nn.Parameter(torch.zeros(4, device="cpu"))
        nn.init.trunc_normal_(self.position)
        self.linear.register_forward_hook(lambda layer, *_: layer.weight.data.clamp_(-1, 1))

    def init_weights(self):
        self.apply(init_weights)


class Faultless(Base):
    def __init__(self):
        super().__init__()
        self.data, self.linear.weight = [], self.table.weight
        self.linear.bias.requires_grad_(False)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.bias.data.zero_()


def warnings_of(construct, device="meta"):
    with torch.device(device):
        model = nn.Sequential(construct())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        autopar.compile(model)
    return [str(each.message) for each in caught if "constructor" in str(each.message)]


@pytest.mark.parametrize(
    "construct", [ThroughData, AssignedData, Replaced, Pretrained, AroundTransformers, IndexedInTransformers]
)
def test_a_lost_edit_is_named_by_line(construct):
    source, first = inspect.getsourcelines(construct)
    (line,) = (number for number, text in enumerate(source, first) if "# lost" in text)
    (message,) = warnings_of(construct)
    assert f"at {__file__}:{line}. " in message


@pytest.mark.parametrize(
    ("construct", "function", "line"),
    [(InAFunction, truncate, 1), (Applied, init_weights, 2)],
)
def test_the_functions_that_a_constructor_names_are_read_too(construct, function, line):
    (message,) = warnings_of(construct)
    assert f"at {__file__}:{function.__code__.co_firstlineno + line}. " in message


def test_initialisers_ties_and_real_tensors_get_no_warning():
    assert not warnings_of(Faultless)
    assert not warnings_of(Repeated)
    assert not warnings_of(ThroughData, "cpu")
