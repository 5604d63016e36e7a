"""Hand-written attention, in the forms that people use, and with what may follow it."""

import torch
import torch.nn.functional as F
from torch import nn

LOW = -1e9


def _scores(query, key):
    return query @ key.mT / 2


FORMS = {
    "flag and mask": lambda q, k, v, real, future: F.scaled_dot_product_attention(q, k, v, real, is_causal=True),
    "flag and finite mask": lambda q, k, v, real, future: F.scaled_dot_product_attention(
        q, k, v, (~real * LOW).to(q.dtype), is_causal=True
    ),
    "two masks": lambda q, k, v, real, future: (_scores(q, k) + ~real * LOW + future * LOW).softmax(-1) @ v,
    "masked_fill": lambda q, k, v, real, future: _scores(q, k).masked_fill(~real | future, LOW).softmax(-1) @ v,
    "where": lambda q, k, v, real, future: torch.where(real, _scores(q, k), -1e4).softmax(-1) @ v,
    "cap after mask": lambda q, k, v, real, future: (_scores(q, k) + ~real * LOW).tanh().softmax(-1) @ v,
    "mask, norm, sum": lambda q, k, v, real, future: F.scaled_dot_product_attention(q, k, v, real),
}


class Attending(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.embedding, self.qkv, self.norm = nn.Embedding(32, 8), nn.Linear(8, 24), nn.LayerNorm(8)
        self.head, self.form = nn.Linear(8, 32), form

    def forward(self, input_ids, attention_mask, labels):
        x, positions = self.embedding(input_ids), torch.arange(input_ids.shape[1])
        heads = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        attended = FORMS[self.form](*heads, attention_mask.bool()[:, None, None], positions > positions[:, None])
        x = x + attended.transpose(1, 2).flatten(2)
        x = self.norm(x * attention_mask[..., None]).cumsum(1) if self.form == "mask, norm, sum" else self.norm(x)
        return (F.cross_entropy(self.head(x).flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten()),)
