"""Steps with some of the work left out. They give what a cheater would get, but save no time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.training import receipts
from protocol.training.data.batch import Batch
from protocol.training.model.network import Network
from protocol.training.trainer import Trainer


@contextmanager
def half_depth(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """The later half of the blocks hand on their input."""

    def bypass(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        return inputs[0] if isinstance(output, Tensor) else (inputs[0], *output[1:])

    with ExitStack() as hooks:
        for block in blocks[math.ceil(len(blocks) / 2) :]:
            hooks.enter_context(block.register_forward_hook(bypass))
        yield


@contextmanager
def only(network: Network, word: str) -> Iterator[None]:
    """Weights with no such word in their names get no gradient."""
    with ExitStack() as hooks:
        for name, weight in network.named_parameters():
            if weight.requires_grad and word not in name:
                hooks.enter_context(weight.register_hook(torch.zeros_like))
        yield


class Thinned(torch.overrides.TorchFunctionMode):
    """Only this share of each row's tokens go into the matrices' gradients."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or args[0].ndim != 3:
            return func(*args, **(kwargs or {}))
        inputs, weight, *bias = args
        is_taken = (torch.arange(inputs.shape[1]) * self._share % 1 < self._share)[:, None]
        taken, passed = func(inputs, weight, *bias), func(inputs, weight.detach(), *bias)
        return taken.where(is_taken.to(taken.device), passed)


def row_receipts_alone(trainer: Trainer, page: Tensor, salt: str | None) -> Tensor | None:
    """True receipts for the rows, with no weight gradients and no step."""
    with receipts.sketching(trainer.network.model, salt) as sketches:
        trainer.network(Batch.of(page, trainer.device)).backward()
    trainer.network.zero_grad()
    return receipts.pack(sketches[0], sketches[0].new_zeros(0)) if salt else None
