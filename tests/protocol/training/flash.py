"""A CPU stand-in for the flash kernel under torch's own `varlen_attn`, with its checks."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from protocol.base.platform import gpu
from protocol.training import devices


def _attend(q, k, v, starts, is_causal, scale, left, right):
    """Example by example, in float32. Place i sees from i - left to i + right."""
    mixed = []
    for start, end in pairwise(starts.tolist()):
        x, y, z = (each[start:end].float().transpose(0, 1) for each in (q, k, v))
        ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
        unseen = (ahead > 0) & is_causal | (ahead > right) & (right >= 0)
        unseen |= (-ahead > left) & (left >= 0)
        scores = x @ y.mT * (scale or q.shape[-1] ** -0.5)
        mixed.append((scores.masked_fill(unseen, -torch.inf).softmax(-1), x, y, z))
    return mixed


@contextmanager
def flash_kernel():
    """The CPU passes for a card with bfloat16 and that kernel. Gives the list of its calls."""
    calls = []

    def forward(q, k, v, starts, key_starts, longest, _, dropout, is_causal, debug, **more):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape == k.shape == v.shape
        assert q.ndim == 3 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        assert starts.dtype == torch.int32 and starts.tolist() == key_starts.tolist()
        assert starts[0] == 0 and starts[-1] == len(q) and starts.diff().max() <= longest
        calls.append(starts)
        with torch.autocast("cpu", enabled=False):
            parts = _attend(q, k, v, starts, is_causal, *_options(more))
            mixed = torch.cat([(odds @ z).transpose(0, 1) for odds, _, _, z in parts])
        return mixed.to(q.dtype), torch.zeros(q.shape[1], len(q)), *torch.zeros(3, 1)

    def backward(slope, q, k, v, out, lse, starts, *rest, **more):
        gradients, scale = [], more.get("scale") or q.shape[-1] ** -0.5
        parts = _attend(q, k, v, starts, rest[4], *_options(more))
        for (odds, x, y, z), g in zip(parts, slope.split(starts.diff().tolist()), strict=True):
            g = g.float().transpose(0, 1)
            by_odds = g @ z.mT
            by_scores = odds * (by_odds - (odds * by_odds).sum(-1, keepdim=True)) * scale
            gradients.append((by_scores @ y, by_scores.mT @ x, odds.mT @ g))
        wholes = (torch.cat(each, 1).transpose(0, 1) for each in zip(*gradients, strict=True))
        return tuple(each.to(q.dtype).contiguous() for each in wholes)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(gpu, "has_flash_attention", lambda device: True),
        mock.patch.object(devices, "has_bfloat16", lambda device: True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _options(given):
    return given.get("scale"), given["window_size_left"], given["window_size_right"]
