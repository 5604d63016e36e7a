"""A branch on what follows from the inputs alone gets a trace for each side, and a check that raises stays a check."""

import copy

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar.capture import value_guards
from tests.support.marks import sweep
from tests.support.reference import assert_close, check_training, sgd
from tests.support.zoo import Workload

LENGTH = 11


def llama():
    sizes = dict(vocab_size=24, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2, use_cache=False))


def text(kind, seed=0, length=LENGTH):
    ids = torch.randint(24, (2, length), generator=torch.Generator().manual_seed(seed))
    mask, cut = torch.ones_like(ids), 2 + seed % 5
    if kind == "left":
        mask[0, :cut] = 0
    elif kind == "right":
        mask[1, cut:] = 0
    batch = {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)}
    if kind == "packed":
        return batch | {"position_ids": torch.cat([torch.arange(cut), torch.arange(length - cut)]).repeat(2, 1)}
    if kind == "positions":
        return batch | {"position_ids": torch.arange(length).repeat(2, 1)}
    return batch if kind == "no mask" else batch | {"attention_mask": mask}


def shapes_seen(model, batch):
    """Of all ops in a step, and of the keys that attention reads."""
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**batch).loss.backward()
    events = profile.events()
    keys = [each.input_shapes[1] for each in events if each.name.endswith("flash_attention_for_cpu")]
    return [shape for each in events for shape in each.input_shapes], keys


@pytest.mark.wide
@pytest.mark.parametrize(
    ("fast", "slow"), sweep([("full", "left"), ("positions", "packed"), ("no mask", "right")], [("full", "left")])
)
def test_a_full_batch_has_no_dense_mask_and_no_repeated_keys_even_after_a_padded_one(fast, slow):
    model = autopar.compile(llama())
    for kind in (slow, fast, slow):
        model(**text(kind))
    shapes, keys = shapes_seen(model, text(fast))
    assert keys == [[2, 2, LENGTH, 4]] * 2
    assert not [shape for shape in shapes if shape[-2:] == [LENGTH, LENGTH]]
    assert [shape for shape in shapes_seen(model, text(slow))[0] if shape[-2:] == [LENGTH, LENGTH]]


KINDS = ["full", "right", "packed", "left", "positions", "no mask"]


def mixed_batches(run, kinds):
    optimizer, graphs = sgd(run.model.parameters()), set()
    for step in range(2 * len(kinds)):
        for rank in run.turns():
            batch = text(kinds[(step + rank) % len(kinds)], 7 * step + rank, LENGTH + step)
            if run.is_parallel and run.model.strategy.pp > 1:
                run.record("loss", run.model.train_step(batch))
            else:
                run.backward(run.model(**batch).loss)
        graphs.add(id(run.model.graphs["forward"]) if run.is_parallel else 0)
        run.update(optimizer)
    return len(graphs)


@pytest.mark.parametrize(
    ("strategy", "kinds"),
    sweep(
        [({"zero": 3}, KINDS[:2]), *((each, KINDS) for each in ({"zero": 1}, {"zero": 3}, {"tp": 2}, {"pp": 2}))],
        [({"zero": 3}, KINDS[:2])],
    ),
    ids=str,
)
def test_ranks_with_full_padded_and_packed_batches_match_the_reference(ranks, strategy, kinds):
    counts = ranks.run(
        2, check_training, Workload(llama, full_text, tolerance=1e-5), strategy, mixed_batches, kinds=kinds
    )
    assert max(counts) <= len(kinds)


def full_text(size, length):
    return text("full")


class Tested(nn.Module):
    __test__ = False

    def __init__(self, body):
        super().__init__()
        self.linear, self.body = nn.Linear(4, 4), body
        self.register_buffer("is_warm", torch.tensor(False))

    def forward(self, x, ids):
        return self.body(self, self.linear(x), x, ids)


def through_a_view(self, y, x, ids):
    marked = ids.clone()
    marked[1:].sub_(2)
    return y * 2 if (marked < 0).any() else y


def only_if_in_range(self, y, x, ids):
    table = torch.arange(3) == 1
    return y * 2 if ids.max() < 3 and table[ids].any() else y


def first_call(self, y, x, ids):
    if not self.is_warm:
        self.is_warm.fill_(True)
        return y * 2
    return y


BRANCHES = {
    "any": lambda self, y, x, ids: y * 2 if (ids == 0).any() else y,
    "float input": lambda self, y, x, ids: y * 2 if x.sum() > 0 else y,
    "item": lambda self, y, x, ids: y * 2 if ids.max().item() > 4 else y,
    "truth of a count": lambda self, y, x, ids: y * 2 if (ids == 0).sum() else y,
    "in": lambda self, y, x, ids: y * 2 if 0 in ids else y,
    "size of a selection": lambda self, y, x, ids: y * 2 if ids[ids > 2].shape[0] > 1 else y,
    "int": lambda self, y, x, ids: y * sum(range(int(ids.min()) + 2)),
    "edit through a view": through_a_view,
    "index behind a test": only_if_in_range,
    "buffer": first_call,
}
IDS = [[0, 1, 2], [3, 5, 7], [2, 2, 2], [1, 9, 1, 0], [4, 4, 3, 6]]


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_inputs_follows_eager_and_is_traced_once_for_each_side(name):
    torch.manual_seed(0)
    eager = Tested(BRANCHES[name])
    model, graphs = autopar.compile(copy.deepcopy(eager)), []
    for number, ids in enumerate(map(torch.tensor, IDS * 2)):
        x = torch.full((2, 4), (-1.0) ** (number % 5))
        assert_close(model(x, ids), eager(x, ids), tolerance=1e-6)
        graphs.append(model.graphs["forward"])
        assert "_local_scalar_dense" not in graphs[-1].code
    assert len(set(graphs)) > 1
    assert set(graphs[len(IDS) :]) <= set(graphs[: len(IDS)])


def written_by_an_activation(self, y, x, ids):
    marked = ids.clone()
    marked[:1].copy_(y.argmax())
    return y * 2 if marked.sum() > 3 else y


def swallowed(self, y, x, ids):
    try:
        return y / float(y.abs().max())
    except Exception:
        return y


@pytest.mark.parametrize(
    "body", [written_by_an_activation, swallowed, lambda self, y, x, ids: y if (ids + torch.rand(3)).sum() > 4 else -y]
)
def test_a_branch_on_more_than_the_inputs_gets_no_graph(body):
    with pytest.raises(autopar.AutoparError, match=r"test_value_guards\.py"):
        autopar.compile(Tested(body), {"capture": "graph"})(torch.ones(2, 4), torch.tensor(IDS[0]))


def checked(self, y, x, ids):
    if (ids >= 8).any():
        raise ValueError("id out of range")
    assert y.isfinite().all()
    return y


def test_a_test_whose_other_side_raises_is_checked_on_every_call_without_a_transfer():
    model, x = autopar.compile(Tested(checked)), torch.ones(2, 4)
    model(x, torch.tensor([1, 2, 3]))
    guards = model._engine._compiled[0].trace.value_guards
    assert not guards.branches.steps
    assert model.graphs["forward"].code.count("_assert_async.msg") == 2
    with pytest.raises(ValueError, match="id out of range"):
        model(x, torch.tensor([1, 8, 3]))
    with pytest.raises(RuntimeError, match=r"own check at .*test_value_guards\.py"):
        model(x * torch.inf, torch.tensor([1, 2, 3]))


def two_tests(self, y, x, ids):
    return y * (1 + bool((ids == 0).any()) + 2 * bool(x[0, 0] > 0))


@pytest.mark.parametrize(("body", "expected"), [(two_tests, 1), (lambda self, y, x, ids: y * ids.max(), 0)])
def test_the_guards_of_all_traces_share_one_transfer(monkeypatch, body, expected):
    model = autopar.compile(Tested(body))
    calls = [(torch.full((2, 4), sign), torch.tensor(ids)) for sign in (-1.0, 1.0) for ids in IDS[:2]]
    for call in calls:
        model(*call)
    transfers, read = [], value_guards.read_numbers
    monkeypatch.setattr(value_guards, "read_numbers", lambda scalars: transfers.append(scalars) or read(scalars))
    model(*calls[0])
    assert len(transfers) == expected


def test_a_trace_leaves_torch_and_the_inputs_as_they_were():
    ids = torch.tensor(IDS[0])
    autopar.compile(Tested(through_a_view))(torch.ones(2, 4), ids)
    assert ids.tolist() == IDS[0]
    assert torch.compiler.is_compiling() is False
