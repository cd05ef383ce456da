"""A model's output layer, applied to a few tokens at a time.

The logits of 8 x 2048 tokens over 32,000 words take 2 GB, and a plain loss keeps three such
tensors. Here a chunk's logits give their loss and gradients at once, and are dropped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from protocol.training.memory import CHUNK_LOGITS
from protocol.training.model.token_rows import LinearWithRows

# A CPU is faster on chunks that stay in its cache, down to the fewest rows that fill a matmul.
_CACHED_LOGITS = 2**20
_MATMUL_ROWS = 128

Score = Callable[[Tensor, Tensor, float, float | None], tuple[Tensor, Tensor]]


def score(raw: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of a chunk, and its gradient by the linear layer's output."""
    logits = _bend(raw, scale, cap)
    odds, wanted = logits.softmax(-1, dtype=torch.float32), targets[:, None]
    # The target's odds can underflow and the best token's cannot, so we measure from the best.
    behind = logits.amax(-1).float() - logits.gather(1, wanted)[:, 0]
    loss = (behind - odds.amax(-1).log()).sum()
    if torch.compiler.is_compiling():  # This fuses, so that the odds are never stored.
        slope = odds - (torch.arange(raw.shape[1], device=raw.device) == wanted).float()
    else:
        slope = odds.scatter_(1, wanted, odds.gather(1, wanted) - 1)
    if cap is not None:
        slope *= 1 - (logits / cap).square()
    if scale != 1:
        slope *= scale
    return loss, slope.to(raw.dtype)


@dataclass
class Head:
    """Logits as `cap * tanh(scale * linear(hidden) / cap)`, or without the cap."""

    linear: nn.Linear
    scale: float
    cap: float | None
    score: Score = score

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        """The model's head, if it has that form.

        Families scale and cap under many config keys, so we ask the model itself: its linear layer
        is made to give known values, and what comes out must match the formula.
        """
        linear = model.get_output_embeddings()
        if type(linear) not in (nn.Linear, LinearWithRows):
            return None
        ramp = torch.logspace(-4, 9, linear.out_features, device=linear.weight.device)
        probe = torch.stack([ramp, -ramp])[None]
        ids = torch.zeros(1, 2, dtype=torch.long, device=probe.device)
        with _intercepted(linear, lambda _: probe.clone()) as inputs, torch.enable_grad():
            logits = model(input_ids=ids, use_cache=False).logits
        # Logits that need a gradient depend on some parameter besides the layer's.
        if len(inputs) != 1 or logits.shape != probe.shape or logits.requires_grad:
            return None
        scale, top = float(logits[0, 0, 0] / ramp[0]), float(logits[0, 0, -1])
        cap = top if top < scale * float(ramp[-1]) / 2 else None
        matches = torch.allclose(logits, _bend(probe, scale, cap), rtol=1e-5, atol=0)
        return cls(linear, scale, cap) if matches else None

    @contextmanager
    def bypassed(self) -> Iterator[list[Tensor]]:
        """Inside, the model computes no logits, and the head's input lands in the list."""
        empty = (0, self.linear.out_features)
        with _intercepted(self.linear, lambda x: x.new_empty(len(x), *empty)) as inputs:
            yield inputs

    @property
    def chunk_tokens(self) -> int:
        tokens = max(CHUNK_LOGITS // self.linear.out_features, 1)
        if self.linear.weight.is_cpu:
            return min(tokens, max(_CACHED_LOGITS // self.linear.out_features, _MATMUL_ROWS))
        return tokens // _MATMUL_ROWS * _MATMUL_ROWS or tokens

    def logits(self, hidden: Tensor) -> Tensor:
        return _bend(self.linear(hidden).float(), self.scale, self.cap)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `[tokens, width]` hidden states."""
        shift = self.linear.shift() if isinstance(self.linear, LinearWithRows) else None
        loss: Tensor = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
            hidden, self.linear.weight, self.linear.bias, shift, targets, self
        )
        return loss


class _ChunkedLoss(torch.autograd.Function):
    """Computes its gradients on the way forward, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shift: Tensor | None,
        targets: Tensor,
        head: Head,
    ) -> Tensor:
        kind, size = hidden.device.type, head.chunk_tokens
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        matrix, loss = weight.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        by_hidden = hidden.new_empty(hidden.shape)
        by_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        by_bias = None if bias is None else torch.zeros_like(bias)
        by_shift = None if shift is None else torch.zeros_like(shift)
        tokens = getattr(head.linear, "row_tokens", slice(0))
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            x = hidden[chunk].to(dtype)
            raw = functional.linear(x, matrix, bias)
            if shift is not None:
                raw[:, tokens] += x @ shift.to(dtype).T
            part, slope = head.score(raw, targets[chunk], head.scale, head.cap)
            loss += part
            by_hidden[chunk] = slope @ matrix
            if shift is not None and by_shift is not None:
                by_hidden[chunk] += slope[:, tokens] @ shift.to(dtype)
                by_shift += slope[:, tokens].T @ x
            if by_weight is not None and dtype == by_weight.dtype:
                by_weight.addmm_(slope.T, x)
            elif by_weight is not None:
                by_weight += slope.T @ x
            if by_bias is not None:
                by_bias += slope.sum(0, dtype=torch.float32)
        ctx.save_for_backward(by_hidden, by_weight, by_bias, by_shift)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * factor for saved in ctx.saved_tensors)
        return *gradients, None, None


def _bend(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is not None:
        return torch.tanh(raw.float() * (scale / cap)) * cap
    return raw if scale == 1 else raw.float() * scale


@contextmanager
def _intercepted(linear: nn.Linear, answer: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []

    def forward(input: Tensor) -> Tensor:
        inputs.append(input)
        return answer(input)

    linear.forward = forward  # type: ignore[method-assign]
    try:
        yield inputs
    finally:
        del linear.forward
