"""A tiny training job whose curve does not depend on the number of ranks."""

import torch
from torch import nn, optim

import autopar

BATCH = 12


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.fused, self.down, self.dropout = nn.Linear(6, 20), nn.Linear(10, 6), nn.Dropout(dropout)

    def forward(self, x):
        gate, up = self.fused(x).chunk(2, -1)
        return x + self.dropout(self.down(gate.tanh() * up))


class Net(nn.Module):
    """With a fused matrix, a tied one, a scalar, an unused parameter and a buffer."""

    def __init__(self, dropout=0.0, classes=7):
        super().__init__()
        self.embedding = nn.Embedding(classes, 6)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(2))
        self.gain, self.unused = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(3))
        self.head = nn.Linear(6, classes, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(6))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.shift
        for layer in self.layers:
            x = layer(x)
        return (self.head(x * self.gain) - 1).square().mean()


def _grouped(kind, **settings):
    def make(parameters):
        groups = [[p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]]
        return [kind([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01, **settings)]

    return make


def _transformers_adafactor(parameters):
    from transformers.optimization import Adafactor

    return [Adafactor(parameters, lr=0.01, relative_step=False, beta1=0.9)]


OPTIMIZERS = {
    "adamw": _grouped(optim.AdamW),
    "fused": _grouped(optim.AdamW, fused=True),
    "sgd": _grouped(optim.SGD, momentum=0.9),
    "adagrad": _grouped(optim.Adagrad),
    "nadam": _grouped(optim.NAdam),
    "adafactor": lambda parameters: [optim.Adafactor([p for p in parameters if p.ndim], lr=0.01)],
    "transformers": _transformers_adafactor,
    "muon": lambda parameters: [
        optim.Muon([p for p in parameters if p.ndim == 2], lr=0.01),
        optim.AdamW([p for p in parameters if p.ndim != 2], lr=0.01),
    ],
}


def tokens(step):
    return (torch.arange(BATCH * 4).view(BATCH, 4) * (step + 2) // 3 + step) % 7


class Job:
    """Without a strategy it is the plain single-process one."""

    def __init__(self, strategy, optimizer="adamw", seed=0, timeout=60, **options):
        torch.manual_seed(seed)
        self.strategy, self.model = strategy, Net(**options)
        if not (strategy or {}).get("precision"):
            self.model.double()
        if strategy is not None:
            example = tokens(0) if "tp" in strategy or "pp" in strategy else None
            self.model = autopar.compile(self.model, {"zero": 0} | strategy, example_inputs=example, timeout=timeout)
        self.optimizers = OPTIMIZERS[optimizer](list(self.model.parameters()))
        self.scheduler = optim.lr_scheduler.MultiStepLR(self.optimizers[0], [1, 3], 0.5)
        self.step = 0

    def train(self, steps):
        losses = []
        for _ in range(steps):
            batch = tokens(self.step)
            if self.strategy is None:
                (loss := self.model(batch)).backward()
            else:
                share = batch.chunk(self.model.dp_size)[self.model.dp_rank]
                loss = self.model.train_step(share, loss_fn=lambda output, _: output)
            for each in self.optimizers:
                each.step()
                each.zero_grad()
            self.scheduler.step()
            self.step += 1
            losses.append(loss.item())
        return losses

    def save(self, path, background=False, **extra):
        extra |= {"scheduler": self.scheduler, "step": self.step}
        return autopar.save(path, self.model, self.optimizers, extra=extra, background=background)

    def load(self, path, **extra):
        values = autopar.load(path, self.model, self.optimizers, extra=extra | {"scheduler": self.scheduler})
        self.step = values["step"]
        return values

    def state(self):
        """The weights and the optimizers' state, whole."""
        if self.strategy is None:
            return dict(self.model.state_dict()), [each.state_dict()["state"] for each in self.optimizers]
        states = [autopar.full_optimizer_state_dict(self.model, each)["state"] for each in self.optimizers]
        return autopar.full_state_dict(self.model), states


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
