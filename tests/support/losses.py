"""Small models whose losses reduce in all the usual ways, and whose batches have their samples in odd places."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.support.zoo import CLASSES, Batch, Workload

WIDTH = 6


class Tagger(nn.Module):
    """Scores each position, and returns what `loss` makes of that. Two blocks, so that it can be a pipeline."""

    def __init__(self, loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.loss = loss
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)) for _ in "ab")
        self.head = nn.Linear(WIDTH, CLASSES)
        self.log_scale = nn.Parameter(torch.tensor([0.3]))
        self.register_buffer("class_weights", torch.tensor([0.0, 0.5, 1.0, 2.0, 3.0]))

    def forward(self, x: Tensor, labels: Tensor, tags: Tensor, count: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            x = x + block(x)
        scores = self.head(x)
        given = SimpleNamespace(model=self, scores=scores, labels=labels, tags=tags, count=count, mask=labels != -100)
        given.errors = (scores - 0.5).square().mean(-1)
        return (self.loss(given),)


def tagged(size: int, length: int) -> Batch:
    """The second sample has no labels, the third only some that weigh nothing, and the others unequally many."""
    kept = torch.tensor([0 if row == 1 else max(1, length - row) for row in range(size)])
    labels = torch.randint(1, CLASSES, (size, length))
    labels[2:3] = 0
    labels = labels.masked_fill(torch.arange(length) >= kept[:, None], -100)
    tags = torch.randint(CLASSES, (size,))
    tags[3:4] = -100
    x = torch.randn(size, length, WIDTH, dtype=torch.float64)
    return {"x": x, "labels": labels, "tags": tags, "count": (labels != -100).sum()}


def tokens(t: Any, **options: Any) -> Tensor:
    return F.cross_entropy(t.scores.flatten(0, 1), t.labels.flatten(), **options)


def masked_sum(t: Any) -> Tensor:
    return (t.errors * t.mask).sum()


def penalty(t: Any) -> Tensor:
    return 0.1 * t.model.head.weight.square().sum()


def accumulated(t: Any) -> Tensor:
    loss = tokens(t)
    loss += 0.5 * t.errors.mean()
    return loss


def contrastive(t: Any) -> Tensor:
    return F.cross_entropy(t.scores[:, 0] @ t.scores[:, 1].t(), torch.arange(t.scores.shape[0]))


EXACT: dict[str, Callable[[Any], Tensor]] = {
    "tokens": tokens,
    "tokens by position": lambda t: F.cross_entropy(t.scores.mT, t.labels),
    "class weights": lambda t: tokens(t, weight=t.model.class_weights),
    "label smoothing": lambda t: tokens(t, label_smoothing=0.1),
    "smoothing and weights": lambda t: tokens(t, label_smoothing=0.1, weight=t.model.class_weights),
    "masked sum": lambda t: masked_sum(t) / t.mask.sum(),
    "clamped count": lambda t: masked_sum(t) / t.mask.sum().clamp(min=1),
    "epsilon": lambda t: masked_sum(t) / (t.mask.double().sum() + 0.01),
    "ratio of means": lambda t: (t.errors * t.mask).mean() / t.mask.double().mean(),
    "divided first": lambda t: (t.errors * t.mask / t.mask.sum()).sum(),
    "mean of selected": lambda t: t.errors[t.mask].mean(),
    "selected tokens": lambda t: F.cross_entropy(t.scores[t.mask], t.labels[t.mask]),
    "mean of each sample's mean": lambda t: ((t.errors * t.mask).sum(1) / t.mask.sum(1).clamp(min=1)).mean(),
    "mean": lambda t: t.errors.mean(),
    "mean in two steps": lambda t: t.errors.sum(0).mean(),
    "sum": lambda t: t.errors.sum() / 100,
    "sum over the size": lambda t: t.errors.sum() / t.errors.shape[0],
    "sum over len": lambda t: t.errors.sum() / len(t.errors),
    "batchmean": lambda t: F.kl_div(
        t.scores.log_softmax(-1), t.scores.detach().mul(2).softmax(-1), reduction="batchmean"
    ),
    "given count": lambda t: tokens(t, reduction="sum") / t.count,
    "own labels": lambda t: F.cross_entropy(t.scores[:, 0], t.scores[:, 1].argmax(-1)),
    "last token": lambda t: t.errors[torch.arange(t.errors.shape[0]), t.mask.sum(1) - 1].mean(),
    "tokens and tags": lambda t: tokens(t) + F.cross_entropy(t.scores[:, 0], t.tags),
    "stacked": lambda t: torch.stack([tokens(t), F.cross_entropy(t.scores[:, 0], t.tags)]).mean(),
    "added in place": accumulated,
    "tokens and penalty": lambda t: tokens(t) + penalty(t),
    "sum and penalty": lambda t: t.errors.sum() / 100 + penalty(t),
    "sum and mean": lambda t: t.errors.sum() / 100 + t.errors.sqrt().mean(),
    "given count and mean": lambda t: tokens(t, reduction="sum") / t.count + t.errors.mean(),
    "summed mse and tokens": lambda t: F.mse_loss(t.errors, t.mask.double(), reduction="sum") / 100 + tokens(t),
    "bce and tokens": lambda t: F.binary_cross_entropy_with_logits(t.errors, t.mask.double()) + tokens(t),
    "if any is unlabelled": lambda t: t.errors.mean() * (2 if (t.tags < 0).any() else 1),
    "if any is labelled": lambda t: t.errors.mean() + (t.errors[t.mask].mean() if t.mask.any() else 0),
    "up to the longest": lambda t: t.errors[:, : int(t.mask.sum(1).max())].amax(1).mean(),
    "learned scale": lambda t: (tokens(t) * t.model.log_scale.neg().exp() + t.model.log_scale).sum(),
    "two views": lambda t: (lambda a, b: (a * b).mean())(*torch.cat([t.scores, t.scores.sin()]).tanh().chunk(2)),
}


class WithAuxiliary(torch.autograd.Function):
    @staticmethod
    def forward(context, value, auxiliary):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones((), dtype=gradient.dtype)


def normalises_its_gradient(t: Any) -> Tensor:
    (scores := t.scores * 1).register_hook(lambda gradient: gradient / gradient.norm())
    return scores.square().mean()


ACROSS: dict[str, tuple[Callable[[Any], Tensor], str]] = {
    "contrastive": (contrastive, "mm"),
    "auxiliary loss in backward": (lambda t: WithAuxiliary.apply(t.errors.mean(), t.scores.square().mean()), "alias"),
    "normalised gradient": (normalises_its_gradient, "linalg_vector_norm"),
    "root of a mean": (lambda t: t.errors.mean().sqrt(), "sqrt"),
    "balance": (lambda t: (t.scores.softmax(-1).mean((0, 1)) ** 2).sum(), "pow"),
    "centred": (lambda t: (t.scores - t.scores.mean((0, 1))).square().mean(), "mean"),
    "rolled negatives": (lambda t: (t.scores * t.scores.roll((1, 1), (0, 1))).mean(), "roll"),
    "hardest": (lambda t: t.errors.max(), "max"),
    "batch norm": (lambda t: F.batch_norm(t.scores.mT, None, None, training=True).sin().mean(), "batch_norm"),
}
"""Each with the op that the warning names."""

REFUSED: dict[str, tuple[Callable[[Any], Tensor], str]] = {
    "halves": (lambda t: (t.errors[:2, 0] - t.errors[2:4, 0]).sigmoid().mean(), "cannot cut this batch"),
    "branch on the size": (lambda t: (t.errors.tanh() if t.errors.shape[0] > 2 else t.errors).mean(), "some sizes"),
    "size inside": (lambda t: (t.errors / t.errors.shape[0]).tanh().mean(), "size of the batch"),
    "size in a tensor": (lambda t: t.errors.sum() / torch.tensor(len(t.errors)), "size of the batch"),
    "penalty over the size": (lambda t: (t.errors.sum() + penalty(t)) / t.errors.shape[0], "size of the batch"),
}
"""Each with a part of the message."""


def tagger(loss: Callable[[Any], Tensor]) -> Workload:
    return Workload(partial(Tagger, loss), tagged)


class Layout(nn.Module):
    def __init__(self, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.loss, self.linear = loss, nn.Linear(WIDTH, WIDTH)
        self.gru, self.lstm = nn.GRU(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.norm = nn.InstanceNorm1d(WIDTH, affine=True)

    def forward(self, **batch: Any) -> tuple[Tensor]:
        return (self.loss(self, **batch),)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _with_images(size: int, length: int) -> Batch:
    places = torch.stack([torch.randperm(length) < 2 for _ in range(size)])
    return {"x": _normal(size, length, WIDTH), "places": places, "images": _normal(size, 2, WIDTH)}


LAYOUTS: dict[str, tuple[Callable[..., Tensor], Callable[[int, int], Batch]]] = {
    "sequence first, GRU": (
        lambda m, x, y: F.mse_loss(m.gru(m.linear(x))[0], y),
        lambda size, length: {"x": _normal(3, size, WIDTH), "y": _normal(3, size, WIDTH)},
    ),
    "sequence first, as long as the batch": (
        lambda m, x, y: F.cross_entropy(m.attention(x, x, x)[0].mean(0), y),
        lambda size, length: {"x": _normal(size, size, WIDTH), "y": torch.randint(WIDTH, (size,))},
    ),
    "sequence first, pooled": (
        lambda m, x, y: F.cross_entropy(m.linear(x).tanh().mean(0), y),
        lambda size, length: {"x": _normal(length, size, WIDTH), "y": torch.randint(WIDTH, (size,))},
    ),
    "shared mask as long as the batch": (
        lambda m, x, mask: ((m.linear(x) @ x.mT + mask).softmax(-1) @ x).square().mean(),
        lambda size, length: {"x": _normal(size, size, WIDTH), "mask": _normal(size, size)},
    ),
    "shared weights first": (
        lambda m, weights, x, y: F.cross_entropy(m.linear(x)[:, : len(weights)], y, weights),
        lambda size, length: {
            "weights": _normal(size).abs(),
            "x": _normal(size, WIDTH),
            "y": torch.randint(size, (size,)),
        },
    ),
    "shared bank": (
        lambda m, x, bank, y: F.cross_entropy(m.linear(x) @ bank.t(), y),
        lambda size, length: {
            "x": _normal(size, WIDTH),
            "bank": _normal(size, WIDTH),
            "y": torch.randint(size, (size,)),
        },
    ),
    "flattened patches": (
        lambda m, patches, y: F.cross_entropy(m.linear(patches).view(-1, 3, WIDTH).amax(1), y),
        lambda size, length: {"patches": _normal(3 * size, WIDTH), "y": torch.randint(WIDTH, (size,))},
    ),
    "positions with the batch second": (
        lambda m, x, positions: (m.linear(x) * positions.cos().sum(0)[..., None]).square().mean(),
        lambda size, length: {"x": _normal(size, length, WIDTH), "positions": _normal(3, size, length)},
    ),
    "flattened labels": (
        lambda m, x, y: F.cross_entropy(m.linear(x).flatten(0, 1), y, ignore_index=0),
        lambda size, length: {"x": _normal(size, length, WIDTH), "y": torch.randint(3, (size * length,))},
    ),
    "two views in a list": (
        lambda m, views: F.mse_loss(m.linear(views[0]), views[1]),
        lambda size, length: {"views": [_normal(size, WIDTH), _normal(size, WIDTH)]},
    ),
    "names that go unread": (
        lambda m, x, names: m.norm(m.linear(x).mT).sin().mean(),
        lambda size, length: {"x": _normal(size, length, WIDTH), "names": list("abcdefgh"[:size])},
    ),
    "an image for each": (
        lambda m, x, places, images: x.masked_scatter(places[..., None], m.linear(images)).cumsum(1).square().mean(),
        _with_images,
    ),
}


def layout(name: str) -> Workload:
    loss, inputs = LAYOUTS[name]
    return Workload(partial(Layout, loss), inputs)
