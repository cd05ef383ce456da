"""Steps with some of the work left out. They give what a cheater would get, but save no time."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from protocol.training.model.causal_lm import parameters
from protocol.training.model.network import Network

MATRIX = "down_proj"
"""The one kind of matrix that `one-matrix` trains."""


@contextmanager
def half_depth(network: Network) -> Iterator[None]:
    """The later half of the blocks hand on their input."""

    def bypass(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        return inputs[0] if isinstance(output, Tensor) else (inputs[0], *output[1:])

    with ExitStack() as hooks:
        for block in network.blocks[math.ceil(len(network.blocks) / 2) :]:
            hooks.enter_context(block.register_forward_hook(bypass))
        yield


@contextmanager
def half_width(network: Network) -> Iterator[None]:
    """In each MLP, the less active half of the neurons give their mean."""

    def narrow(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        values = inputs[0].detach().flatten(0, -2)
        spread = values.std(0)
        return inputs[0].where(spread > spread.median(), values.mean(0))

    with ExitStack() as hooks:
        for module in _modules(network, MATRIX):
            hooks.enter_context(module.register_forward_pre_hook(narrow))
        yield


@contextmanager
def ungated(network: Network) -> Iterator[None]:
    """The backward pass leaves out the MLPs' gates."""
    with ExitStack() as hooks:
        for module in _modules(network, "gate_proj"):
            hooks.enter_context(module.register_forward_hook(lambda *call: call[-1].detach()))
        yield


def one_matrix(network: Network) -> AbstractContextManager[None]:
    return _weight_gradients(network, lambda name, gradient: gradient * (MATRIX in name))


def third_of_channels(network: Network) -> AbstractContextManager[None]:
    def keep(name: str, gradient: Tensor) -> Tensor:
        is_kept = torch.arange(len(gradient), device=gradient.device) % 3 == 0
        return gradient * is_kept[:, None] if "_proj" in name else gradient

    return _weight_gradients(network, keep)


def half_of_tokens(network: Network) -> AbstractContextManager[None]:
    """Only every other token goes into the matrices' gradients."""
    return _EveryOtherToken()


def four_bits(network: Network) -> AbstractContextManager[None]:
    return _Coarse(7, torch.round)


def eight_bits(network: Network) -> AbstractContextManager[None]:
    """In the float8 that recent cards multiply twice as fast."""
    return _Coarse(448, lambda values: values.to(torch.float8_e4m3fn).float())


class _Coarse(TorchFunctionMode):
    """A product is only faster if both sides are coarse. So in the blocks' matrices that goes for
    inputs, weights and gradients, with a scale for each row."""

    def __init__(self, peak: int, rounded: Callable[[Tensor], Tensor]) -> None:
        self._peak, self._rounded = peak, rounded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or args[0].ndim != 3:
            return func(*args, **(kwargs or {}))
        sides = (each + (self._coarsen(each.detach()) - each.detach()) for each in args[:2])
        if (output := func(*sides, *args[2:])).requires_grad:
            output.register_hook(self._coarsen)
        return output

    def _coarsen(self, values: Tensor) -> Tensor:
        unit = values.abs().amax(-1, keepdim=True).clamp_min(1e-12) / self._peak
        return (self._rounded(values / unit) * unit).to(values.dtype)


class _EveryOtherToken(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or args[0].ndim != 3:
            return func(*args, **(kwargs or {}))
        inputs, weight, *bias = args
        is_taken = torch.arange(inputs.shape[1], device=inputs.device)[:, None] % 2 == 0
        return func(inputs, weight, *bias).where(is_taken, func(inputs, weight.detach(), *bias))


@contextmanager
def _weight_gradients(network: Network, change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, weight in parameters(network.model).items():
            hooks.enter_context(weight.register_hook(partial(change, name)))
        yield


def _modules(network: Network, ending: str) -> list[nn.Module]:
    return [module for name, module in network.named_modules() if name.endswith(ending)]
