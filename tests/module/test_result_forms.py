"""Results have eager's form: its indices, its memory format, and its kernels' work."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import autopar
from tests.support.marks import stages
from tests.support.reference import assert_close, sgd
from tests.support.zoo import ZOO


def test_integer_indices_of_a_model_output_do_not_shift_where_the_cache_was():
    eager, batch = ZOO["gpt2"].model(), ZOO["gpt2"].batch() | {"use_cache": True, "output_hidden_states": True}
    output, expected = autopar.compile(copy.deepcopy(eager))(**batch), eager(**batch)
    assert list(output) == list(expected)
    assert output.past_key_values is output[2] is None
    assert_close(output[3], expected[3])


class UnetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.linear, self.norm = nn.Linear(8, 8), nn.GroupNorm(2, 8)

    def forward(self, x):
        x = self.stem(x)
        tokens = self.linear(x.flatten(2).transpose(1, 2)).unsqueeze(1)
        tokens = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0]
        return self.conv(self.norm(self.conv(self.norm(tokens.transpose(1, 2).reshape(x.shape) + x))))


def follow_eager(eager, zero, inputs):
    model = autopar.compile(copy.deepcopy(eager), {"zero": zero})
    optimizers = [sgd(each.parameters()) for each in (model, eager)]
    for x in inputs:
        with torch.no_grad():
            assert_close(model(x), eager(x))
        output, expected = model(x), eager(x)
        assert_close(output, expected)
        for each, optimizer in zip((output, expected), optimizers, strict=True):
            each.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        yield output, expected


def test_a_unet_block_trains_at_batch_size_one():
    inputs = [torch.randn(size, 1, 4, 4, dtype=torch.float64) for size in (2, 1, 1)]
    assert len(list(follow_eager(UnetBlock().double(), 0, inputs))) == 3


def channels_last(zero):
    last, plain = torch.channels_last, torch.contiguous_format
    for weights, images in ((last, plain), (plain, last), (plain, plain)):
        eager = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)).double()
        x = torch.randn(2, 3, 6, 6, dtype=torch.float64).to(memory_format=images)
        for output, expected in follow_eager(eager.to(memory_format=weights), zero, [x, x]):
            assert output.stride() == expected.stride()


@stages(3)
def test_channels_last_survives(ranks, zero):
    ranks.run(2, channels_last, zero)


class RawKernel(nn.Linear):
    def forward(self, x):
        out = torch.zeros_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), 16 * bool(x.data_ptr()))
        return super().forward(out)


def test_a_kernel_that_takes_addresses_gets_no_graph_and_its_line_is_named():
    with pytest.raises(autopar.AutoparError, match=r"address at .*test_result_forms\.py.*torch\.library"):
        autopar.compile(RawKernel(4, 4), {"capture": "graph"})(torch.ones(1, 4))


@torch.library.custom_op("autopar_tests::noise_like", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise_like.register_fake(torch.empty_like)


class Noisy(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return (hidden * noise_like(hidden.detach())).tanh()


def test_a_registered_op_that_draws_is_not_recomputed():
    eager, x = nn.Sequential(*(Noisy(4, 4) for _ in range(3))), torch.randn(5, 4)
    model = autopar.compile(copy.deepcopy(eager), {"recompute": "full"})
    for each in (model, eager):
        torch.manual_seed(1)
        each(x).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()], tolerance=1e-6)
