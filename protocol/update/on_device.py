"""Encoding a contribution on a GPU, to the very bytes that `dense` and `sparse` give on the host.

Each step mirrors the numpy one with an operation that is exact on any device: integer arithmetic,
maxima, sums of whole numbers, and one IEEE operation at a time. Nothing is divided by a scalar or
into one, which torch would turn into a multiplication by a reciprocal.
"""

from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from protocol.update import dense, packing, sparse
from protocol.update.codec import Codec, DenseCodec, SparseCodec
from protocol.update.packing import MIN_SCALE, Kind
from protocol.update.sizes import BLOCK, WINDOW


def encode_on_gpu(codec: Codec, values: Tensor, device: torch.device) -> bytes:
    """For `values` in host memory. The host does the work if training has left no room for it."""
    # On a stream of its own, or every part would wait for the training steps that are queued.
    with suppress(torch.OutOfMemoryError), torch.cuda.stream(torch.cuda.Stream(device)):
        return encode(codec, values.to(device))
    return codec.encode(values.numpy())


def encode(codec: Codec, values: Tensor) -> bytes:
    """On the device of `values`, one part's float32 values."""
    # Devices differ in the integer that they make of a NaN.
    if values.isfinite().all():
        if isinstance(codec, DenseCodec):
            return _encode_dense(values, codec.bits)
        if isinstance(codec, SparseCodec):
            return _encode_sparse(values, codec.bits, codec.k)
    return codec.encode(values.cpu().numpy())


def _encode_sparse(values: Tensor, bits: int, k: int) -> bytes:
    """The work is in finding the largest values. The host packs those few."""
    places = torch.arange(WINDOW, dtype=torch.int32, device=values.device)
    keys = _rows(values, WINDOW).view(torch.int32) & (2**31 - WINDOW) | places
    chosen = (keys.topk(k, sorted=False).values & (WINDOW - 1)).sort().values
    starts = torch.arange(0, keys.numel(), WINDOW, device=values.device)
    indices = (chosen + starts[:, None]).flatten()
    indices = indices[indices < len(values)]
    indices = indices[values[indices] != 0]
    return sparse.encode(indices.cpu().numpy(), values[indices].cpu().numpy(), len(values), bits)


def _encode_dense(values: Tensor, bits: int) -> bytes:
    blocks, middle = _rows(values, BLOCK), 2.0 ** (bits - 1)
    top = _top_levels(blocks, len(values), bits)
    top = top.masked_fill(top < MIN_SCALE, 0)
    scales = ((top.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    steps = (blocks * _inverse(scales, middle - 0.5)).add_(middle).clamp_(0, 2**bits - 1)
    head = packing.header(Kind.DENSE, bits, len(values))
    return head + packing.pack_scales(scales.cpu().numpy()) + _pack(steps.int(), bits)


def _top_levels(blocks: Tensor, size: int, bits: int) -> Tensor:
    magnitudes = blocks.abs()
    peaks = magnitudes.amax(1)
    if bits > 2:
        return peaks
    whole = magnitudes.mul_(_inverse(peaks, 255)).round_()
    counts = torch.full_like(peaks, BLOCK)
    counts[-1] -= blocks.numel() - size
    if bits == 1:
        typical = whole.sum(1) / counts
    else:
        # torch's root may be off in its last bit, which rounding from float64 hides.
        root = (whole.square_().sum(1) / counts).double().sqrt().float()
        typical = root * dense.TOP_LEVEL_IN_RMS
    return peaks * (typical / torch.full_like(typical, 255)).clamp_(max=1)


def _pack(codes: Tensor, bits: int) -> bytes:
    if bits == 16:
        return packing.pack_codes(codes.cpu().numpy(), bits)
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=codes.device)
    octets = (codes.view(-1, len(shifts)) << shifts).sum(1, dtype=torch.int32)
    return octets.to(torch.uint8).cpu().numpy().tobytes()


def _rows(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _inverse(scales: Tensor, numerator: float) -> Tensor:
    return (torch.full_like(scales, numerator) / scales.clamp(min=MIN_SCALE))[:, None]
