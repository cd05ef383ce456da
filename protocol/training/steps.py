"""What a trainer is, and the parts of a step that one device and several have in common."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.training.model.causal_lm import Shapes


@dataclass(frozen=True)
class StepStats:
    steps: int
    tokens: int
    loss: float
    """The mean over the steps that were not skipped, like `grad_norm`; 0 if there were none."""
    grad_norm: float
    skipped: int = 0
    """Steps that changed nothing, because their gradient was not finite."""

    def __add__(self, other: "StepStats") -> "StepStats":
        ours, theirs = self.steps - self.skipped, other.steps - other.skipped
        count = max(ours + theirs, 1)
        return StepStats(
            self.steps + other.steps,
            self.tokens + other.tokens,
            (self.loss * ours + other.loss * theirs) / count,
            (self.grad_norm * ours + other.grad_norm * theirs) / count,
            self.skipped + other.skipped,
        )


NO_STEPS = StepStats(0, 0, 0.0, 0.0)


class LocalModel(Protocol):
    """A miner's weights and optimizer, whoever steps them. Call it from one thread at a time.

    Weights go in and out as a stretch of the flat weights, which begins at `start`.
    """

    def take_stats(self) -> StepStats:
        """Sums up the steps since the last call. Waits for the device."""

    def read_weights(self, out: Tensor, start: int = 0) -> None: ...

    def write_weights(self, flat: Tensor, start: int = 0) -> None: ...

    def add_to_weights(self, flat_delta: Tensor, start: int = 0) -> None: ...

    def optimizer_state(self, spare: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """CPU copies, fit for safetensors, and the same for any number of GPUs.

        `spare` is an earlier result to copy into: fresh memory takes several times as long.
        """

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        """Raises `InvalidError`, and changes nothing, if the state does not fit."""

    def reset_optimizer(self) -> None: ...

    def close(self) -> None: ...


class InnerTrainer(LocalModel, Protocol):
    def step(self, page: Tensor, rate_factor: float) -> None:
        """One inner step. On a GPU it returns once the work is queued."""

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        """Measure the linear step's factors on these public rows, a pass for each.

        The weights must be the public ones for the time. They and the momentum do not change.
        With `fresh`, earlier samples are forgotten.
        """


def overlaps(shapes: Shapes, start: int, length: int) -> Iterator[tuple[str, slice, slice]]:
    """The tensors within a stretch of the flat weights: where each lies in that stretch, and where
    the stretch lies in the flattened tensor."""
    offset = -start
    for name in sorted(shapes):
        low, high = max(offset, 0), min(offset + math.prod(shapes[name]), length)
        if low < high:
            yield name, slice(low, high), slice(low - offset, high - offset)
        offset += math.prod(shapes[name])


class WholeTensors:
    """Zeros for the tensors that a stretch of the flat weights touches. `values` is the stretch."""

    def __init__(self, shapes: Shapes, start: int, length: int) -> None:
        found = list(overlaps(shapes, start, length))
        sizes = {name: math.prod(shapes[name]) for name, _, _ in found}
        flat = torch.zeros(sum(sizes.values()))
        pieces = zip(sizes, flat.split(list(sizes.values())), strict=True)
        self.tensors = {name: piece.view(shapes[name]) for name, piece in pieces}
        self.values = flat[found[0][2].start :][:length]
        self.is_partial = length < len(flat)


class Tally:
    """Sums up steps on the device, so that no step has to wait for its own loss."""

    def __init__(self, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # Metal has no doubles
        self._sums = torch.zeros(3, dtype=dtype, device=device)
        self._steps = self._tokens = 0

    def add(self, page: Tensor, loss: Tensor, norm: Tensor) -> None:
        self._sums += torch.stack([loss, norm, torch.ones_like(norm)]).where(norm.isfinite(), 0)
        self._steps += 1
        self._tokens += page[:, 1:].numel()

    def take(self) -> StepStats:
        loss, norm, taken = self._sums.tolist()
        count, skipped = max(taken, 1), self._steps - int(taken)
        stats = StepStats(self._steps, self._tokens, loss / count, norm / count, skipped)
        self._sums.zero_()
        self._steps = self._tokens = 0
        return stats


def take_gradients(parameters: Mapping[str, torch.nn.Parameter]) -> dict[str, Tensor]:
    """Move the gradients out of the parameters. One that the pass never used has zeros."""
    gradients = {}
    for name, value in parameters.items():
        gradients[name] = torch.zeros_like(value) if value.grad is None else value.grad
        value.grad = None
    return gradients


def check_page(page: Tensor) -> None:
    if page.ndim != 2 or page.dtype != torch.long or not page[:, 1:].numel():
        raise ValueError(f"a page is rows of two or more int64 ids, not {page.dtype} {page.shape}")


def check_optimizer_state(state: Mapping[str, Tensor], expected: Shapes) -> None:
    if state.keys() != expected.keys():
        raise InvalidError("the optimizer state is of another model or optimizer")
    for key, value in state.items():
        if value.shape != expected[key] or value.dtype != torch.float32:
            raise InvalidError(f"the optimizer's {key} is not float32 of shape {expected[key]}")
        signed = key.endswith(("/mean", "/momentum"))
        if not value.isfinite().all() or (not signed and (value < 0).any()):
            raise InvalidError(f"the optimizer's {key} has values that no step gives")
