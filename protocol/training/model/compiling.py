"""`torch.compile` for a model's blocks and its loss, where this machine can do it.

A block is compiled alone: all blocks of a kind share one graph, compiling takes as long for eighty
as for two, and FSDP's hooks and checkpointing stay outside it. Shapes are static, so there is one
graph for each size of micro-batch, packed or not.

Compiling needs Triton, a C compiler, Python's headers and a folder that it may write to and run
from, and only trying tells whether all are there. A graph's backward half is compiled with its
forward half, so a failure comes before the block has given anything, and the pass goes on
uncompiled from that block. That holds for one rank among several too, which cannot start over.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._functorch import config as autograd_config

from protocol.base.errors import OperatorError
from protocol.base.platform import gpu

log = logging.getLogger(__name__)

T = TypeVar("T")

CURE = "install a C compiler and Python's headers (Debian: gcc and python3-dev)"
_GRAPHS = 64
"""Torch stops at 8. Three sizes of micro-batch, packed or not, in two kinds of block are 12, and
each back-off brings more."""


class Compiler:
    def __init__(self, wanted: bool | None) -> None:
        """With no wish either way, it compiles on the devices that gain by it, if it can."""
        self._wanted = wanted
        self._is_off = wanted is False
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def is_on(self, device: torch.device) -> bool:
        return not self._is_off and (self._wanted or gpu.compiles_by_default(device))

    def run(
        self,
        function: Callable[..., Any],
        call: Callable[[Callable[..., Any]], T],
        device: torch.device,
    ) -> T:
        """`call` on the compiled function, or else on the function itself.

        It is given one or the other for good, so a checkpoint recomputes with what it computed.
        """
        if not self.is_on(device):
            return call(function)
        try:
            with _settings():
                return call(self._compile(function))
        except Exception as error:  # noqa: BLE001 - The toolchain fails in any way it likes.
            # The trainer backs off, and then we try again.
            if isinstance(cause := _root(error), torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(cause)) from None
            reason = _describe(cause)
        result = call(function)  # If the fault is the model's own, it comes again here.
        if self._wanted:
            raise OperatorError(f"compiling failed ({reason}); {CURE}, or drop --compile")
        self._is_off = True
        log.warning("compiling failed (%s), so training is slower; if you can, %s", reason, CURE)
        return result

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._compiled:
            log.info("compiling the model: its first steps can take a few minutes")
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        return self._compiled[function]


def why_not(device: torch.device) -> str | None:
    """What keeps this machine from compiling for the device, found by compiling a small kernel."""

    def kernel(values: Tensor) -> Tensor:
        return values.sin() + 1

    try:
        torch.compile(kernel, dynamic=False)(torch.zeros(8, device=device)).cpu()
    except Exception as error:  # noqa: BLE001 - As above.
        return _describe(_root(error))
    return None


@contextmanager
def _settings() -> Iterator[None]:
    with (
        dynamo_config.patch(recompile_limit=_GRAPHS),
        # Our backward passes run outside autocast.
        autograd_config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
    ):
        yield


def _root(error: BaseException) -> BaseException:
    inner = getattr(error, "inner_exception", None)
    return _root(inner) if inner else error


def _describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
