"""The form that attention in blocks takes on a GPU: its types on fake CUDA tensors, and its values on stand-ins."""

from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from autopar.ir import ops
from autopar.kernels import attention, attention_cuda, masks
from autopar.torch_private import FakeTensorMode, TorchDispatchMode
from tests.gpu.compiling import Kernels, compiled, run_emitted
from tests.gpu.fake_cuda import own_device
from tests.passes.test_skip_padding import decoder
from tests.support.marks import sweep
from tests.support.reference import assert_close

aten = torch.ops.aten
LENGTH = 90
ROWS, KEYS = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
DOCUMENTS = torch.bucketize(KEYS, torch.tensor([30, 33, 70]))
PATTERNS = {
    "right padding": (KEYS <= ROWS) & (KEYS < 50),
    "left padding": (KEYS <= ROWS) & (KEYS >= 20),
    "documents": (KEYS <= ROWS) & (DOCUMENTS[:, None] == DOCUMENTS),
    "window": (KEYS <= ROWS) & (KEYS > ROWS - 25),
    "prefix": (KEYS <= ROWS) | (KEYS < 40),
    "encoder": (KEYS < 61).expand(LENGTH, LENGTH),
}
MASK = torch.stack(list(PATTERNS.values()))[:, None]
BLOCKS = masks.read_blocks(masks.mask_blocks("$0", [MASK], [len(MASK), LENGTH, LENGTH]))


def plain(query, key, value, bias, is_causal):
    """With the last query aligned to the last key. Returns the log-sum-exp too."""
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5 + (0 if bias is None else bias)
    if is_causal:
        rows, keys = scores.shape[-2:]
        scores = scores.masked_fill(torch.ones(rows, keys).triu(keys - rows + 1).bool(), -torch.inf)
    return scores.softmax(-1).nan_to_num() @ value, scores.logsumexp(-1)


def by_hand(gradient, query, key, value, out, logsumexp, bias, is_causal):
    """Flash's backward, which trusts the output and the log-sum-exp that it is given."""
    repeats, scale = query.shape[-3] // key.shape[-3], query.shape[-1] ** -0.5
    key, value = (each.repeat_interleave(repeats, -3) for each in (key, value))
    weights = (query @ key.mT * scale + (0 if bias is None else bias) - logsumexp[..., None]).exp().nan_to_num()
    weights = weights.tril(weights.shape[-1] - weights.shape[-2]) if is_causal else weights
    by_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    grouped = (each.unflatten(-3, (-1, repeats)).sum(-3) for each in (by_scores.mT @ query, weights.mT @ gradient))
    return by_scores @ key, *grouped


class StandIns(TorchDispatchMode):
    """The CUDA kernels' layouts and conventions, on a CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._flash_attention_forward.default:
            results = [plain(*run, None, args[8]) for run in self.runs(args[:3], "qkk", *args[3:7])]
            outputs, sums = (torch.cat(each, 1) for each in zip(*results, strict=True))
            return outputs.transpose(0, 1), sums, outputs, outputs, outputs
        if func is aten._flash_attention_backward.default:
            runs = self.runs((*args[:5], args[5].t()), "qqkkqq", *args[6:10])
            results = [by_hand(*run, None, args[11]) for run in runs]
            return tuple(torch.cat(each, 1).transpose(0, 1) for each in zip(*results, strict=True))
        if func is aten._scaled_dot_product_efficient_attention.default:
            assert args[0].shape[1] == args[1].shape[1]
            output, sums = plain(*args[:4], args[6:] == (True,))
            return output, F.pad(sums, (0, -sums.shape[2] % 32)), output, output
        if func is aten._scaled_dot_product_efficient_attention_backward.default:
            assert args[6].shape[2] % 32 == 0
            sums = args[6][..., : args[0].shape[2]]
            return *by_hand(*args[:4], args[5], sums, args[4], args[11:] == (True,)), args[0]
        return func(*args, **(kwargs or {}))

    @staticmethod
    def runs(tensors, kinds, query_offsets, key_offsets, longest_query, longest_key):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert (query_offsets.diff().max(), key_offsets.diff().max()) == (longest_query, longest_key)
        for rows, keys in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
            spans = {"q": slice(*rows), "k": slice(*keys)}
            yield [each[spans[kind]].transpose(0, 1) for each, kind in zip(tensors, kinds, strict=True)]


def test_padding_and_documents_need_no_mask_at_all():
    kinds = {name: [each.kind for each in BLOCKS if each.sample == row] for row, name in enumerate(PATTERNS)}
    full, causal, masked = masks.Kind
    assert kinds["right padding"] == [causal, full] and kinds["left padding"] == [causal]
    assert kinds["documents"] == [causal, masked, causal, causal] and kinds["encoder"] == [full]


@pytest.mark.parametrize("kernel", ["cpu", "flash", "efficient"])
def test_each_kernel_gives_the_values_of_the_whole_mask(kernel, monkeypatch):
    monkeypatch.setattr(attention_cuda, "is_used", lambda query: kernel != "cpu")
    monkeypatch.setattr(attention_cuda, "has_flash", lambda query, value: kernel == "flash")
    inputs = [torch.randn(len(MASK), heads, LENGTH, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, MASK, enable_gqa=True)
    gradient = torch.randn_like(expected)
    with torch.no_grad(), StandIns():
        results = attention.attend(inputs, BLOCKS, "$0", [MASK], None)
        gradients = attention.differentiate((gradient, *inputs, *results), BLOCKS, "$0", [MASK], None)
    assert_close((results[0], *gradients), (expected, *torch.autograd.grad(expected, inputs, gradient)))


def efficient_calls(has_flash):
    attention_cuda._group.cache_clear()
    with FakeTensorMode(), Kernels() as kernels, mock.patch.object(attention_cuda, "has_flash", lambda *_: has_flash):
        sizes = [(len(MASK), heads, LENGTH, 8) for heads in (4, 2, 2)]
        inputs = [torch.empty(each, dtype=torch.bfloat16, device=own_device()) for each in sizes]
        mask = [torch.empty(MASK.shape, dtype=torch.bool, device=own_device())]
        results = attention.attend(inputs, BLOCKS, "$0", mask, None)
        gradients = attention.differentiate((results[0], *inputs, *results), BLOCKS, "$0", mask, None)
    assert [(each.shape, each.dtype) for each in gradients] == [(each.shape, each.dtype) for each in inputs]
    return len(kernels.calls)


def test_the_cuda_kernels_accept_the_blocks(gpus):
    masked = sum(each.kind == masks.Kind.MASKED for each in BLOCKS)
    assert gpus.run(1, efficient_calls, True) == [2 * masked]
    assert gpus.run(1, efficient_calls, False) == [2 * len(BLOCKS)]


def ops_of_a_long_padded_batch(fields):
    ids = torch.randint(32, (4, 8195))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(3000), "labels": ids}
    (stage,) = compiled(decoder(32000, head_dim=256, use_cache=False), batch, **fields)
    assert not run_emitted(stage.program), [each.decisions for each in stage.outcomes]
    return {ops.name_of(node) for node in stage.program.nodes}


CASES = list(product(("efficient", "cudnn"), (False, True), (1, 2)))


@pytest.mark.wide
@pytest.mark.parametrize(("kernel", "skips", "tp"), sweep(CASES, [("efficient", True, 1), ("cudnn", False, 1)]))
def test_a_long_padded_batch_skips_work_on_a_gpu(gpus, kernel, skips, tp):
    for names in gpus.run(tp, ops_of_a_long_padded_batch, {"skip_padding": skips, "tp": tp}, kernel=kernel):
        assert "tiled_attention_backward" in names
        assert ("unpack" in names or "pack" in names, "chunked_cross_entropy" in names) == (skips, tp == 1)
