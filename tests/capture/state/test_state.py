"""Whatever Python a model reads or writes, its calls give eager's answers.

A case takes `wrap`, and is run with the identity and with `autopar.compile`.
"""

import collections
import contextvars
import copy
import functools
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
FACTOR = 1.0
CALLS = 0
AS_GRAPHS, EAGERLY = [], []


def graph(case):
    AS_GRAPHS.append(case)
    return case


def eager(case):
    EAGERLY.append(case)
    return case


class Net(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.linear, self.run = nn.Linear(4, 4), forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.run(self, *args)


def scaled(factor, **attributes):
    return Net(lambda self, x: self.linear(x) * factor(self), **attributes)


def loss(model, *args):
    return model(*(args or (X,))).square().mean().item()


def around(model, change):
    before = [loss(model), loss(model)]
    change()
    return [*before, loss(model)]


def calls(model, count=4):
    return [loss(model) for _ in range(count)]


class Slotted:
    __slots__ = ("factor",)


def slotted():
    made = Slotted()
    made.factor = 1.0
    return made


class Borrowing(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OwnNamespace(dict):
    def __init__(self):
        self.__dict__ = self


HOLDERS = {
    "set": (lambda: {0}, len, lambda held: held.add(1)),
    "membership": (lambda: {0}, lambda held: 1 + (1 in held), lambda held: held.add(1)),
    "deque": (lambda: collections.deque([1.0]), sum, lambda held: held.append(2.0)),
    "long list": (lambda: [1.0] * 20_000, lambda held: held[-1], lambda held: held.append(2.0)),
    "nested list": (lambda: [[1.0]], lambda held: torch.tensor(held).sum(), lambda held: held[0].append(2.0)),
    "list in a tuple": (lambda: ([1.0],), lambda held: len(held[0]), lambda held: held[0].append(2.0)),
    "missing key": (dict, lambda held: held.get("a", 1.0), lambda held: held.update(a=2.0)),
    "values": (lambda: {"a": 1.0}, lambda held: max(held.values()), lambda held: held.update(b=2.0)),
    "keywords": (lambda: {"a": 1.0}, lambda held: (lambda a: a)(**held), lambda held: held.update(a=2.0)),
    "proxy": (
        lambda: [d := {"a": 1.0}, types.MappingProxyType(d)],
        lambda held: held[1]["a"],
        lambda h: h[0].update(a=2),
    ),
    "array": (lambda: np.ones(2), lambda held: float(held.sum()), lambda held: held.fill(2)),
    "array as tensor": (lambda: np.ones(4, "f"), torch.tensor, lambda held: held.fill(2)),
    "slot": (slotted, lambda held: held.factor, lambda held: setattr(held, "factor", 2.0)),
    "computed name": (
        slotted,
        lambda held: getattr(held, "fac" + "tor".lower()),
        lambda held: setattr(held, "factor", 2),
    ),
    "attrgetter": (slotted, operator.attrgetter("factor"), lambda held: setattr(held, "factor", 2.0)),
    "new attribute": (types.SimpleNamespace, lambda held: 1 + hasattr(held, "a"), lambda held: setattr(held, "a", 0)),
    "vars": (types.SimpleNamespace, lambda held: 1 + len(vars(held)), lambda held: setattr(held, "a", 0)),
    "copy": (lambda: types.SimpleNamespace(a=1), lambda held: copy.copy(held).a, lambda held: setattr(held, "a", 2)),
    "thread local": (threading.local, lambda held: getattr(held, "a", 1), lambda held: setattr(held, "a", 2)),
    "class attribute": (
        lambda: type("C", (), {"a": 1})(),
        lambda held: held.a,
        lambda held: setattr(type(held), "a", 2),
    ),
    "method": (
        lambda: type("C", (), {"__call__": lambda self: 1})(),
        lambda held: held(),
        lambda held: setattr(type(held), "__call__", lambda self: 2),
    ),
    "module": (lambda: types.ModuleType("m"), lambda held: getattr(held, "a", 1), lambda held: setattr(held, "a", 2)),
    "context": (lambda: contextvars.ContextVar("a", default=1), lambda held: held.get(), lambda held: held.set(2)),
    "partial": (lambda: partial(sum, [1]), lambda held: held(), lambda held: held.args[0].append(1)),
    "tensor in a list": (lambda: [torch.ones(4)], torch.cat, lambda held: held.__setitem__(0, torch.arange(4.0))),
    "dict with compiled getattr": (partial(Borrowing, a=1), lambda held: held.a, lambda held: held.update(a=2)),
    "dict that is its own namespace": (OwnNamespace, lambda held: getattr(held, "a", 1), lambda held: held.update(a=2)),
    "partial's keywords": (
        lambda: partial(lambda a: a, a=1),
        lambda held: held(),
        lambda held: held.keywords.update(a=2),
    ),
    "default": (lambda: lambda a=1: a, lambda held: held(), lambda held: setattr(held, "__defaults__", (2,))),
    "copy of slots": (slotted, lambda held: copy.copy(held).factor, lambda held: setattr(held, "factor", 2.0)),
    "class's dict": (lambda: type("C", (), {"a": 1}), lambda held: vars(held)["a"], lambda held: setattr(held, "a", 2)),
    "logger": (
        lambda: logging.getLogger(f"test {time.monotonic_ns()}"),
        lambda held: 1 + held.isEnabledFor(logging.DEBUG),
        lambda held: held.setLevel(logging.DEBUG),
    ),
    "library object": (
        lambda: torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0),
        lambda held: held.param_groups[0]["lr"],
        lambda held: held.param_groups[0].update(lr=2.0),
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_of_what_was_read_gives_a_new_trace(name):
    make, read, change = HOLDERS[name]
    seen = []
    for wrap in (lambda model: model, partial(autopar.compile, strategy={"capture": "graph"})):
        torch.manual_seed(0)
        model = wrap(scaled(lambda self: read(self.held), held=(held := make())))
        seen.append(around(model, partial(change, held)))
    assert seen[0][1] != seen[0][2] and seen[1] == pytest.approx(seen[0])
    assert len(model._engine.traces.history) <= 2


@graph
def a_global(wrap):
    globals().update(FACTOR=1.0)
    return around(wrap(scaled(lambda self: FACTOR)), lambda: globals().update(FACTOR=2.0))


@graph
def the_environment(wrap):
    os.environ["TEST_FACTOR"] = "1"
    model = wrap(scaled(lambda self: float(os.environ["TEST_FACTOR"])))
    return around(model, lambda: os.environ.update(TEST_FACTOR="2"))


@graph
def a_cache(wrap):
    source = [1.0]
    table = functools.lru_cache(lambda size: torch.full((size,), source[0]))
    model = wrap(scaled(lambda self: table(4)))
    stale = around(model, lambda: source.insert(0, 2.0))
    return [*stale, *around(model, table.cache_clear), table(4).sum().item()]


@graph
def a_module_as_argument(wrap):
    model, teacher = wrap(Net(lambda self, x, teacher: self.linear(x) - teacher(x))), nn.BatchNorm1d(4)
    return [loss(model, X, teacher), loss(model, X, teacher.eval()), teacher.running_mean.sum().item()]


@graph
def an_attribute_of_a_parameter(wrap):
    model = scaled(lambda self: getattr(self.linear.weight, "multiplier", 1.0))
    return around(wrap(model), lambda: setattr(model.linear.weight, "multiplier", 2.0))


@graph
def questions_about_types(wrap):
    def forward(self, x):
        answers = (type(x) is torch.Tensor, isinstance(x.shape[0], int), type(self.linear.bias) is nn.Parameter)
        return self.linear(x) * sum((*answers, x.__class__ is torch.Tensor, (x > 0).any().item() is True))

    return calls(wrap(Net(forward)), 1)


@graph
def a_size_in_a_key(wrap):
    model = wrap(Net(lambda self, x: self.linear(x) * {"3": 2, "2": 5}[f"{x.shape[0]}"]))
    return [loss(model, X), loss(model, X[:2])]


@graph
def a_rounded_number(wrap):
    return calls(wrap(scaled(lambda self: math.floor(self.linear.weight.abs().sum().item()))), 1)


@graph
def losses_collected_in_an_argument_and_a_global(wrap):
    collected = []

    def forward(self, x, losses):
        losses["all"].append((y := self.linear(x)).abs().mean())
        collected.append(y.max())
        return y

    model, given = wrap(Net(forward)), [{"all": []} for _ in range(3)]
    sum(model(X * step, each).mean() + each["all"][0] + collected[-1] for step, each in enumerate(given)).backward()
    return [len(collected), model.linear.weight.grad.sum().item()]


@graph
def a_tensor_carried_between_calls(wrap):
    def forward(self, x):
        self.hidden = (self.linear(x) + self.hidden).tanh()
        return self.hidden

    model = wrap(Net(forward, hidden=torch.zeros(3, 4)))
    sum(model(X).sum() for _ in range(3)).backward()
    return [model.linear.weight.grad.sum().item()]


@graph
def a_memory_bank(wrap):
    def forward(self, x):
        self.bank.append((y := self.linear(x)).detach())
        return y + sum(self.bank)

    return calls(wrap(Net(forward, bank=collections.deque(maxlen=2))), 5)


@graph
def a_hook_that_comes_and_goes(wrap):
    def forward(self, x):
        with self.linear.register_forward_hook(lambda module, args, output: output * x):
            return self.linear(x)

    return calls(wrap(Net(forward)), 12)


@graph
def one_new_object_in_several_places(wrap):
    def forward(self, x):
        self.kept = self.settings.latest = {"y": self.linear(x)}
        return self.kept

    output = (model := wrap(Net(forward, settings=Borrowing())))(X)
    return [output is model.kept is model.settings["latest"], output["y"].sum().item()]


@graph
def a_flag_of_torch(wrap):
    try:
        model = wrap(scaled(lambda self: 1 + torch.are_deterministic_algorithms_enabled()))
        return around(model, partial(torch.use_deterministic_algorithms, True))
    finally:
        torch.use_deterministic_algorithms(False)


@eager
def a_gradient_retained_in_forward(wrap):
    def forward(self, x):
        self.hidden = self.linear(x)
        self.hidden.retain_grad()
        return self.hidden.tanh()

    (model := wrap(Net(forward)))(X).sum().backward()
    return [model.hidden.grad.sum().item()]


@eager
def an_array_edited_through_a_tensor(wrap):
    return calls(wrap(scaled(lambda self: torch.from_numpy(self.total).add_(1), total=np.zeros(4, "f"))))


@eager
def a_counter_that_is_read(wrap):
    def factor(self):
        self.step += 1
        return self.step

    return calls(wrap(scaled(factor, step=0)), 12)


@eager
def iterators(wrap):
    counter, generator = itertools.count(1), (each for each in range(1, 99))
    return calls(wrap(scaled(lambda self: next(counter)))) + calls(
        wrap(scaled(lambda self: sum(zip(generator, "a", strict=False), ())[0]))
    )


@eager
def generators_of_python_and_numpy(wrap):
    random.seed(0)
    own = np.random.default_rng(0)
    return calls(wrap(scaled(lambda self: own.random()))) + calls(wrap(scaled(lambda self: random.random())))


@eager
def the_clock(wrap):
    return [len(set(calls(wrap(scaled(lambda self: time.monotonic_ns() % 10**6)))))]


@eager
def a_forked_generator(wrap):
    def disagreements(self):
        with torch.random.fork_rng():
            first = F.dropout(torch.ones(64), 0.5)
        return (first != F.dropout(torch.ones(64), 0.5)).sum()

    return calls(wrap(scaled(disagreements)))


@eager
def a_swallowed_error(wrap):
    def factor(self):
        try:
            return self.linear.bias.detach().numpy().max()
        except BaseException:
            return 1.0

    return calls(wrap(scaled(factor)))


@eager
def writes_after_a_swallowed_refusal(wrap):
    def factor(self):
        try:
            time.time()
        except BaseException:
            self.log.append("failed")
        finally:
            self.log.append("done")
        return 1.0

    calls(model := wrap(scaled(factor, log=[])))
    return model.log


@eager
def text_from_a_value(wrap):
    def forward(self, x):
        self.message = f"{x.sum().item():.3f}"
        return self.linear(x)

    loss(model := wrap(Net(forward)))
    return [model.message]


@eager
def an_edit_of_an_input_with_gaps(wrap):
    given = X.repeat(1, 2)
    return [loss(wrap(Net(lambda self, x: self.linear(x.contiguous().zero_()))), given[:, :4]), given.sum().item()]


@eager
def an_edit_of_overlapping_inputs(wrap):
    given = X.clone()
    return [loss(wrap(Net(lambda self, a, b: b.mul_(2) + self.linear(a.clone()))), given[:-1], given[1:])]


@eager
def a_write_in_backward(wrap):
    def forward(self, x):
        (y := self.linear(x)).register_hook(lambda gradient: self.norms.append(gradient.norm()))
        return y

    (model := wrap(Net(forward, norms=[])))(X).square().sum().backward()
    return [each.item() for each in model.norms]


@pytest.mark.parametrize("case", AS_GRAPHS + EAGERLY)
def test_calls_give_eagers_answers(case):
    compiled = []

    def wrap(model):
        compiled.append(autopar.compile(model))
        return compiled[-1]

    torch.manual_seed(0)
    expected = case(lambda model: model)
    torch.manual_seed(0)
    assert case(wrap) == [each if isinstance(each, str) else pytest.approx(each, rel=1e-5) for each in expected]
    assert all(("run eagerly" in each.explain()) == (case in EAGERLY) for each in compiled)


def test_what_is_only_written_causes_no_trace():
    def forward(self, x):
        global CALLS
        CALLS += 1
        self.samples += x.shape[0]
        self.counts["calls"] -= 2
        self.log.append(x.sum().item())
        self.latest = self.linear(x)
        return self.latest

    model = autopar.compile(Net(forward, samples=0, counts={"calls": 0}, log=[], latest=None, unread=0))
    globals().update(CALLS=0)
    for size in (2, 3, 5):
        model.unread, model.log = size, [*model.log]
        assert model(torch.ones(size, 4)) is not None and len(model.latest) == size
    assert (CALLS, model.samples, model.counts, model.log) == (3, 10, {"calls": -6}, [8, 12, 20])
    assert len(model._engine.traces.history) == 1


def test_unread_parts_of_a_batch_cause_no_trace():
    import tokenizers
    import transformers

    model = autopar.compile(Net(lambda self, batch: self.linear(batch["x"]) * batch["scale"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    losses = [
        loss(model, transformers.BatchEncoding({"x": X, "scale": scale, "text": [word]}, [tokenizer.encode(word)]))
        for word, scale in zip("abc", (1.0, 1.0, 2.0), strict=True)
    ]
    assert losses[2] == pytest.approx(4 * losses[0]) and len(model._engine.traces.history) == 2


def test_a_recurrent_layer_is_traced_once():
    model = autopar.compile(nn.LSTM(4, 4, batch_first=True))
    for _ in range(3):
        model(torch.ones(2, 3, 4))
    assert len(model._engine.traces.history) == 1


def test_explain_says_why_each_trace_was_made_and_the_fall_back_is_logged_once(caplog):
    model = autopar.compile(scaled(lambda self: self.scale or random.random(), scale=1.0))
    for factor in (1.0, 2.0, None, None):
        model.scale = factor
        loss(model)
    assert "2. train mode, with gradients: scale, which it reads at" in model.explain()
    assert "2 call(s): The model calls random.random at" in model.explain()
    (message,) = (each.getMessage() for each in caplog.records if "eagerly" in each.getMessage())
    assert f"{__file__}:" in message and "nothing is recomputed" in message


def test_a_bad_batch_raises_the_models_own_error_and_leaves_the_graph_in_use():
    model = autopar.compile(scaled(lambda self: 1.0))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(3, 5))
    loss(model)
    assert "forward" in model.graphs


def test_an_outer_trace_function_is_put_back():
    def tracer(frame, event, argument):
        return None

    outer, model = sys.gettrace(), autopar.compile(scaled(lambda self: random.random()))
    sys.settrace(tracer)
    try:
        loss(model)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
