"""What a trainer is, and the parts of a step that one device and several have in common."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from protocol.training import devices
from protocol.training.model.causal_lm import Shapes
from protocol.training.model.network import Network

log = logging.getLogger(__name__)

STRETCH_VALUES = 2**24
"""Weights go to and from a device in stretches of this size, so that they need no room there."""
_HALF_SUM = "half_gradient"
_BEARABLE = 1 / 7
"""An error of a gradient's length. With more, no replay would pass."""
_STRIDE = 61
"""Between the values of a gradient that are compared."""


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


class ReplayTrainer(InnerTrainer, Protocol):
    """What a validator needs besides."""

    least_rate_scale: float

    def other_precision(self) -> AbstractContextManager[None]:
        """For the passes inside: see `in_other_precision`."""

    def saved_factors(self, most_bytes: int) -> list[Tensor] | None:
        """A copy on the host, unless it would be larger or is spread over ranks."""

    def load_factors(self, saved: list[Tensor] | None) -> None:
        """With none, those of a trainer that has measured nothing."""


@contextmanager
def in_other_precision(network: Network, device: torch.device) -> Iterator[None]:
    """Passes in bfloat16 where they would be in float32, and the other way round, to see how much
    that matters. Where only one precision can be used, the passes round otherwise in that one."""
    if network.has_one_precision:
        with network.model.get_input_embeddings().register_forward_hook(partial(_nudge, network)):
            yield
        return
    usual = network.autocast
    network.autocast = devices.float32 if devices.has_bfloat16(device) else devices.bfloat16
    try:
        with nullcontext() if devices.holds_bfloat16(device) else devices.QuickBfloat16():
            yield
    finally:
        network.autocast = usual


def _nudge(network: Network, module: object, inputs: object, embedded: Tensor) -> Tensor:
    """The last bit of some features changes, and with it the roundings of all the layers."""
    scale = embedded.new_ones(embedded.shape[-1])
    scale[::16] += torch.finfo(torch.bfloat16 if network.has_half_base else torch.float32).eps
    return embedded * scale


def precisions_agree(
    network: Network,
    device: torch.device,
    gradients: Callable[[], Mapping[str, Tensor]],
    sum_over_ranks: Callable[[Tensor], object] = lambda sums: None,
) -> bool:
    """Whether those gradients are nearly the same in both precisions. On Pythia, whose attention
    scores are huge, the two have nothing in common."""
    if network.has_one_precision:
        return True

    def sample() -> Tensor:
        return torch.cat([e.flatten()[::_STRIDE].float().cpu() for e in gradients().values()])

    was_training, was_checkpointing = network.training, network.checkpointing
    network.eval().checkpointing = True  # Dropout would differ, and float32 needs more room.
    try:
        with torch.compiler.set_stance("force_eager"):
            usual = sample()
            with in_other_precision(network, device):
                other = sample()
    finally:
        network.train(was_training).checkpointing = was_checkpointing
    sum_over_ranks(squares := torch.stack([(usual - other).norm(), usual.norm()]).square())
    return not squares[0] > _BEARABLE**2 * squares[1]


def give_up_bfloat16(network: Network) -> None:
    log.warning("bfloat16 spoils this model's gradients, so it trains in float32")
    network.autocast, network.has_one_precision = devices.float32, True


def swap_weights(model: LocalModel, flat: Tensor) -> None:
    """Exchange all of the model's weights with those, without a third copy."""
    for start in range(0, len(flat), STRETCH_VALUES):
        theirs = flat[start : start + STRETCH_VALUES]
        model.read_weights(own := torch.empty_like(theirs), start)
        model.write_weights(theirs, start)
        theirs.copy_(own)


def overlaps(shapes: Shapes, start: int, length: int) -> Iterator[tuple[str, slice, slice]]:
    """The tensors within a stretch of the flat weights: where each lies in that stretch, and where
    the stretch lies in the flattened tensor."""
    offset = -start
    for name in sorted(shapes):
        low, high = max(offset, 0), min(offset + math.prod(shapes[name]), length)
        if low < high:
            yield name, slice(low, high), slice(low - offset, high - offset)
        offset += math.prod(shapes[name])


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


def sum_in_bfloat16(parameter: Tensor) -> None:
    """A hook that moves each pass's gradient into a sum of half its size, as soon as it is there.
    torch's own `grad_dtype` would break the compiled graph."""
    if (gradient := parameter.grad) is not None:
        total, parameter.grad = getattr(parameter, _HALF_SUM, None), None
        setattr(
            parameter, _HALF_SUM, gradient.bfloat16() if total is None else total.add_(gradient)
        )


def take_gradients(parameters: Mapping[str, torch.nn.Parameter]) -> dict[str, Tensor]:
    """Move the gradients out of the parameters. One that the pass never used has zeros."""
    gradients = {}
    for name, value in parameters.items():
        gradient, value.grad = vars(value).pop(_HALF_SUM, value.grad), None
        gradients[name] = torch.zeros_like(value) if gradient is None else gradient
    return gradients


def drop_gradients(parameters: Mapping[str, torch.nn.Parameter]) -> None:
    for value in parameters.values():
        value.grad = None
        vars(value).pop(_HALF_SUM, None)


def check_page(page: Tensor) -> None:
    if page.ndim != 2 or page.dtype != torch.long or not page[:, 1:].numel():
        raise ValueError(f"a page is rows of two or more int64 ids, not {page.dtype} {page.shape}")
