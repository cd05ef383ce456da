"""Noticing that somebody else's model is no longer the one that joined, or has diverged.

We hold the parameters that it had at `join`. If its code put others in their place, we would go on
sending the old ones, and publish a model that nobody trained.
"""

import math
import time
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from node.miner.own_tensors import Inventory, held_here, plain_name
from protocol.base.errors import OperatorError
from protocol.training.model.custom import first_difference

ACCELERATOR_SECONDS = 1.0
"""Between two looks at a GPU's values. Each makes the loop wait for the work that it has queued."""
LOOKING_SHARE = 0.01
"""Of the loop's time, for looking at the whole model before a sync."""
_SAMPLE = 4096
"""Values of each constant that are compared, so that a frozen 7B model takes no time."""
_CURE = (
    "a run's model is fixed, so finish building it before `write_spec` and `join`, with one batch "
    "if that shapes its tensors"
)


class Watch:
    def __init__(self, model: nn.Module, trained: Mapping[str, nn.Parameter]) -> None:
        self._model = model
        self._trained = trained
        self._frozen = {
            plain_name(name): value
            for name, value in model.named_parameters()
            if not value.requires_grad
        }
        self._holders: set[str] = set()
        self._parts = self._find_parts()
        self._statistics: dict[str, tuple[nn.Module, str]] = {}
        self._shapes: Mapping[str, tuple[int, ...]] | None = None
        self._samples: dict[str, Tensor] = {}
        self._next_look = self._next_full_look = 0.0

    def follow(self, statistics: Collection[str], constants: Iterable[str]) -> None:
        """These tensors too, from their present values."""
        now = Inventory(self._model)
        modules = {_prefix(name): module for name, module in self._model.named_modules()}
        places = {name: name.rpartition(".")[2] for name in statistics}
        self._statistics = {k: (modules[k.removesuffix(v)], v) for k, v in places.items()}
        self._holders = {name.removesuffix(attribute) for name, attribute in places.items()}
        self._parts, self._shapes = self._find_parts(), now.shapes
        self._samples = {name: _sample(now.tensors[name]) for name in constants}

    def check_step(self) -> None:
        """What is cheap enough to check after every step."""
        self._check_parts()
        if next(iter(self._trained.values())).is_cpu or time.monotonic() >= self._next_look:
            self._check_finite()
            self._next_look = time.monotonic() + ACCELERATOR_SECONDS

    def statistic(self, name: str) -> Tensor:
        """Moving a model replaces its buffers, so keep none."""
        tensor: Tensor = getattr(*self._statistics[name])
        return tensor

    def check_when_due(self) -> None:
        """Before weights are sent, which may be after every step."""
        if (began := time.monotonic()) >= self._next_full_look:
            self.check_all()
            self._next_full_look = began + (time.monotonic() - began) / LOOKING_SHARE

    def check_all(self) -> None:
        self._check_parts()
        if self._shapes is not None:
            now = Inventory(self._model)
            if difference := first_difference(now.shapes, self._shapes):
                raise OperatorError(f"the model has changed since `join`: {difference}; {_CURE}")
            for name, was in self._samples.items():
                sample = _sample(now.tensors[name])
                if not torch.equal(
                    sample.view(torch.uint8), was.to(sample.dtype).view(torch.uint8)
                ):
                    raise OperatorError(
                        f"the model's {name!r} has changed since `join`, but the run holds it "
                        "fixed, so the checkpoint would lack the change; leave it alone, or host "
                        f"a run from `write_spec(model, averaged=[{name!r}])`"
                    )
        self._check_finite()

    def _find_parts(self) -> dict[str, tuple[object, object]]:
        """Each parameter with its shape, and each layer that holds statistics."""
        parts: dict[str, tuple[object, object]] = {}
        for name, module in self._model.named_modules():
            if (prefix := _prefix(name)) in self._holders:
                parts[prefix[:-1]] = module, None  # a compiled one comes after its wrapper
            for key, value in module._parameters.items():  # the public way is much slower
                if value is not None:
                    parts[prefix + key] = value, value.shape
        return parts

    def _check_parts(self) -> None:
        now, then = self._find_parts(), self._parts
        for name, (part, shape) in now.items():
            if name not in then:
                raise _changed(name, "added")
            if part is not then[name][0]:
                raise _changed(name, "replaced")
            if shape != then[name][1]:
                raise _changed(name, "given another shape")
        if len(now) != len(then):
            raise _changed(min(then.keys() - now.keys()), "removed")
        for name, value in self._frozen.items():
            if value.requires_grad:
                raise OperatorError(
                    f"the model's {name!r} was unfrozen after `join`, but the run does not train "
                    "it; have it require a gradient at `write_spec` and `join`, and freeze it "
                    "afterwards for as long as you like"
                )

    def _check_finite(self) -> None:
        statistics = {name: self.statistic(name) for name in self._statistics}
        for name, value in (*self._trained.items(), *statistics.items()):
            check_finite(name, held_here(value))


def check_finite(name: str, value: Tensor) -> None:
    # A sum is the fastest way to look, but can also overflow.
    if not math.isfinite(value.sum()) and not value.isfinite().all():
        raise OperatorError(
            f"training has diverged: the model's {name!r} has NaN or infinite values, which were "
            "not sent or saved; lower the learning rate or check the data, and `join` again with a "
            "new optimizer"
        )


def _prefix(module_name: str) -> str:
    return plain_name(f"{module_name}.") if module_name else ""


def _changed(name: str, how: str) -> OperatorError:
    return OperatorError(f"the model's {name!r} was {how} after `join`; {_CURE}")


def _sample(value: Tensor) -> Tensor:
    """An odd stride, so as not to stay in a few columns."""
    spread = held_here(value).flatten()[:: value.numel() // _SAMPLE | 1]
    return torch.empty(spread.shape, dtype=spread.dtype).copy_(spread)
